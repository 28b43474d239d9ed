"""For some ops, calls with everything drawn, judged as each op's own tests judge theirs."""

import math
from functools import partial

import torch

from . import (
    lora,
    test_activation,
    test_awq,
    test_fp8,
    test_fp8_groups,
    test_fusions,
    test_grouped_topk,
    test_moe_align,
    test_moe_sum,
    test_norm,
    test_rotary,
    test_topk,
)
from .routing import SCORERS
from .test_fp8 import FN, FNUZ

ANY, SOME = (0, math.inf), (1, math.inf)
EXPERTS, RANKS = (1, 4096), (1, 512)


def fp8(rig, mode):
    rows, columns = rig.sizes(*[SOME if mode == "static" else ANY] * 2)
    x, scale, options = rig.floats(rows, columns, std=rig.pick(1.0, 1e-4, 300.0)), None, {}
    if mode == "static":
        shape = (rig.divisor(rows), rig.divisor(columns)) if rig.flag() else (1,)
        scale = rig.normal(*shape).abs() / 100 + 1e-3
    if mode == "blocks":
        options = {"block": (rig.size(), rig.pick(rig.size(), 8, 128))}
        grid = (-(-size // side) for size, side in zip(x.shape, options["block"], strict=True))
        scale = rig.normal(*grid).abs() / 100 + 1e-3
    if mode == "per_token":
        options = {"per_token": True, "scale_ub": rig.maybe(rig.tensor([1.5]))}
    test_fp8.quantise(rig, x, rig.pick(FN, FNUZ), scale, **options)


def group_sizes(rig):
    """Tokens, groups, and the size of a group."""
    return rig.sizes(ANY, SOME, rig.pick(SOME, SOME, (32, 32), (128, 128)))


def fp8_groups(rig):
    tokens, groups, size = group_sizes(rig)
    flags = {"column_major_scales": rig.flag(), "power_of_two_scales": rig.flag()}
    x, eps = rig.floats(tokens, groups * size), rig.pick(1e-10, 1e-30, 2.0)
    test_fp8_groups.quantise(rig, x, size, rig.pick(FN, FNUZ), eps=eps, **flags)


def silu_fp8(rig):
    call = test_fusions.silu_call(rig, *group_sizes(rig), rig.float_type())
    test_fusions.assert_fused(rig, call)


def rows_shape(rig):
    """A shape of 1 to 4 dimensions."""
    rows, width = rig.sizes(ANY, ANY)
    outer = rig.pick(1, 1, 2, 3, 0)
    return (*rig.factors(rows, outer), width) if outer else (width,)


def norm(rig, forms):
    x = rig.floats(*rows_shape(rig), std=rig.pick(1.0, 1e-3, 300.0))
    weight, residual = (rig.normal(*shape, dtype=x.dtype) for shape in (x.shape[-1:], x.shape))
    eps = rig.pick(1e-6, 0.5)
    test_norm.normalise(rig, rig.pick(*forms), x, rig.maybe(weight), eps, residual)


def norm_fp8(rig):
    call = test_fusions.norm_call(rig, *rig.sizes(ANY, ANY), rig.float_type())
    x = call.args[0].values
    test_fusions.assert_fused(rig, call.with_values(0, rig.floats(*x.shape, dtype=x.dtype)))


def norm_group_fp8(rig):
    tokens, groups, size = group_sizes(rig)
    call = test_fusions.norm_call(rig, tokens, groups * size, rig.float_type(), group_size=size)
    x = call.args[0].values
    test_fusions.assert_fused(rig, call.with_values(0, rig.floats(*x.shape, dtype=x.dtype)))


def gated(rig, names):
    test_activation.check_random(rig, rig.pick(*names), *rows_shape(rig))


def awq(rig):
    groups, group_size, columns = rig.sizes(SOME, SOME, ANY)
    rows, words = groups * group_size, math.ceil(columns / 8)
    test_awq.check_shape(rig, rig.float_type(), rows, words, group_size)


def rotary(rig):
    tokens, heads, pairs = rig.sizes(SOME, (0, 130), rig.pick((1, 2100), (16, 64)))
    spare = rig.pick(0, 0, 8, 2 * pairs, 1, 2, 7)
    head_size, offset = 2 * pairs + spare, rig.pick(0, spare, rig.between(0, spare))
    batch, dtype = rig.factors(tokens, rig.pick(1, 2)), rig.float_type()

    def draw(count):
        return rig.normal(*batch, *rig.pick((count, head_size), (count * head_size,)), dtype=dtype)

    query, key = draw(heads), rig.maybe(draw(rig.size(0, heads + 1)))
    cache = rig.normal(rig.size(0, 300), 2 * pairs, dtype=rig.pick(dtype, rig.float_type()))
    positions, options = rig.indices(len(cache), *batch), {"offset": offset, "inverse": rig.flag()}
    test_rotary.rotate(rig, positions, query, key, head_size, cache, rig.flag(), **options)


def draw_logits(rig, tokens, experts):
    """Rounding makes many ties."""
    logits = rig.floats(tokens, experts, std=2.0)
    return logits.round() if rig.flag() else logits


def draw_k(rig, experts):
    return rig.size(1, min(experts, rig.pick(8, 8, 70, experts)))


def softmax(rig):
    tokens, experts = rig.sizes(ANY, EXPERTS)
    logits, bias = draw_logits(rig, tokens, experts), rig.normal(experts, std=1 / experts)
    id_type = rig.pick(torch.int32, torch.int64, torch.uint32)
    test_topk.route(rig, logits, draw_k(rig, experts), rig.flag(), rig.maybe(bias), id_type)


def sigmoid(rig):
    tokens, experts = rig.sizes(ANY, EXPERTS)
    logits, bias = draw_logits(rig, tokens, experts), rig.maybe(rig.normal(experts, std=0.3))
    options = {"renormalize": rig.flag(), "scale": rig.pick(1.0, 2.5)}
    test_grouped_topk.by_sigmoid(rig, logits, draw_k(rig, experts), bias, **options)


def expert_groups(rig):
    """Tokens, experts, groups, kept groups and k."""
    groups = rig.size(1, 32)
    tokens, experts = rig.sizes(ANY, (2 * groups, 4096))
    size, kept = experts // groups, rig.between(1, groups)
    return tokens, groups * size, groups, kept, draw_k(rig, kept * size)


def grouped(rig):
    tokens, experts, *choice = expert_groups(rig)
    logits = draw_logits(rig, tokens, experts)
    test_grouped_topk.check_groups(rig, logits, *choice, rig.pick(*SCORERS))


def route(rig):
    tokens, experts, groups, kept, k = expert_groups(rig)
    logits = draw_logits(rig, tokens, experts)
    call = test_fusions.route_call(rig, tokens, experts, k, logits.dtype, groups, kept)
    test_fusions.assert_fused(rig, call.with_values(0, logits))


def align(rig):
    experts, block_size = rig.size(*EXPERTS), rig.size(1, 256)
    ids = rig.indices(experts, *rig.pick(rig.sizes(ANY, (1, 8)), rig.sizes(ANY)))
    if rig.pick(0, 0, 0, 1):
        test_moe_align.align_as_sglang(rig, ids, experts, block_size)
        return
    size = test_moe_align.worst_case(ids.numel(), experts, block_size) + rig.pick(0, rig.size())
    expert_map = rig.maybe(rig.indices(experts, experts))
    test_moe_align.align(rig, ids, experts, block_size, expert_map, size)


def moe_sum(rig):
    tokens, k, hidden = rig.sizes(ANY, (0, 70), ANY)
    experts = rig.size(0, 300)
    ids = rig.maybe(rig.indices(experts, tokens, k))
    expert_map = None if ids is None else rig.maybe(rig.indices(experts, experts))
    x, scale = rig.floats(tokens, k, hidden), rig.pick(1.0, 2.5, -0.3)
    test_moe_sum.total(rig, x, scale, ids, expert_map)


def lora_sizes(rig, segmented):
    """A batch, a rank and a width. Matrix units take multiples of 8, so most sizes are."""
    tokens, width = rig.sizes(ANY, ANY)
    rank = rig.size(1, min(RANKS[1], 8 * rig.elements // max(tokens * width, 1)))
    if rig.pick(1, 1, 0):
        rank, width = (8 * math.ceil(size / 8) for size in (rank, width))
    adapters = rig.size(0, min(300, max(2, rig.elements // max(rank * width, 1))))
    count, seq_lens = rig.size(0, 3000) if segmented else tokens, None
    if segmented:
        lengths = lora.uneven_lengths(rig, rig.pick(tokens, tokens // 2, 2 * tokens), count)
        seq_lens = rig.tensor(lengths, rig.index_type())
        seq_lens = rig.hostile(seq_lens, tokens + 1) if rig.flag() else seq_lens
    return lora.Batch(tokens, adapters, rig.indices(adapters, count), seq_lens), rank, width


def column_offset(rig):
    return rig.pick(0, 8, 64, rig.between(0, 17))


def shrink(rig, segmented):
    batch, rank, width = lora_sizes(rig, segmented)
    lora.check_shrink(rig, batch, rig.float_type(), rank, width)


def expand(rig, segmented):
    (batch, rank, width), dtype = lora_sizes(rig, segmented), rig.float_type()
    low_rank = lora.draw_rows(rig, batch, rank, rig.pick(torch.float32, dtype))
    weights, offset = lora.draw_weights(rig, batch, width, rank, dtype), column_offset(rig)
    base = lora.draw_base(rig, batch, offset + width + column_offset(rig), dtype)
    lora.expand(rig, batch, low_rank, weights, base, offset, accumulate=rig.flag())


def add_lora(rig):
    batch, rank, width = lora_sizes(rig, rig.flag())
    unit = 1 if rank % 8 or width % 8 else 8

    def up_to(low, size):
        return unit * rig.size(low, size // unit)

    hidden, first = rig.pick((width, up_to(0, width)), (up_to(0, width), width))
    others = [(up_to(1, rank), up_to(0, width)) for _ in range(rig.pick(0, 0, 1, 2, 4))]
    shapes = [(rank, first), *others]
    lora.check_pairs(rig, batch, rig.float_type(), hidden, shapes, column_offset(rig))


PROPERTIES = {
    "fp8_quant_static": partial(fp8, mode="static"),
    "fp8_quant_blocks": partial(fp8, mode="blocks"),
    "fp8_quant_per_tensor": partial(fp8, mode="per_tensor"),
    "fp8_quant_per_token": partial(fp8, mode="per_token"),
    "per_group_fp8_quant": fp8_groups,
    "rms_norm": partial(norm, forms=("plain", "in_place")),
    "fused_add_rms_norm": partial(norm, forms=("residual",)),
    "fused_add_rms_norm_fp8_quant": norm_fp8,
    "norm_group_fp8_quant": norm_group_fp8,
    "silu_and_mul": partial(gated, names=("silu",)),
    "gelu_and_mul": partial(gated, names=("gelu", "gelu_tanh")),
    "silu_and_mul_fp8_quant": silu_fp8,
    "awq_dequantize": awq,
    "rotary_embedding": rotary,
    "topk_softmax": softmax,
    "topk_sigmoid": sigmoid,
    "grouped_topk": grouped,
    "moe_route": route,
    "moe_align_block_size": align,
    "moe_sum": moe_sum,
    "bgmv_shrink": partial(shrink, segmented=False),
    "sgmv_shrink": partial(shrink, segmented=True),
    "bgmv_expand": partial(expand, segmented=False),
    "sgmv_expand": partial(expand, segmented=True),
    "add_lora": add_lora,
}
