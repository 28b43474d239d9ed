"""Per-group quantisation: by our ops on any rank, and by torch's for what ours lack."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, float32, int8

from kernels_common._checks import FLOATS, refuse, refuse_shape
from kernels_common._ops.fp8 import FMAX

from ._shared import as_rows, expect, expect_output, write_back

# The ops' least eps, which stands in for 0.
LEAST_EPS = 1e-30
# The least and the largest code that engines use in each format.
LIMITS = {dtype: (-top, top) for dtype, top in FMAX.items()} | {int8: (-128.0, 127.0)}


def expect_codes(op: str, argument: str, dtype: torch.dtype) -> None:
    if dtype not in LIMITS:
        raise NotImplementedError(f"{op}: {argument} of {dtype} is not implemented")


def expect_rows_of(op: str, name: str, tensor: Tensor, input: Tensor) -> None:
    """An output has the outer sizes of `input`, or is a matrix, whose rows the caller counts."""
    if tensor.dim() != 2 and (tensor.dim() == 0 or tensor.shape[:-1] != input.shape[:-1]):
        refuse_shape(op, name, f"{list(input.shape[:-1])} but for the last size", tensor)
    expect_output(op, name, tensor, tensor.shape, [tensor.dtype], input)


def quantise_groups(
    name: str,
    op: Callable[..., None],
    codes: Tensor,
    scales: Tensor,
    input: Tensor,
    *options: object,
) -> None:
    """Runs a per-group op, which takes matrices, on tensors of any rank."""
    if input.dim() == 2:
        op(codes, scales, input, *options)
        return
    expect_rows_of(name, "the codes", codes, input)
    expect_rows_of(name, "the scales", scales, input)
    code_rows, scale_rows = as_rows(codes), as_rows(scales)
    op(code_rows, scale_rows, as_rows(input), *options)
    write_back(codes, code_rows)
    write_back(scales, scale_rows)


def split_groups(op: str, input: Tensor, group_size: int) -> Tensor:
    """`[..., hidden]` as fp32 `[..., groups, group_size]`."""
    expect(op, "input", input, input.shape, FLOATS, input)
    hidden = input.shape[-1]
    if group_size < 1 or hidden % group_size:
        refuse(op, "group_size", f"divide the {hidden} columns to quantise", group_size)
    return input.float().reshape(*input.shape[:-1], hidden // group_size, group_size)


def find_scales(groups: Tensor, top: float, eps: float = 0.0) -> Tensor:
    """`max(amax, eps) / top` for each group, where amax skips NaN."""
    amax = groups.abs().nan_to_num(nan=0.0, posinf=math.inf).amax(-1).clamp(min=eps)
    # The divisor is a tensor: on GPUs torch multiplies by the reciprocal of a Python number.
    return amax / torch.full_like(amax, top)


def encode(
    groups: Tensor, scales: Tensor, dtype: torch.dtype, limits: tuple[float, float], truncate: bool
) -> Tensor:
    """The codes `[..., hidden]`. Integers are rounded to nearest, or truncated."""
    scaled = (groups / scales[..., None]).nan_to_num(nan=limits[1]).clamp(*limits)
    return (scaled.round() if dtype == int8 and not truncate else scaled).to(dtype).flatten(-2)


def quantise_within(
    op: str,
    input: Tensor,
    group_size: int,
    eps: float,
    power_of_two: bool,
    dtype: torch.dtype,
    limits: tuple[float, float],
) -> tuple[Tensor, Tensor]:
    """`per_group_fp8_quant` for any limits and for int8, which both engines truncate here."""
    if not 0 <= eps < math.inf:
        refuse(op, "eps", "be finite and at least 0", eps)
    groups = split_groups(op, input, group_size)
    scales = find_scales(groups, limits[1], max(eps, LEAST_EPS))
    if power_of_two:  # any fraction bit carries into the exponent
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(float32)
    return encode(groups, scales, dtype, limits, truncate=True), scales
