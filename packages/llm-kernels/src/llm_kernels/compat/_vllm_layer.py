"""vLLM's norms and activations, and its per-group quantisation."""

import torch
from torch import Tensor, float32, int8
from torch.compiler import is_dynamo_compiling

from kernels_common._checks import FLOATS, refuse_shape
from kernels_common._ops import fp8

from .. import _ops
from ._groups import LEAST_EPS, LIMITS, expect_codes, quantise_groups, quantise_within
from ._layer import MAX_DIMS, add_norm, gate_rows, norm
from ._shared import as_rows, expect, expect_output, unit_stride


def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """As `llm_kernels.rms_norm`, into `out`. Row `i` of a 2-D weight applies to `input[i]`."""
    if weight is not None and weight.dim() == 2:
        return _norm_by_batch(out, input, weight, epsilon)
    if not is_dynamo_compiling():
        try:
            return _ops.rms_norm(out, input, weight, epsilon)
        except RuntimeError:
            pass
    return norm(_ops, out, unit_stride(input), weight, epsilon, 0.0)


def _norm_by_batch(out: Tensor, input: Tensor, weight: Tensor, epsilon: float) -> None:
    op = "rms_norm"
    if input.dim() < 2:
        refuse_shape(op, "input", "[batch, ..., hidden] with a 2-D weight", input)
    batch, *inner, hidden = input.shape
    expect(op, "input", input, input.shape, FLOATS, input)
    expect(op, "weight", weight, (batch, hidden), (input.dtype, float32), input)
    expect_output(op, "out", out, input.shape, [input.dtype], input)
    rows = as_rows(input.float())
    normed = torch.empty_like(rows)
    _ops.rms_norm(normed, rows, None, epsilon)
    out.copy_(normed.view(input.shape) * weight.view(batch, *[1] * len(inner), hidden))


def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> None:
    """As `llm_kernels.fused_add_rms_norm`."""
    if not is_dynamo_compiling():
        try:
            return _ops.fused_add_rms_norm(input, residual, weight, epsilon)
        except RuntimeError:
            if input.dim() <= MAX_DIMS and (weight is None or weight.dtype == input.dtype):
                raise
    return add_norm(_ops, input, residual, weight, epsilon, 0.0)


def silu_and_mul(out: Tensor, x: Tensor) -> None:
    """As `llm_kernels.silu_and_mul`, into `out`."""
    if x.dim() > MAX_DIMS:
        return gate_rows("silu_and_mul", _ops.silu_and_mul, out, x)
    return _ops.silu_and_mul(out, x)


def gelu_and_mul(out: Tensor, x: Tensor) -> None:
    """As `llm_kernels.gelu_and_mul`, into `out`."""
    if x.dim() > MAX_DIMS:
        return gate_rows("gelu_and_mul", _ops.gelu_and_mul, out, x, False)
    return _ops.gelu_and_mul(out, x, False)


def gelu_tanh_and_mul(out: Tensor, x: Tensor) -> None:
    """As `llm_kernels.gelu_and_mul` with `approximate="tanh"`, into `out`."""
    if x.dim() > MAX_DIMS:
        return gate_rows("gelu_tanh_and_mul", _ops.gelu_and_mul, out, x, True)
    return _ops.gelu_and_mul(out, x, True)


def per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    tma_aligned_scales: bool = False,
    out_q: Tensor | None = None,
    use_ue8m0: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """As `llm_kernels.per_group_fp8_quant`, for any rank, and for int8 codes, which are truncated.

    `tma_aligned_scales` pads each column of column-major scales to a multiple of 4. `use_ue8m0`
    gives power-of-two scales; None, which in vLLM asks its DeepGEMM settings, means False.
    """
    op, shape = "per_token_group_quant_fp8", x.shape
    if len(shape) < (2 if column_major_scales else 1):
        refuse_shape(op, "x", "[..., tokens, hidden]", x)
    if dtype is not None:
        expect_codes(op, "dtype", dtype)
    if out_q is None:
        out_q = x.new_empty(shape, dtype=dtype or fp8.codes_dtype(x))
    *outer, hidden = shape
    groups = hidden // group_size if group_size > 0 else 0  # the op refuses a bad size
    if column_major_scales:
        scales = column_major(x, outer, groups, 4 if tma_aligned_scales else 1)
    else:
        scales = x.new_empty((*outer, groups), dtype=float32)
    options = group_size, eps or LEAST_EPS, bool(use_ue8m0)
    if out_q.dtype == int8:
        expect_output(op, "out_q", out_q, shape, [int8], x)
        codes, found = quantise_within(op, x, *options, int8, LIMITS[int8])
        return out_q.copy_(codes), scales.copy_(found)
    quantise_groups(op, _ops.per_group_fp8_quant, out_q, scales, x, *options)
    return out_q, scales


def column_major(like: Tensor, outer: list[int], groups: int, alignment: int) -> Tensor:
    """Scales `[*batch, tokens, groups]`, with columns a multiple of `alignment` apart."""
    pitch = (outer[-1] + alignment - 1) // alignment * alignment
    strides, step = [1, pitch], pitch * groups
    for size in reversed(outer[:-1]):
        strides.insert(0, step)
        step = step * size
    return like.new_empty_strided((*outer, groups), strides, dtype=float32)
