"""Outputs that are views, under Inductor with dynamic sizes, and export with a bounded size."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import llm_kernels as K
from llm_kernels.compat import vllm

from .compare import assert_all_same_bits
from .test_compile import fresh_compiler  # noqa: F401

pytestmark = pytest.mark.compile


def rotate(query, key):
    angles = torch.arange(8.0, device=query.device).expand(1, 8)
    K.rotary_embedding(query.new_zeros(len(query), dtype=torch.int32), query, key, 8, angles)


def into_a_plane(x):
    t = x.new_zeros(2, *x.shape)
    K.rms_norm(x * 2, None, 0.0, out=t[1])
    return t


def into_the_later_rows(x):
    t = x.new_zeros(2 * len(x), 16)
    K.silu_and_mul(x, out=t[len(x) :, 8:])
    return t


def unbound_query_and_key(x):
    stacked = torch.stack([x, x + 1])
    rotate(*stacked.unbind())
    return stacked


def into_the_clone_of_a_plane(x):
    stacked = torch.stack([x, x + 1])
    rotate(key := stacked[1].clone(), None)
    return stacked + key


def into_the_copy_of_later_rows(x):
    doubled = x.repeat(2, 1) * 2
    rotate(key := torch.empty_like(x).copy_(doubled[len(x) :]), None)
    return doubled[: len(x)] + key


def into_another_dtype(x):
    codes = x.new_zeros(2, *x.shape, dtype=torch.uint8)
    K.scaled_fp8_quant(x, out=codes.view(torch.float8_e4m3fn)[1])
    return codes


def into_columns_of_the_input(x):
    rotate(x[:, 8:], None)
    return x


def two_shrinks(x):
    out, indices = x.new_zeros(2, len(x), 2), x.new_zeros(1, dtype=torch.int32)
    weights = [x[None, :2].contiguous(), x[None, :2] * 3]
    vllm.sgmv_shrink(x, weights, out, indices, indices + 2, indices, 1, 2, 2, 1.0)
    return out


def column_major_scales(x):
    return vllm.per_token_group_quant_fp8(torch.stack([x, x * 3]), 8, column_major_scales=True)[1]


WRITERS = into_a_plane, into_the_later_rows, unbound_query_and_key, into_another_dtype
WRITERS += into_the_clone_of_a_plane, into_columns_of_the_input, two_shrinks, column_major_scales
WRITERS += (into_the_copy_of_later_rows,)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_results_land_where_they_do_eagerly(rig, mode):
    def everything(*inputs):
        return [writer(x) for writer, x in zip(WRITERS, inputs, strict=True)]

    compiled = torch.compile(everything, fullgraph=True)
    for tokens in (2, 3, 5):  # the second makes the size dynamic
        values = rig.normal(tokens + 1, 16).to(rig.device)
        with mode():
            eager, traced = ([values.clone()[1:] for _ in WRITERS] for _ in range(2))
            got, want = compiled(*traced), everything(*eager)
        for writer, mine, theirs in zip(WRITERS, got, want, strict=True):
            assert_all_same_bits([mine.contiguous()], [theirs.contiguous()], writer.__name__)


def test_slices_of_a_fused_qkv_are_not_copied(rig):
    def attend(x, weight):
        qkv = x @ weight
        query, key, _ = qkv.split([32, 16, 16], dim=1)
        K.rms_norm(heads := key.unflatten(1, (2, 8)), None, 1e-6, out=heads)
        K.rotary_embedding(positions, query, key, 8, weight[:, :8])
        return qkv

    x, weight = (rig.normal(rows, 64).to(rig.device) for rows in (5, 64))
    positions = torch.arange(5, device=rig.device)
    for tensor in (x, positions):
        torch._dynamo.mark_dynamic(tensor, 0)
    with torch.no_grad():
        got, (code,) = run_and_get_code(torch.compile(attend, fullgraph=True), x, weight)
        assert_all_same_bits([got], [attend(x, weight)])
    assert code.count("= empty_strided_") == 1


class Routed(torch.nn.Module):
    def forward(self, x):
        ids = K.topk_softmax(x, 2)[1]
        options = {"column_major_scales": True, "tma_aligned_scales": True}
        return (
            *K.moe_align_block_size(ids, num_experts=16, block_size=4),
            *K.moe_route(x, 2, block_size=4),
            vllm.per_token_group_quant_fp8(x, 8, **options)[1],
            K.per_group_fp8_quant(x, 8, column_major_scales=True)[1],
            into_a_plane(x),
        )


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_bounded_token_count(rig, strict):
    shapes = [{0: torch.export.Dim("tokens", min=1, max=4096)}]
    example = (rig.normal(7, 16).to(rig.device),)
    program = torch.export.export(Routed(), example, dynamic_shapes=shapes, strict=strict)
    for module in (program.module(), program.run_decompositions().module()):
        for tokens in (1, 4, 7, 33):
            x = rig.normal(tokens, 16).to(rig.device)
            got, want = module(x), Routed()(x)
            assert_all_same_bits([t.contiguous() for t in got], [t.contiguous() for t in want])
