"""One or two typical calls of each op, for the tests of what holds for every op.

A new op needs only an entry here to be covered by those tests. Each entry draws new values every
time that it is built, in shapes that depend on the token count alone.
"""

import functools

import pytest
import torch

import llm_kernels as K
from kernels_common import OPS
from llm_kernels.compat import sglang, vllm

from .calls import Arg, Call, free, in_place
from .layouts import LARGE_BYTE
from .lora import uneven_lengths

FP8, FP32 = torch.float8_e4m3fn, torch.float32
HIDDEN, EXPERTS, TOP_K, ADAPTERS, RANK = 256, 64, 8, 3, 16
GROUPS = {"num_groups": 8, "kept_groups": 4, "renormalize": True}


def fp8_tensors(rig, tokens, dtype):
    x = rig.normal(tokens, 4 * HIDDEN, dtype=dtype)
    return Arg(x, around=LARGE_BYTE), rig.output(*x.shape, dtype=FP8)


def fp8_static(rig, tokens, dtype, index_type, *, blocks):
    x, out = fp8_tensors(rig, tokens, dtype)
    scale = rig.normal(*((max(tokens, 1), 8) if blocks else (1,))).abs() / 100 + 0.005
    return Call(K.scaled_fp8_quant, x, free(scale), out=out)


def fp8_per_tensor(rig, tokens, dtype, index_type):
    # Only the drop-in lets a caller supply the scale's memory.
    scale = rig.output(1, dtype=FP32)
    return Call(sglang.per_tensor_quant_fp8, *fp8_tensors(rig, tokens, dtype), scale)


def fp8_per_token(rig, tokens, dtype, index_type):
    scale = rig.output(tokens, 1, dtype=FP32, strides="any")
    return Call(sglang.per_token_quant_fp8, *fp8_tensors(rig, tokens, dtype), scale)


def fp8_bounded(rig, tokens, dtype, index_type):
    x, out = fp8_tensors(rig, tokens, dtype)
    return Call(K.scaled_fp8_quant, x, per_token=True, scale_ub=rig.normal(1).abs() + 1, out=out)


def fp8_groups(rig, tokens, dtype, index_type, *, fused):
    x, out = fp8_tensors(rig, tokens, dtype)
    if fused:  # SiLU leaves these gates as they are, and so every implementation gives these codes
        gate = rig.integers(0, 3, *x.values.shape) * 32
        x = Arg(torch.cat([gate.to(dtype), x.values], 1), around=LARGE_BYTE)
    scales = rig.output(tokens, 4 * HIDDEN // 128, dtype=FP32, strides="any")
    options = 128, 1e-10, -448.0, 448.0, False, fused
    return Call(sglang.sgl_per_token_group_quant_fp8, x, out, scales, *options)


def norm(rig, tokens, dtype, index_type):
    x, weight = rig.normal(tokens, 2, 128, dtype=dtype), rig.normal(128, dtype=dtype)
    return Call(K.rms_norm, x, weight, 1e-6, out=rig.output(*x.shape, dtype=dtype))


def add_norm(rig, tokens, dtype, index_type):
    x, residual = (in_place(rig.normal(tokens, 4 * HIDDEN, dtype=dtype)) for _ in range(2))
    return Call(K.fused_add_rms_norm, x, residual, rig.normal(4 * HIDDEN, dtype=dtype), 1e-6)


def powers_of_two(rig, count, *shape, dtype):
    """Either sign of 1, 2, 4 and so on. A product with one of them needs no rounding."""
    return (2 ** rig.integers(0, count, *shape) * (2 * rig.integers(0, 2, *shape) - 1)).to(dtype)


def norm_fp8(rig, tokens, dtype, index_type):
    """Rows have one of three norms and hold powers of two, so no code hangs on a rounding."""
    x, residual = (powers_of_two(rig, 1, tokens, 4 * HIDDEN, dtype=dtype) for _ in range(2))
    x[:, ::2], residual[:, 1::2] = 0, 0
    residual *= powers_of_two(rig, 3, tokens, 1, dtype=dtype)
    weight, out = powers_of_two(rig, 4, 4 * HIDDEN, dtype=dtype), rig.output(*x.shape, dtype=FP8)
    # Only the registered op lets a caller supply the scales' memory.
    scale = rig.output(tokens, 1, dtype=FP32, strides="any")
    op = OPS["fused_add_rms_norm_fp8_quant"].overload
    return Call(op, out, scale, x, in_place(residual), weight, 1e-6, rig.tensor([16.0]))


def gated(rig, tokens, dtype, index_type, *, function):
    gate = rig.normal(tokens, HIDDEN, dtype=dtype)
    x = torch.cat([gate, powers_of_two(rig, 2, *gate.shape, dtype=dtype)], 1)
    return Call(function, x, out=rig.output(*gate.shape, dtype=dtype))


def awq(rig, tokens, dtype, index_type):
    qweight, zeros = (rig.integers(-(2**31), 2**31, rows, 32) for rows in (4 * tokens, tokens))
    scales, out = rig.normal(tokens, 256, dtype=dtype), rig.output(4 * tokens, 256, dtype=dtype)
    return Call(K.awq_dequantize, qweight, scales, zeros, out=out)


def rotary(rig, tokens, dtype, index_type, *, neox):
    """NeoX has per-head tensors and a cache like them; GPT-J flat batches and an fp32 cache."""
    shape, head = ((tokens,), (2, 64)) if neox else ((2, tokens), (128,))
    positions = free(rig.integers(0, 100, *shape, dtype=index_type))
    query, key = (in_place(rig.normal(*shape, *head, dtype=dtype)) for _ in range(2))
    cache = rig.normal(100, 64, dtype=dtype if neox else FP32)
    return Call(K.rotary_embedding, positions, query, key, 64, cache, neox)


def topk_tensors(rig, tokens, dtype, index_type):
    """Logits are multiples of 1/4, so that every implementation ranks them alike."""
    logits = (rig.integers(-16, 16, tokens, EXPERTS) / 4).to(dtype)
    ids = rig.output(tokens, TOP_K, dtype=index_type, strides="any")
    return rig.output(tokens, TOP_K, dtype=FP32), ids, logits


def topk(rig, tokens, dtype, index_type):
    weights, ids, logits = topk_tensors(rig, tokens, dtype, index_type)
    bias = free(rig.integers(0, 2, EXPERTS).float().neg())
    return Call(K.topk_softmax, logits, TOP_K, renormalize=True, bias=bias, out=(weights, ids))


def topk_vllm(rig, tokens, dtype, index_type):
    weights, ids, logits = topk_tensors(rig, tokens, dtype, index_type)
    rows = rig.output(tokens, TOP_K, dtype=torch.int32)
    padding = free(rig.integers(0, 4, tokens) == 0)
    return Call(vllm.topk_softmax, weights, ids, rows, logits, is_padding=padding)


def topk_sglang(rig, tokens, dtype, index_type):
    bias = free(rig.integers(-4, 4, EXPERTS) / 4)
    tensors = topk_tensors(rig, tokens, dtype, index_type)
    return Call(sglang.topk_softmax, *tensors, correction_bias=bias)


def sigmoid_tensors(rig, tokens, dtype, index_type):
    """Logits of both signs would let pairs of scores tie, as sigmoid(x) + sigmoid(-x) is 1."""
    weights, ids, logits = topk_tensors(rig, tokens, dtype, index_type)
    return weights, ids, logits.abs(), free(rig.integers(0, 2, EXPERTS).float().neg())


def topk_sigmoid(rig, tokens, dtype, index_type):
    weights, ids, logits, bias = sigmoid_tensors(rig, tokens, dtype, index_type)
    rows = rig.output(tokens, TOP_K, dtype=torch.int32)
    padding = free(rig.integers(0, 4, tokens) == 0)
    return Call(vllm.topk_sigmoid, weights, ids, rows, logits, True, bias, 2.5, padding)


def grouped_topk(rig, tokens, dtype, index_type):
    *out, logits, bias = sigmoid_tensors(rig, tokens, dtype, index_type)
    return Call(K.grouped_topk, logits, TOP_K, **GROUPS, bias=bias, scale=2.5, out=tuple(out))


def routing(rig, tokens, index_type, mapped):
    expert_map = rig.integers(-1, EXPERTS // 8, EXPERTS, dtype=index_type) if mapped else None
    return free(rig.integers(0, EXPERTS, tokens, TOP_K, dtype=index_type)), free(expert_map)


def aligned(rig, tokens):
    blocks = EXPERTS + tokens * TOP_K // 16
    return tuple(
        rig.output(n, dtype=torch.int32, strides="dense") for n in (blocks * 16, blocks, 1)
    )


def align(rig, tokens, dtype, index_type, *, mapped):
    ids, expert_map = routing(rig, tokens, index_type, mapped)
    options = {"num_experts": EXPERTS, "block_size": 16, "expert_map": expert_map}
    return Call(K.moe_align_block_size, ids, **options, out=aligned(rig, tokens))


def moe_route(rig, tokens, dtype, index_type):
    *out, logits, bias = sigmoid_tensors(rig, tokens, dtype, index_type)
    options = {"bias": bias, "expert_map": routing(rig, tokens, index_type, True)[1], **GROUPS}
    out = (*out, *aligned(rig, tokens))
    return Call(K.moe_route, logits, TOP_K, block_size=16, scoring="sigmoid", **options, out=out)


def moe_sum(rig, tokens, dtype, index_type, *, mapped):
    x, out = rig.normal(tokens, TOP_K, 128, dtype=dtype), rig.output(tokens, 128, dtype=dtype)
    ids, expert_map = routing(rig, tokens, index_type, True) if mapped else (None, None)
    return Call(K.moe_sum, free(x), scale=2.5, topk_ids=ids, expert_map=expert_map, out=out)


def ternary(rig, *shape, dtype):
    """Sums of products of -1, 0 and 1 are exact, so any order of summation gives the same bits."""
    return rig.integers(-1, 2, *shape).to(dtype)


def lora_route(rig, tokens, index_type, segments):
    """The lengths, or None without segments, and the indices, of which a quarter are -1."""
    indices = rig.integers(0, ADAPTERS, segments or tokens, dtype=index_type)
    indices[1:-1:4] = -1
    lengths = uneven_lengths(rig, tokens, segments)
    return free(rig.tensor(lengths, index_type) if segments else None), free(indices)


def shrink(rig, tokens, dtype, index_type, *, segments):
    x, a = (ternary(rig, *rows, HIDDEN, dtype=dtype) for rows in [(tokens,), (ADAPTERS, RANK)])
    route = filter(None, lora_route(rig, tokens, index_type, segments))
    op = K.sgmv_shrink if segments else K.bgmv_shrink
    return Call(op, x, a, rig.output(tokens, RANK, dtype=FP32), *route, 0.5)


def expand(rig, tokens, dtype, index_type, *, segments):
    low_rank = ternary(rig, tokens, RANK, dtype=FP32)
    b = ternary(rig, ADAPTERS, HIDDEN, RANK, dtype=dtype)
    out = in_place(ternary(rig, tokens, HIDDEN + 16, dtype=dtype))
    route = filter(None, lora_route(rig, tokens, index_type, segments))
    return Call(K.sgmv_expand if segments else K.bgmv_expand, low_rank, b, out, *route, offset=8)


def add_lora(rig, tokens, dtype, index_type, *, segments):
    shapes = [(RANK, HIDDEN - 64), (8, 64)]
    a = [ternary(rig, ADAPTERS, rank, HIDDEN, dtype=dtype) for rank, _ in shapes]
    b = [ternary(rig, ADAPTERS, width, rank, dtype=dtype) for rank, width in shapes]
    x, out = (ternary(rig, tokens, HIDDEN, dtype=dtype) for _ in range(2))
    seq_lens, indices = lora_route(rig, tokens, index_type, segments)
    return Call(K.add_lora, in_place(out), x, a, b, indices, seq_lens=seq_lens, scale=0.5)


SAMPLES = {
    "fp8_static": functools.partial(fp8_static, blocks=False),
    "fp8_blocks": functools.partial(fp8_static, blocks=True),
    "fp8_per_tensor": fp8_per_tensor,
    "fp8_per_token": fp8_per_token,
    "fp8_bounded": fp8_bounded,
    "fp8_groups": functools.partial(fp8_groups, fused=False),
    "silu_fp8": functools.partial(fp8_groups, fused=True),
    "norm": norm,
    "add_norm": add_norm,
    "norm_fp8": norm_fp8,
    "silu": functools.partial(gated, function=K.silu_and_mul),
    "gelu": functools.partial(gated, function=K.gelu_and_mul),
    "awq": awq,
    "rotary_neox": functools.partial(rotary, neox=True),
    "rotary_gptj": functools.partial(rotary, neox=False),
    "topk": topk,
    "topk_vllm": topk_vllm,
    "topk_sglang": topk_sglang,
    "topk_sigmoid": topk_sigmoid,
    "grouped_topk": grouped_topk,
    "moe_route": moe_route,
    "align": functools.partial(align, mapped=False),
    "align_mapped": functools.partial(align, mapped=True),
    "moe_sum": functools.partial(moe_sum, mapped=False),
    "moe_sum_mapped": functools.partial(moe_sum, mapped=True),
    "bgmv_shrink": functools.partial(shrink, segments=0),
    "sgmv_shrink": functools.partial(shrink, segments=5),
    "bgmv_expand": functools.partial(expand, segments=0),
    "sgmv_expand": functools.partial(expand, segments=5),
    "add_lora": functools.partial(add_lora, segments=0),
    "add_lora_segments": functools.partial(add_lora, segments=5),
    "add_lora_many_segments": functools.partial(add_lora, segments=200),
}

each_sample = pytest.mark.parametrize("name", SAMPLES)


def sample(rig, name, tokens, dtype=torch.bfloat16, index_type=torch.int32):
    call = SAMPLES[name](rig, tokens, dtype, index_type)
    rig.note(call)
    return call
