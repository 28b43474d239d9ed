"""vLLM's products and experts: what each argument means. The kernels are tested elsewhere."""

from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import pytest
import torch
from torch import bfloat16, float16
from torch.utils._python_dispatch import TorchDispatchMode

import llm_kernels as K
from kernels_common._ops.fp8 import codes_dtype
from llm_kernels.compat import vllm as ops

from .compare import assert_same_bits, bits
from .drop_in import assert_one_graph_serves, assert_refused
from .drop_in import data as data
from .graphs import capture

TOKENS, IN, OUT = 5, 272, 144
EXPERTS, HIDDEN, INNER = 3, 144, 128
MoEActivation = Enum("MoEActivation", {"GELU": "gelu", "SWIGLUOAI": "swigluoai"})


def codes(data, *shape):
    whole = data.whole(*shape)
    return whole.cpu().to(codes_dtype(whole)).to(data.device)


def powers(data, *shape):
    """Scales whose products with small whole numbers are exact."""
    return (2.0 ** data.whole(*shape or (1,)).cpu().float()).view(shape).to(data.device)


def spread(scale, shape, block=(1, 1)):
    """In fp64, with each element repeated over its block."""
    scale = scale.cpu().double()
    if block != (1, 1):
        scale = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return scale[: shape[0], : shape[1]]
    return scale.expand(shape)


def mm_arguments(data, tokens=TOKENS, blocks=False):
    shapes = ((tokens, 3), (3, 2)) if blocks else ((tokens, 1), (1, OUT))
    return codes(data, tokens, IN), codes(data, OUT, IN).t(), *(powers(data, *s) for s in shapes)


@pytest.mark.parametrize("shape_a", [(), (1,), (1, 1), (TOKENS, 1), (TOKENS,)])
@pytest.mark.parametrize("shape_b", [(), (1, 1), (1, OUT), (OUT, 1), (OUT,)])
def test_scaled_mm_broadcasts_its_scales(data, shape_a, shape_b):
    a, b = mm_arguments(data)[:2]
    scale_a, scale_b, bias = powers(data, *shape_a), powers(data, *shape_b), data.whole(1, OUT)
    got = ops.cutlass_scaled_mm(a, b, scale_a, scale_b, float16, bias)
    left = a.cpu().double() * spread(scale_a.view(-1, 1), a.shape)
    right = b.cpu().double() * spread(scale_b.view(1, -1), b.shape)
    assert torch.equal(got.cpu(), (left @ right + bias.cpu()).half())


@pytest.mark.parametrize("column_major", [False, True])
def test_scaled_mm_in_blocks(data, column_major):
    a, b, *scales = mm_arguments(data, blocks=True)
    scale_a, scale_b = (each.t().contiguous().t() if column_major else each for each in scales)
    got = ops.cutlass_scaled_mm(a=a, b=b, scale_a=scale_a, scale_b=scale_b, out_dtype=bfloat16)
    left = a.cpu().double() * spread(scale_a, a.shape, (1, 128))
    right = b.cpu().double() * spread(scale_b, b.shape, (128, 128))
    assert torch.equal(got.cpu(), (left @ right).bfloat16())


def test_scaled_mm_tells_blocks_from_as_many_columns(data):
    a, b, scale_b = codes(data, 2, 1024), codes(data, 8, 1024).t(), powers(data, 8, 1)
    got = ops.cutlass_scaled_mm(a, b, powers(data, 2, 8).fill_(1), scale_b, float16)
    right = b.cpu().double() * spread(scale_b, b.shape, (128, 128))
    assert torch.equal(got.cpu(), (a.cpu().double() @ right).half())


def test_scaled_mm_keeps_leading_dimensions(data):
    a, b, scale_a, scale_b = mm_arguments(data, 6)
    want = ops.cutlass_scaled_mm(a, b, scale_a, scale_b, float16).view(2, 3, OUT)
    for scale in (scale_a, scale_a.view(2, 3, 1)):
        assert_same_bits(ops.cutlass_scaled_mm(a.view(2, 3, IN), b, scale, scale_b, float16), want)
    assert ops.cutlass_scaled_mm(a[:0], b, scale_a[:0], scale_b, float16).shape == (0, OUT)


def test_scaled_mm_refusals(data):
    a, b, scale_a, scale_b = mm_arguments(data)
    refused, mm = partial(assert_refused, error=NotImplementedError), ops.cutlass_scaled_mm
    int8 = a.view(torch.int8), b.view(torch.int8)
    refused("a of dtype torch.int8 is not supported", mm, *int8, scale_a, scale_b, float16)
    row_major = codes(data, IN, OUT)
    assert_refused("b must be column-major", mm, a, row_major, scale_a, scale_b, float16)
    assert_refused(r"\[..., K\] and \[K, N\]", mm, a[:, :16], b, scale_a, scale_b, float16)
    assert_refused("out_dtype must be", mm, a, b, scale_a, scale_b, torch.float32)
    assert_refused("scale_b must have shape", mm, a, b, scale_a, scale_b[:, :2], float16)
    groups = powers(data, TOKENS, 3)
    assert_refused(r"\[3, 2\], as scale_a has groups", mm, a, b, groups, scale_b, float16)


def awq_arguments(data, tokens=TOKENS):
    words = data.normal(64 + 2, OUT // 8).view(torch.int32)
    return data.whole(tokens, 64), words[2:], powers(data, 2, OUT).half() / 4, words[:2]


@pytest.mark.parametrize("invariant", [False, True])
def test_awq_gemm(data, monkeypatch, invariant):
    monkeypatch.setattr("llm_kernels._settings.BATCH_INVARIANT", invariant)
    x, *weight = awq_arguments(data)
    want = x.cpu().double() @ K.awq_dequantize(*weight).cpu().double()
    assert torch.equal(ops.awq_gemm(x, *weight, 8).cpu(), want.half())
    assert_refused(r"input must have shape \[tokens, K\]", ops.awq_gemm, x[:, :8], *weight, 8)
    assert_refused("input must have the dtype of scales", ops.awq_gemm, x.float(), *weight, 8)


@dataclass
class QuantConfig:
    """What `fused_experts` reads of vLLM's FusedMoEQuantConfig."""

    weight_quant_dtype: Any = None
    quant_dtype: Any = None
    w1_scale: Any = None
    w2_scale: Any = None
    w1_bias: Any = None
    w2_bias: Any = None
    block_shape: Any = None


def moe_arguments(data, tokens=TOKENS, k=2, fp8=False):
    make = partial(codes, data) if fp8 else lambda *shape: data.whole(*shape) / 16
    w1, w2 = make(EXPERTS, 2 * INNER, HIDDEN), make(EXPERTS, HIDDEN, INNER)
    x = data.normal(tokens, HIDDEN, dtype=float16)
    return x, w1, w2, powers(data, tokens, k) / 4, data.cyclic(EXPERTS, tokens, k).int()


def fp8_config(data, w1, w2, ends=((), ()), **others):
    scales = [powers(data, EXPERTS, *end) / 32 for end in ends]
    return QuantConfig(w1.dtype, w2.dtype, *scales, **others)


def test_fused_experts_by_position_and_by_keyword(data):
    call, expert_map = moe_arguments(data), data.tensor([2, -1, 0, 1])
    assert_same_bits(ops.fused_experts(*call), K.moe_experts(*call))
    first, second = data.whole(EXPERTS, 2 * INNER), data.whole(EXPERTS, HIDDEN)
    want = K.moe_experts(
        *call, activation="gelu", expert_map=expert_map, gate_up_bias=first, down_bias=second
    )
    config = QuantConfig(w1_bias=first, w2_bias=second)
    got = ops.fused_experts(*call, MoEActivation.GELU, False, 4, expert_map, config)
    assert_same_bits(got, want)
    got = ops.fused_experts(*call, activation="gelu", expert_map=expert_map, quant_config=config)
    assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("ends", "block"),
    [
        (((), ()), None),
        (((1, 1), (1, 1)), None),
        (((2 * INNER, 1), (HIDDEN, 1)), None),
        (((2, 2), (2, 1)), [128, 128]),
    ],
)
def test_fused_experts_in_fp8(data, ends, block):
    x, w1, w2, *routing = moe_arguments(data, fp8=True)
    config = fp8_config(data, w1, w2, ends, block_shape=block)
    pairs = (w1, config.w1_scale), (w2, config.w2_scale)
    want = K.moe_experts(x, *(K.pack_fp8(*pair, block=block) for pair in pairs), *routing)
    assert_same_bits(ops.fused_experts(x, w1, w2, *routing, quant_config=config), want)


@pytest.mark.parametrize("k", [1, 2])
def test_fused_experts_with_the_weight_on_the_input(data, k):
    call = moe_arguments(data, k=k)
    got = ops.fused_experts(*call, apply_router_weight_on_input=True)
    x, w1, w2, weights, ids = (each.cpu() for each in call)
    halves = torch.einsum("tkoi,ti->tko", w1[ids].float(), x.float()) * weights[..., None]
    gated = torch.nn.functional.silu(halves[..., :INNER]) * halves[..., INNER:]
    want = torch.einsum("tkoi,tki->to", w2[ids].float(), gated)
    assert (got.cpu() - want).norm() < 2e-3 * want.norm()


def test_fused_experts_refusals(data):
    call, fp8_call = moe_arguments(data), moe_arguments(data, fp8=True)
    fp8 = fp8_call[1].dtype

    def refused(message, call=call, error=NotImplementedError, **named):
        assert_refused(message, ops.fused_experts, *call, error=error, **named)

    refused("activation='swigluoai' is not supported", activation=MoEActivation.SWIGLUOAI)
    refused("activation='relu2_no_mul' is not supported", activation="relu2_no_mul")
    for kinds in ((torch.int8, torch.int8), ("int4", None), ("mxfp4", None), (fp8, None)):
        message = "weights of {} and activations of {} is not supported".format(*kinds)
        refused(message, quant_config=QuantConfig(*kinds))
    biased = QuantConfig(w1_bias=data.whole(EXPERTS, 2 * INNER))
    refused("with w1_bias", apply_router_weight_on_input=True, quant_config=biased)
    config = partial(fp8_config, data, *fp8_call[1:3])
    refused(r"block_shape=\[64, 64\]", fp8_call, quant_config=config(block_shape=[64, 64]))
    refused("w1_scale must have shape", fp8_call, RuntimeError, quant_config=config(((2,), ())))
    refused("w1_scale must be a tensor", fp8_call, RuntimeError, quant_config=QuantConfig(fp8, fp8))
    refused("must have", fp8_call, RuntimeError)


def scaled_mm(*args):
    return ops.cutlass_scaled_mm(*args, bfloat16)


def fp8_experts(x, w1, w2, weights, ids, w1_scale, w2_scale):
    config = QuantConfig(w1.dtype, w1.dtype, w1_scale, w2_scale)
    return ops.fused_experts(x, w1, w2, weights, ids, quant_config=config)


def fp8_moe_arguments(data, tokens=TOKENS):
    scales = powers(data, 2, EXPERTS) / 32
    return *moe_arguments(data, tokens, fp8=True), scales[0], scales[1].clone()


# Each has its weight second.
CALLS = {
    "scaled_mm": (scaled_mm, mm_arguments),
    "scaled_mm in blocks": (scaled_mm, partial(mm_arguments, blocks=True)),
    "experts": (ops.fused_experts, moe_arguments),
    "fp8 experts": (fp8_experts, fp8_moe_arguments),
    "weighted input": (
        partial(ops.fused_experts, apply_router_weight_on_input=True),
        moe_arguments,
    ),
    "awq_gemm": (partial(ops.awq_gemm, split_k_iters=8), awq_arguments),
}


@pytest.mark.parametrize("name", [name for name in CALLS if name != "awq_gemm"])
def test_the_kernel_gets_the_callers_weight(data, name):
    function, make = CALLS[name]
    arguments, readers = make(data), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            addresses = [each.data_ptr() for each in args if torch.is_tensor(each)]
            if arguments[1].data_ptr() in addresses and not op.is_view:
                readers.append(op.namespace)
            return op(*args, **kwargs or {})

    with Watch():
        function(*arguments)
    assert readers == ["llm_kernels"]


@pytest.mark.parametrize("graph", [False, pytest.param(True, marks=pytest.mark.accelerator)])
@pytest.mark.parametrize("name", CALLS)
def test_rewritten_weights_and_scales_are_seen(data, name, graph):
    function, make = CALLS[name]
    arguments, others = make(data), make(data)
    before, want = function(*arguments), function(*others)
    assert not torch.equal(before, want)
    if graph:
        replay, got = capture(data.device, lambda: function(*arguments))
    for old, new in zip(arguments, others, strict=True):
        bits(old.data).copy_(bits(new))  # which raises no version
    if graph:
        replay()
    assert_same_bits(got if graph else function(*arguments), want)


@pytest.mark.compile
@pytest.mark.parametrize("name", CALLS)
def test_one_traced_graph_serves_any_batch(data, name):
    function, make = CALLS[name]
    assert_one_graph_serves(lambda *args: [function(*args)], partial(make, data))
