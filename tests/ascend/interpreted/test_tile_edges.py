"""Sizes just past the tiles that the conformance suite crosses only in its `large` cases."""

import pytest
import torch
from conformance import lora
from conformance.calls import Call, free
from conformance.compare import assert_agree
from conformance.layouts import AWKWARD, DENSE
from conformance.rig import Rig
from conformance.test_activation import check_random
from conformance.test_fp8_groups import quantise_random
from conformance.test_grouped_topk import by_groups, by_sigmoid
from conformance.test_moe_align import align, draw
from conformance.test_norm import each_form, normalise_random
from conformance.test_rotary import rotate_random
from conformance.test_topk import route

import llm_kernels as K


@pytest.fixture
def rig(device, request):
    return Rig(device, seed=request.node.name)


@pytest.mark.parametrize("check", [lora.check_shrink, lora.check_expand])
def test_segments_of_several_tiles(rig, check):
    batch = lora.batch_of(rig, 200, 2, [1, -1, 0], [70, 33, 64])
    check(rig, batch, torch.bfloat16, 65, 257)


@pytest.mark.parametrize("neox", [True, False])
def test_rotary(rig, neox):
    rotate_random(rig, torch.bfloat16, neox, heads=(33, 17), head_size=264, rotated=258, offset=3)


@pytest.mark.parametrize("layout", [DENSE, AWKWARD[-1]], ids=lambda layout: layout.name)
def test_moe_sum(rig, layout):
    call = Call(K.moe_sum, free(rig.normal(2, 3, 4100)))
    assert_agree(rig.run(call, [layout]), rig.reference(call))


@pytest.mark.parametrize(("experts", "k"), [(513, 64), (4096, 65)])
def test_topk(rig, experts, k):
    logits = rig.normal(3, experts)
    logits[1, 7] = float("nan")
    route(rig, logits, k, renormalize=True, bias=rig.normal(experts, std=1 / experts))


@pytest.mark.parametrize("renormalize", [False, True])
def test_scaled_topk(rig, renormalize):
    by_sigmoid(rig, rig.normal(3, 513), 65, renormalize=renormalize, scale=2.5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "none"])
@pytest.mark.parametrize(("tokens", "groups", "size"), [(17, 3, 41), (5, 7, 73), (4, 31, 131)])
def test_grouped_topk(rig, tokens, groups, size, scoring):
    by_groups(rig, tokens, groups, size, 2, 8, scoring)


@each_form
@pytest.mark.parametrize("shape", [(33, 2, 128), (5, 2049)], ids=str)
def test_norm(rig, form, shape):
    normalise_random(rig, form, torch.bfloat16, *shape)


def test_activation(rig):
    check_random(rig, "gelu", 5, 2, 2049)


@pytest.mark.parametrize("shape", [(33, 2, 128), (2, 33, 128), (2, 5, 1025)], ids=str)
def test_fp8_groups(rig, shape):
    quantise_random(rig, *shape)


@pytest.mark.parametrize("block_size", [1, 70_000])
def test_align(rig, block_size):
    align(rig, draw(rig, 1500, 3), 3, block_size)
