"""A fusion gives the bits of the backend's own unfused ops, wherever its tensors lie in memory."""

import pytest
import torch

import llm_kernels as K

from .calls import Arg, Call, free, in_place
from .cases import FLOATS, INDEX_TYPES, INF, NAN, each_float, ladder, sweep
from .compare import assert_all_same_bits, bits
from .layouts import AWKWARD, DENSE, LARGE_BYTE
from .routing import SCORERS
from .test_fp8 import FN, FNUZ


def norm_then_fp8(x, residual, weight, eps, weight_offset, **options):
    if residual is None:
        x = K.rms_norm(x, weight, eps, weight_offset=weight_offset)
    else:
        K.fused_add_rms_norm(x, residual, weight, eps, weight_offset=weight_offset)
    if "group_size" in options:
        return K.per_group_fp8_quant(x, **options)
    return K.scaled_fp8_quant(x, per_token=True, **options)


def silu_then_fp8(x, group_size, **options):
    return K.per_group_fp8_quant(K.silu_and_mul(x), group_size, **options)


def topk_then_align(logits, k, *, block_size, expert_map, **options):
    weights, ids = K.grouped_topk(logits, k, **options)
    sizes = {"num_experts": logits.shape[1], "block_size": block_size}
    return weights, ids, *K.moe_align_block_size(ids, **sizes, expert_map=expert_map)


STEPS = {
    K.fused_add_rms_norm_fp8_quant: norm_then_fp8,
    K.silu_and_mul_fp8_quant: silu_then_fp8,
    K.moe_route: topk_then_align,
}


def assert_fused(rig, call, layouts=None):
    args, kwargs = call.bind(call.args)
    steps = Call(STEPS[call.function], *args, **kwargs)
    want = [Arg(result).copy_to(rig.home) for result in steps(steps.tensors(rig.device))]
    for each in layouts or [None]:
        got = rig.run(call, each)
        assert_all_same_bits(got, want, "differs from the unfused ops")
    return got


def coin(rig, heads=0.5):
    return rig.random.random() < heads


def codes(rig, *shape):
    return rig.output(*shape, dtype=rig.random.choice((FN, FN, FNUZ)))


def scale_flags(rig):
    return {"column_major_scales": coin(rig), "power_of_two_scales": coin(rig, 0.3)}


def norm_call(rig, tokens, hidden, dtype, full=False, group_size=None):
    x, residual = (rig.normal(tokens, hidden, dtype=dtype) for _ in range(2))
    weight_type = rig.random.choice((dtype, dtype, dtype, torch.float32))
    weight = rig.normal(hidden, dtype=weight_type) if full or coin(rig, 0.7) else None
    options = {"scale_ub": rig.tensor([2.5]) if coin(rig, 0.3) else None}
    if group_size:
        options = {"group_size": group_size, **scale_flags(rig)}
    return Call(
        K.fused_add_rms_norm_fp8_quant,
        x,
        in_place(residual) if full or coin(rig, 0.7) else None,
        weight,
        1e-5,
        weight_offset=float(weight is not None and coin(rig, 0.25)),
        **options,
        out=codes(rig, tokens, hidden),
    )


def silu_call(rig, tokens, groups, size, dtype):
    x = Arg(rig.normal(tokens, 2 * groups * size, dtype=dtype, std=2.0), around=LARGE_BYTE)
    flags = scale_flags(rig)
    return Call(K.silu_and_mul_fp8_quant, x, size, **flags, out=codes(rig, tokens, groups * size))


def route_call(rig, tokens, experts, k, dtype, groups=1, kept=1):
    scoring = rig.random.choice(list(SCORERS))
    expert_map = rig.integers(-1, experts, experts, dtype=rig.random.choice(INDEX_TYPES))
    return Call(
        K.moe_route,
        rig.normal(tokens, experts, dtype=dtype),
        k,
        block_size=rig.random.choice((1, 3, 16, 64)),
        scoring=scoring,
        num_groups=groups,
        kept_groups=kept,
        renormalize=coin(rig),
        bias=free(rig.normal(experts, std=0.1) if coin(rig) else None),
        scale=rig.random.choice((1.0, 2.5)),
        expert_map=free(rig.spoil(expert_map, experts) if coin(rig, 0.4) else None),
    )


@sweep("widths", [0, *ladder(33_000, steps=(1, 8)), 5120, 7168, 70_001], large_above=40)
def test_norm_widths(rig, widths):
    for hidden in widths:
        for dtype in FLOATS if hidden > 40 else [rig.random.choice(FLOATS)]:
            assert_fused(rig, norm_call(rig, 3, hidden, dtype))


@each_float
@sweep("counts", [0, 1, 2, 3, 5, 8, 9, 28, 32, 56, 129, 256, 257], large_above=9)
def test_norm_in_groups(rig, dtype, counts):
    """The plain norm in groups of 128 has a kernel of its own, from 3 to 256 groups."""
    for groups in counts:
        hidden = 128 * groups
        x, residual = rig.normal(2, 3, hidden, dtype=dtype)
        sizes = torch.exp2(rig.normal(groups, std=2.0)).repeat_interleave(128)
        weight = (rig.normal(hidden) * sizes).to(dtype)
        options = dict(weight_offset=0.0, group_size=128, out=codes(rig, 3, hidden))
        tensors = x, in_place(residual), weight
        fusion = K.fused_add_rms_norm_fp8_quant
        assert_fused(rig, Call(fusion, *tensors, 1e-5, **options, **scale_flags(rig)))
        for size in (128, rig.random.choice((24, 64, 256))):
            assert_fused(rig, norm_call(rig, 3, size * groups, dtype, group_size=size))


@sweep("sizes", ladder(4100, steps=(1, 8)), large_above=40)
def test_silu_group_sizes(rig, sizes):
    for size in sizes:
        groups = rig.random.choice((1, 3, 5))
        assert_fused(rig, silu_call(rig, 3, groups, size, rig.random.choice(FLOATS)))


@sweep("counts", [*ladder(4096), 60, 160], large_above=17)
def test_route_expert_counts(rig, counts):
    for experts in counts:
        tokens, k = rig.random.choice((1, 5, 32)), min(experts, rig.random.choice((1, 2, 8, 40)))
        assert_fused(rig, route_call(rig, tokens, experts, k, rig.random.choice(FLOATS)))


@sweep("counts", [0, *ladder(1100)], large_above=4)
def test_token_counts(rig, counts):
    for tokens in counts:
        dtype = rig.random.choice(FLOATS)
        assert_fused(rig, norm_call(rig, tokens, rig.random.choice((128, 1024, 4096)), dtype))
        hidden = rig.random.choice((384, 1024, 4096))
        assert_fused(rig, norm_call(rig, tokens, hidden, dtype, group_size=128))
        assert_fused(rig, silu_call(rig, tokens, rig.random.choice((1, 6)), 128, dtype))
        assert_fused(rig, route_call(rig, tokens, 256, 8, dtype, groups=8, kept=4))
        assert_fused(rig, route_call(rig, tokens, rig.random.choice((8, 60, 128)), 4, dtype))


@each_float
@sweep("widths", [256, 4096], large_above=256)
def test_awkward_layouts(rig, dtype, widths):
    """A narrow path that summed in another order would change the last bits."""
    (width,) = widths
    for call in (
        norm_call(rig, 4, width, dtype, full=True),
        norm_call(rig, 4, 2 * width, dtype, full=True, group_size=128),
        silu_call(rig, 4, width // 128, 128, dtype),
        route_call(rig, 4, width, 8, dtype, groups=8, kept=3),
    ):
        count = len(call.args)
        layouts = [
            [layout if p == position else DENSE for p in range(count)]
            for position, arg in enumerate(call.args)
            for layout in AWKWARD
            if layout.suits(arg)
        ]
        assert_fused(rig, call, layouts)


@each_float
def test_rows_that_are_zero_or_not_finite(rig, dtype):
    norm = norm_call(rig, 5, 256, dtype)
    for call in (norm, silu_call(rig, 5, 2, 128, dtype), route_call(rig, 5, 64, 4, dtype, 4, 2)):
        x = call.args[0].values.clone()
        x[0], x[1, 3], x[2, -1], x[3] = 0.0, NAN, INF, -INF
        assert_fused(rig, call.with_values(0, x))


@pytest.mark.parametrize("tokens", [1, 32])
def test_every_token_routed_alike_into_roomy_outputs(rig, tokens):
    logits = rig.tensor([[0, 3, 0, 2]]).repeat(tokens, 1)
    weights, ids = (rig.output(tokens, 2, dtype=dtype) for dtype in (torch.float32, torch.uint32))
    lists = [rig.output(n, dtype=torch.int32, strides="dense") for n in (5001, 700, 1)]
    call = Call(K.moe_route, logits, 2, block_size=32, out=(weights, ids, *lists))
    _, ids, sorted_ids, block_experts, padded_count = rig.run(call)
    n, padding = 2 * tokens, [2 * tokens] * (32 - tokens)
    assert bits(ids).tolist() == [[1, 3]] * tokens
    assert sorted_ids.tolist() == [*range(0, n, 2), *padding, *range(1, n, 2)] + [n] * (
        4969 - tokens
    )
    assert (block_experts.tolist(), padded_count.tolist()) == ([1, 3] + [-1] * 698, [64])
