"""Sizes just past the tiles that the conformance suite crosses only in its `large` cases."""

import pytest
import torch
from conformance import lora
from conformance.calls import Call, free
from conformance.compare import assert_agree
from conformance.layouts import AWKWARD, DENSE
from conformance.rig import Rig
from conformance.test_moe_align import align, draw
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


@pytest.mark.parametrize("block_size", [1, 70_000])
def test_align(rig, block_size):
    align(rig, draw(rig, 1500, 3), 3, block_size)
