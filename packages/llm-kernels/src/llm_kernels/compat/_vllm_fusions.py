"""vLLM's norms and activations with quantisation. What our fusions lack takes several launches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, float32, int8

from kernels_common._checks import refuse, refuse_shape
from kernels_common._ops import activation
from kernels_common._ops.fp8 import FMAX

from .. import _ops
from ._groups import LIMITS, encode, expect_codes, find_scales, split_groups
from ._layer import norm, product_shape
from ._shared import as_rows, expect, expect_output, unit_stride, write_back
from ._vllm_layer import column_major, silu_and_mul

# The least scale in each format.
_FLOORS = {dtype: 1 / (top * 512) for dtype, top in FMAX.items()} | {int8: 2.0**-23}


def rms_norm_static_fp8_quant(
    result: Tensor, input: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    """`rms_norm`, then `scaled_fp8_quant` into `result`, with a scale of one element."""
    norm_static(_ops, "rms_norm_static_fp8_quant", result, input, None, weight, scale, epsilon)


def fused_add_rms_norm_static_fp8_quant(
    result: Tensor, input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, epsilon: float
) -> None:
    """Adds `input` to `residual`, and gives `result` the `rms_norm_static_fp8_quant` of the sum."""
    op = "fused_add_rms_norm_static_fp8_quant"
    norm_static(_ops, op, result, input, residual, weight, scale, epsilon)


def silu_and_mul_quant(result: Tensor, input: Tensor, scale: Tensor) -> None:
    """`silu_and_mul`, then `scaled_fp8_quant` into `result`, with a scale of one element."""
    _quantise_static(_ops, "silu_and_mul_quant", result, _gated(input), scale)


def rms_norm_dynamic_per_token_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `llm_kernels.fused_add_rms_norm_fp8_quant`. Outer dimensions count as one of tokens."""
    op, shape = "rms_norm_dynamic_per_token_quant", input.shape
    if quant_dtype not in FMAX or len(shape) == 0:
        hidden = shape[-1] if shape else 0
        options = quant_dtype, (1, hidden), scale_ub, residual
        return _norm_in_groups(op, input, weight, epsilon, *options)
    out = codes = input.new_empty(shape, dtype=quant_dtype)
    rows, sums = input, residual
    if len(shape) != 2:
        if residual is not None:
            expect_output(op, "residual", residual, shape, [input.dtype], input)
            sums = as_rows(residual)
        rows, out = as_rows(input), as_rows(codes)
        shape = rows.shape
    scales = input.new_empty(shape[0], 1, dtype=float32)
    if weight is None or weight.dtype == input.dtype:
        _ops.fused_add_rms_norm_fp8_quant(out, scales, rows, sums, weight, epsilon, scale_ub)
    else:
        _ops.offset_norm_fp8_quant(out, scales, rows, sums, weight, epsilon, scale_ub, 0.0)
    if residual is not None and sums is not None and rows is not input:
        write_back(residual, sums)
    return codes, scales


def rms_norm_per_block_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    group_size: Sequence[int],
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
    is_scale_transposed: bool = False,
    tma_alignment: int = 0,
) -> tuple[Tensor, Tensor]:
    """As `rms_norm_dynamic_per_token_quant`, with a scale for each `group_size[1]` columns.

    Transposed scales are column-major. With a `tma_alignment` of 4 they keep the outer dimensions
    of `input`, and each column is padded to a multiple of 4.
    """
    op = "rms_norm_per_block_quant"
    if len(group_size) != 2:
        refuse(op, "group_size", "have two entries", group_size)
    if tma_alignment not in (0, 4):
        refuse(op, "tma_alignment", "be 0 or 4", tma_alignment)
    options = quant_dtype, group_size, scale_ub, residual
    codes, scales = _norm_in_groups(op, input, weight, epsilon, *options)
    if is_scale_transposed:
        tokens, groups = scales.shape
        outer = list(input.shape[:-1]) if tma_alignment and input.dim() > 1 else [tokens]
        transposed = column_major(input, outer, groups, tma_alignment or 1)
        scales = transposed.copy_(scales.view(transposed.shape))
    return codes, scales


def silu_and_mul_per_block_quant(
    input: Tensor,
    group_size: int,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `llm_kernels.silu_and_mul_fp8_quant`, with scales of at least 1 / (FMAX * 512).

    Here `scale_ub` caps the scale itself, not the largest magnitude.
    """
    op = "silu_and_mul_per_block_quant"
    if input.dim() != 2:
        refuse_shape(op, "input", "[tokens, 2 * width]", input)
    if quant_dtype in FMAX and scale_ub is None:
        out = input.new_empty(input.shape[0], input.shape[1] // 2, dtype=quant_dtype)
        return activation.silu_and_mul_fp8_quant(
            input, group_size, eps=1 / 512, column_major_scales=is_scale_transposed, out=out
        )
    _expect_format(op, quant_dtype, scale_ub, input)
    codes, scales = _quantise(split_groups(op, _gated(input), group_size), quant_dtype, scale_ub)
    if is_scale_transposed:
        scales = column_major(input, [input.shape[0]], scales.shape[1], 1).copy_(scales)
    return codes, scales


def _gated(input: Tensor) -> Tensor:
    product = input.new_empty(product_shape(input))
    silu_and_mul(product, input)
    return product


def norm_static(
    ops: Any,
    op: str,
    result: Tensor,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    scale: Tensor,
    epsilon: float,
) -> None:
    normed, total = _normalised(ops, op, input, residual, weight, epsilon)
    _quantise_static(ops, op, result, normed, scale)
    if residual is not None:
        residual.copy_(total)


def _normalised(
    ops: Any, op: str, input: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The norm and the sum, which the caller stores in `residual` once nothing can fail."""
    total = input
    if residual is not None:
        expect_output(op, "residual", residual, input.shape, [input.dtype], input)
        total = input + residual
    normed = input.new_empty(input.shape)
    norm(ops, normed, unit_stride(total), weight, epsilon, 0.0)
    return normed, total


def _quantise_static(ops: Any, op: str, result: Tensor, values: Tensor, scale: Tensor) -> None:
    expect_output(op, "result", result, values.shape, list(FMAX), values)
    expect(op, "scale", scale, None, [float32], values)
    codes = as_rows(result)
    ops.fp8_quant_static(codes, as_rows(values), scale)
    write_back(result, codes)


def _expect_format(op: str, dtype: torch.dtype, scale_ub: Tensor | None, input: Tensor) -> None:
    expect_codes(op, "quant_dtype", dtype)
    if scale_ub is not None:
        if dtype == int8:
            refuse(op, "scale_ub", "be None with int8", "a tensor")
        expect(op, "scale_ub", scale_ub, None, [float32], input)


def _quantise(groups: Tensor, dtype: torch.dtype, most: Tensor | None) -> tuple[Tensor, Tensor]:
    scales = find_scales(groups, LIMITS[dtype][1])
    if most is not None:
        scales = torch.fmin(scales, most.reshape(()))
    scales = scales.clamp(min=_FLOORS[dtype])
    return encode(groups, scales, dtype, LIMITS[dtype], truncate=False), scales


def _norm_in_groups(
    op: str,
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    dtype: torch.dtype,
    group_size: Sequence[int],
    scale_ub: Tensor | None,
    residual: Tensor | None,
) -> tuple[Tensor, Tensor]:
    _expect_format(op, dtype, scale_ub, input)
    normed, total = _normalised(_ops, op, input, residual, weight, epsilon)
    groups = split_groups(op, as_rows(normed), group_size[1])
    if dtype == int8:
        codes, scales = _quantise(groups, dtype, None)
    else:  # each group is a token of its own
        codes = input.new_empty(groups.shape, dtype=dtype)
        scales = input.new_empty(groups.shape[:2], dtype=float32)
        _ops.fp8_quant_per_token(as_rows(codes), scales.view(-1), as_rows(groups), scale_ub)
    if residual is not None:
        residual.copy_(total)
    return codes.view(input.shape), scales
