"""Calls of every unfused op at the shapes of real models, on tensors that have no memory."""

import itertools
import sys

import torch

from kernels_ascend._launch import Kernel
from kernels_ascend._registration import run
from kernels_common._ops.moe_align import block_count

BF16, FP32 = torch.bfloat16, torch.float32
FLOATS = torch.float16, BF16, FP32
INT32, INT64 = torch.int32, torch.int64

# Hidden and feed-forward widths of Qwen2.5-0.5B and -7B, Llama-3-8B and -70B, and DeepSeek-V3.
WIDTHS = (896, 4864, 3584, 18_944, 4096, 14_336, 8192, 28_672, 7168)
RANKS = (1, 8, 16, 24, 32, 64, 128, 256, 320, 512)
# Experts and k of Mixtral, Qwen1.5-MoE, Qwen3, DeepSeek-V3, Kimi-K2, Qwen3-Next, and the limit.
ROUTERS = ((8, 2), (60, 4), (128, 8), (256, 8), (384, 8), (512, 10), (4096, 4096))
# Query heads, key heads, head size and rotated channels.
HEADS = ((32, 8, 128, 128), (14, 2, 64, 64), (128, 1, 192, 64), (16, 8, 256, 256))


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def lora(tokens, dtype, ranks=RANKS, widths=WIDTHS):
    segments = empty(INT64, min(tokens, 9))
    for rank, width, low_type in itertools.product(ranks, widths, {dtype, FP32}):
        full, low = empty(dtype, tokens, width), empty(low_type, tokens, rank)
        a, b = empty(dtype, 4, rank, width), empty(dtype, 4, width, rank)
        yield "bgmv_shrink", full, a, low, empty(INT64, tokens), 0.5
        yield "bgmv_expand", low, b, full, empty(INT32, tokens), 0, True
        yield "sgmv_shrink", full, a, low, segments, segments, 1.0
        yield "sgmv_expand", low, b, full, segments, segments, 0, False
        yield "add_lora", full, full, [a], [b], segments, segments, 1.0, 0


def fp8(tokens, dtype):
    for width in WIDTHS:
        x, out = empty(dtype, tokens, width), empty(torch.float8_e4m3fn, tokens, width)
        for blocks in [(1,), (tokens, 1), (1, width), (tokens, width // 128)]:
            yield "fp8_quant_static", out, x, empty(FP32, *blocks)
        yield "fp8_quant_per_tensor", out, empty(FP32, 1), x
        yield "fp8_quant_per_token", out, empty(FP32, tokens, 1), x, None
        for size in (128, width):
            scales = empty(FP32, tokens, width // size)
            yield "per_group_fp8_quant", out, scales, x, size, 1e-10, True


def norms(tokens, dtype):
    for shape in [*((width,) for width in WIDTHS), *((heads, size) for heads, _, size, _ in HEADS)]:
        x, other = (empty(dtype, tokens, *shape) for _ in range(2))
        yield "rms_norm", other, x, empty(dtype, shape[-1]), 1e-6
        yield "fused_add_rms_norm", x, other, None, 1e-5


def activations(tokens, dtype):
    for width in WIDTHS:
        out, x = empty(dtype, tokens, width), empty(dtype, tokens, 2 * width)
        yield "silu_and_mul", out, x
        yield "gelu_and_mul", out, x, True


def awq(tokens, dtype):
    for rows, columns in itertools.pairwise(WIDTHS):
        qweight, zeros = (empty(INT32, n, columns // 8) for n in (rows, rows // 128))
        out, scales = (empty(dtype, n, columns) for n in (rows, rows // 128))
        yield "awq_dequantize", out, qweight, scales, zeros


def rotary(tokens, dtype):
    for (queries, keys, size, rotated), cache_type in itertools.product(HEADS, {dtype, FP32}):
        query, key = (empty(dtype, tokens, heads * size) for heads in (queries, keys))
        cache, positions = empty(cache_type, 131_072, rotated), empty(INT64, tokens)
        yield "rotary_embedding", positions, query, key, size, cache, size == rotated, 0, False


def moe(tokens, dtype):
    for (experts, k), width in zip(ROUTERS, WIDTHS, strict=False):
        ids, size = empty(INT32, tokens, k), 16 * block_count(tokens * k, experts, 16)
        aligned = (empty(INT32, n) for n in (size, size // 16, 1))
        logits, slots = empty(dtype, tokens, experts), empty(dtype, tokens, k, width)
        choice, groups = (empty(FP32, tokens, k), ids, logits, True), 8 if experts == 256 else 1
        yield "topk_softmax", *choice, None
        yield "topk_sigmoid", *choice, None, 1.0
        yield "grouped_topk", *choice, empty(FP32, experts), 2.5, 1, groups, min(groups, 4)
        yield "moe_align_block_size", *aligned, ids, experts, 16, None
        yield "moe_sum", empty(dtype, tokens, width), slots, 1.0, None, None


def calls(tokens, dtype, **lora_sizes):
    yield from lora(tokens, dtype, **lora_sizes)
    for family in (fp8, norms, activations, awq, rotary, moe):
        yield from family(tokens, dtype)


def launch(some_calls):
    for call in some_calls:
        run(*call)


def kernel_names():
    modules = [module for name, module in sys.modules.items() if name.startswith("kernels_ascend")]
    return {name for m in modules for name, value in vars(m).items() if isinstance(value, Kernel)}


def assert_no_recompiles(keys):
    """`keys(calls)` has Triton's cache keys, which may single out 1, 16s and sizes past int32."""
    sizes = {"ranks": (16, 64), "widths": (3584,)}
    warm = set(keys(calls(1, BF16, **sizes)))
    for tokens in (2, 16, 17, 255, 4096, 70_001):
        assert set(keys(calls(tokens, BF16, **sizes))) == warm, tokens
    assert set(keys(lora(2**31 - 1, BF16, **sizes))) <= warm  # its limit
    assert set(keys(activations(2**31 + 1, BF16))) <= warm
