"""Which calls of `moe_experts` go to Huawei's grouped product, and their results on its mock."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from conformance.cases import HALVES, NAN, each, each_index_type
from conformance.checkpoints import FORMATS
from conformance.experts import adapters, make
from conformance.layouts import DENSE, PADDED
from conformance.products import assert_accurate
from conformance.rig import Rig

import llm_kernels as K
from kernels_ascend import _experts


@pytest.fixture
def rig(device, request):
    return Rig(device, seed=request.node.name, in_order=True)


def is_grouped(rig, layer, layout=DENSE):
    """Checks the result too."""
    call = layer.call(rig)
    with mock.patch.object(_experts, "_multiply", wraps=_experts._multiply) as product:
        (got,) = rig.run(call, [layout] * len(call.args))
    assert_accurate(rig, got, layer.compute)
    return product.call_count == 2


@each("dtype", HALVES)
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swigluoai"])
def test_plain_weights(rig, dtype, activation):
    layer = make(rig, "plain", 9, experts=5, k=3, hidden=40, inner=24, dtype=dtype)
    assert is_grouped(rig, replace(layer, activation=activation))


@pytest.mark.parametrize(("experts", "hidden", "inner"), [(1, 13, 7), (1024, 1, 1)])
def test_the_fewest_and_the_most_experts(rig, experts, hidden, inner):
    assert is_grouped(rig, make(rig, "plain", 6, experts, 1, hidden, inner))


@each_index_type
def test_an_unrouted_slot_takes_nothing_from_the_last_expert(rig, index_type):
    layer = make(rig, "plain", 12, k=3)
    layer.ids = rig.spoil(layer.ids.to(index_type) % 3, 4)
    layer.gate_up.tensors[0][3] = NAN
    assert is_grouped(rig, layer)
    assert is_grouped(rig, replace(layer, expert_map=rig.tensor([2, -1, 4, 3], index_type)))


def test_other_calls_go_to_the_composite(rig):
    layer, biased = make(rig, "plain", 3), make(rig, "plain", 3, biases=True)
    assert not is_grouped(rig, layer, PADDED)
    for other in (
        replace(biased, gate_up_bias=None),
        replace(biased, down_bias=None),
        replace(layer, lora=adapters(rig, layer)),
        make(rig, "plain", 3, dtype=torch.float32),
        make(rig, next(format for format in FORMATS if format != "plain"), 3),
    ):
        assert not is_grouped(rig, other)


@pytest.mark.parametrize(("hidden", "calls"), [(65_535, 2), (65_536, 0)])
def test_the_longest_sum(device, hidden, calls):
    x, gate_up, down = (
        torch.zeros(*s).bfloat16() for s in ((1, hidden), (1, 2, hidden), (1, hidden, 1))
    )
    x[0, -1], gate_up[0, :, -1], down[:] = 8, 4, 0.5
    with mock.patch.object(_experts, "_multiply", wraps=_experts._multiply) as product:
        out = K.moe_experts(x, gate_up, down, torch.ones(1, 1), torch.zeros(1, 1).int())
    assert product.call_count == calls
    assert (out == 512).all()
