"""Sizes just past the tiles that the conformance suite crosses only in its `large` cases."""

import pytest
import torch
from conformance import attention, lora
from conformance.calls import Call, free, in_place
from conformance.compare import assert_agree
from conformance.layouts import AWKWARD, DENSE
from conformance.rig import Rig
from conformance.samples import sample
from conformance.test_activation import check_random
from conformance.test_fp8_groups import quantise_random
from conformance.test_grouped_topk import by_groups, by_sigmoid
from conformance.test_kv_cache import check_fusion, fused_arguments
from conformance.test_moe_align import align, draw
from conformance.test_norm import each_form, normalise_random
from conformance.test_rotary import rotate_random
from conformance.test_sample import PROCESSED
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


@pytest.mark.parametrize(
    ("lengths", "heads", "page_size"),
    [([(33, 170), (1, 129)], 2, 129), ([(2, 34)], 66, 33)],
    ids=["queries", "heads"],
)
def test_attention(rig, lengths, heads, page_size):
    batch = attention.draw(rig, lengths, heads=heads, kv_heads=2, size=130, value_size=129)
    attention.check(rig, batch, page_size, window=131, sinks=rig.normal(heads) + 4)


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize(("heads", "size", "rotated"), [(33, 46, 20), (5, 1026, 130)])
def test_norm_rotary_cache(rig, heads, size, rotated, neox):
    query = in_place(rig.normal(2, heads, size, dtype=torch.bfloat16))
    arguments = fused_arguments(rig, 2, size=size, rotated=rotated, value_size=264)
    table = arguments["cos_sin_cache"].float()
    check_fusion(rig, arguments | dict(query=query, cos_sin_cache=table, is_neox=neox))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("write_kv_cache", dict(kv_heads=17)), ("merge_attention", dict(heads=33))],
    ids=["write_kv_cache", "merge_attention"],
)
def test_more_heads_than_a_tile_has(rig, name, sizes):
    call = sample(rig, name, 2, head_size=130, **sizes)
    call.assert_agree(rig.run(call), rig.reference(call))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sampling_cuts_among_ties_in_any_tile(rig, dtype):
    """The best 1,500 logits are equal. A processed log-probability tells how many of them stay."""
    logits = rig.normal(2100, dtype=dtype).clamp(max=2)
    logits[600:] = 3
    settings = dict(
        top_k=rig.tensor([1, 424, 425, 1449, 1700, 0, 1200], torch.int32),
        top_p=rig.tensor([1, 1, 1, 1, 1, 0.99, 0.5]),
        seeds=torch.arange(7) - 2**40,
    )
    call = Call(K.sample, logits.expand(7, -1), **settings, **PROCESSED)
    torch.testing.assert_close(rig.run(call), list(rig.reference(call)), rtol=0, atol=1e-5)
