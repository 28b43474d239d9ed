"""vLLM's norms and activations, its per-group quantisation, and its fusions of them."""

import math

import torch
from torch import Tensor, float32

from kernels_common._checks import refuse_shape
from kernels_common._ops import activation, fp8

from .. import _ops
from ._shared import expect_fp8, quantise_groups


def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """As `llm_kernels.rms_norm`, into `out`."""
    if weight is not None and weight.dim() == 2:
        raise NotImplementedError("rms_norm: a 2-D weight is not implemented")
    _ops.rms_norm(out, input, weight, epsilon)


def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> None:
    """As `llm_kernels.fused_add_rms_norm`."""
    _ops.fused_add_rms_norm(input, residual, weight, epsilon)


def silu_and_mul(out: Tensor, x: Tensor) -> None:
    """As `llm_kernels.silu_and_mul`, into `out`."""
    _ops.silu_and_mul(out, x)


def gelu_and_mul(out: Tensor, x: Tensor) -> None:
    """As `llm_kernels.gelu_and_mul`, into `out`."""
    _ops.gelu_and_mul(out, x, False)


def gelu_tanh_and_mul(out: Tensor, x: Tensor) -> None:
    """As `llm_kernels.gelu_and_mul` with `approximate="tanh"`, into `out`."""
    _ops.gelu_and_mul(out, x, True)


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
    """As `llm_kernels.per_group_fp8_quant`, for two dimensions or more.

    `tma_aligned_scales` pads each column of column-major scales to a multiple of 4. `use_ue8m0`
    gives power-of-two scales; None, which in vLLM asks its DeepGEMM settings, means False.
    """
    op = "per_token_group_quant_fp8"
    if x.dim() < 2:
        refuse_shape(op, "x", "[..., tokens, hidden]", x)
    if dtype is not None:
        expect_fp8(op, "dtype", dtype)
    if out_q is None:
        out_q = x.new_empty(x.shape, dtype=dtype or fp8.codes_dtype(x))
    *batch, tokens, hidden = x.shape
    groups = hidden // group_size if group_size > 0 else 0  # the op refuses a bad size
    if column_major_scales:
        pitch = (tokens + 3) // 4 * 4 if tma_aligned_scales else tokens
        # Slicing padded scales would guard on the padding, which torch.export cannot prove.
        outer = [math.prod(batch[i + 1 :]) * groups * pitch for i in range(len(batch))]
        scales = x.new_empty_strided((*batch, tokens, groups), (*outer, 1, pitch), dtype=float32)
    else:
        scales = x.new_empty(*batch, tokens, groups, dtype=float32)
    options = group_size, eps, bool(use_ue8m0)
    quantise_groups(op, _ops.per_group_fp8_quant, out_q, scales, x, *options)
    return out_q, scales


def rms_norm_dynamic_per_token_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `llm_kernels.fused_add_rms_norm_fp8_quant`. Outer dimensions count as one of tokens."""
    op = "rms_norm_dynamic_per_token_quant"
    expect_fp8(op, "quant_dtype", quant_dtype)
    out = codes = input.new_empty(input.shape, dtype=quant_dtype)
    if input.dim() > 2:
        if residual is not None and residual.shape != input.shape:
            refuse_shape(op, "residual", str(list(input.shape)), residual)
        input, out = input.flatten(0, -2), codes.flatten(0, -2)
        # A view or an error: the sum would be lost in a copy.
        residual = None if residual is None else residual.view(input.shape)
    scales = input.new_empty((*input.shape[:1], 1), dtype=float32)
    _ops.fused_add_rms_norm_fp8_quant(out, scales, input, residual, weight, epsilon, scale_ub)
    return codes, scales


def silu_and_mul_per_block_quant(
    input: Tensor,
    group_size: int,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `llm_kernels.silu_and_mul_fp8_quant`, with scales of at least 1 / (FMAX * 512)."""
    op = "silu_and_mul_per_block_quant"
    expect_fp8(op, "quant_dtype", quant_dtype)
    if scale_ub is not None:
        raise NotImplementedError(f"{op}: scale_ub is not implemented")
    if input.dim() != 2:
        refuse_shape(op, "input", "[tokens, 2 * width]", input)
    out = input.new_empty(input.shape[0], input.shape[1] // 2, dtype=quant_dtype)
    return activation.silu_and_mul_fp8_quant(
        input, group_size, eps=1 / 512, column_major_scales=is_scale_transposed, out=out
    )
