"""Quantisation to fp8, with a static scale or one per tensor, token or group."""

import math
from typing import Any

import torch
from torch import Tensor

from ._checks import FLOATS, INT32_MAX, Arg, divides, expect_finite, expect_range, holds, refuse
from ._op import Op

# e4m3fnuz reaches 240, but engines clamp it at 224, which has the bits of e4m3fn's 448.
FMAX = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}

# The least eps whose scale, and that scale's reciprocal, are normal numbers with room to spare.
_LEAST_EPS = 1e-30


def check_input(input: Arg) -> None:
    input.expect_dtype(*FLOATS)
    input.expect_dims(2, 2, "[tokens, hidden]")
    input.expect_rows()


def _check_outputs(out: Arg, scale: Arg, rows: int, columns: int) -> None:
    out.expect_dtype(*FMAX)
    out.expect_matrix(rows, columns)
    scale.expect_dtype(torch.float32)


def _check_tensors(out: Arg, input: Arg, scale: Arg) -> None:
    check_input(input)
    _check_outputs(out, scale, *input.shape)


def _check_static(out: Arg, input: Arg, scale: Arg) -> None:
    _check_tensors(out, input, scale)
    rows, columns = input.shape
    if len(scale.shape) == 2:
        fits = divides(scale.shape[0], rows) & divides(scale.shape[1], columns)
    else:
        fits = scale.tensor.numel() == 1
    if not holds(fits):
        scale.refuse_shape(f"have one element or two sizes that divide [{rows}, {columns}]")


def _check_per_tensor(out: Arg, scale: Arg, input: Arg) -> None:
    _check_tensors(out, input, scale)
    scale.expect_one_element()


def check_per_token(out: Arg, scale: Arg, input: Arg, scale_ub: Arg | None) -> None:
    _check_tensors(out, input, scale)
    if len(scale.shape) == 1:
        scale.expect_shape(input.shape[0])
    else:
        scale.expect_shape(input.shape[0], 1)
    if scale_ub:
        scale_ub.expect_dtype(torch.float32)
        scale_ub.expect_one_element()


def check_groups(
    out: Arg, scales: Arg, rows: int, columns: int, group_size: int, eps: float, power_of_two: bool
) -> None:
    expect_range(out.op, "group_size", group_size, 1, INT32_MAX)
    if not holds(columns % group_size == 0):
        refuse(out.op, "group_size", f"divide the {columns} columns to quantise", group_size)
    _check_outputs(out, scales, rows, columns)
    scales.expect_shape(rows, columns // group_size)
    expect_finite(out.op, "eps", eps, _LEAST_EPS)


def _check_per_group(out: Arg, scales: Arg, input: Arg, *options: Any) -> None:
    check_input(input)
    rows, columns = input.shape
    check_groups(out, scales, rows, columns, *options)


def _store(out: Tensor, scaled: Tensor) -> None:
    """Write the codes of fp32 values, which are clobbered."""
    top = FMAX[out.dtype]
    out.copy_(scaled.nan_to_num_(nan=top).clamp_(-top, top))


def _row_amax(input: Tensor) -> Tensor:
    if input.shape[1] == 0:
        return input.new_zeros(input.shape[0], 1, dtype=torch.float32)
    return input.abs().nan_to_num_(nan=0.0, posinf=math.inf).amax(1, keepdim=True).float()


def _scale_for(amax: Tensor, out: Tensor) -> Tensor:
    # The divisor is a tensor: on GPUs torch multiplies by the reciprocal of a Python number.
    return amax / torch.full_like(amax, FMAX[out.dtype])


def _static(out: Tensor, input: Tensor, scale: Tensor) -> None:
    if input.numel() == 0:
        return
    down, across = scale.shape if scale.dim() == 2 else (1, 1)
    blocks = input.float().reshape(down, input.shape[0] // down, across, -1)
    _store(out, (blocks * scale.reciprocal().reshape(down, 1, across, 1)).reshape(input.shape))


def _per_tensor(out: Tensor, scale: Tensor, input: Tensor) -> None:
    if input.numel() == 0:
        scale.zero_()
        return
    found = _scale_for(_row_amax(input).amax(), out)
    scale.copy_(found)
    _store(out, input.float() * torch.where(found == 0, 0.0, found.reciprocal()))


def _per_token(out: Tensor, scale: Tensor, input: Tensor, scale_ub: Tensor | None) -> None:
    amax = _row_amax(input)
    if scale_ub is not None:
        amax = torch.fmin(amax, scale_ub.reshape(()))
    found = _scale_for(amax, out).clamp_(min=1 / (FMAX[out.dtype] * 512))
    scale.copy_(found.view(scale.shape))
    _store(out, input.float() / found)


def _per_group(
    out: Tensor, scales: Tensor, input: Tensor, group_size: int, eps: float, power_of_two: bool
) -> None:
    groups = input.reshape(scales.numel(), group_size)
    found = _scale_for(_row_amax(groups).clamp_(min=eps), out)
    if power_of_two:  # any fraction bit carries into the exponent; log2 would round
        found = ((found.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    scales.copy_(found.view(scales.shape))
    _store(out, (groups.float() * found.reciprocal()).reshape(out.shape))


Op(
    "fp8_quant_static",
    "Tensor(a!) out, Tensor input, Tensor scale",
    public_name="scaled_fp8_quant",
    check=_check_static,
    reference=_static,
)
Op(
    "fp8_quant_per_tensor",
    "Tensor(a!) out, Tensor(b!) scale, Tensor input",
    public_name="scaled_fp8_quant",
    check=_check_per_tensor,
    reference=_per_tensor,
)
PER_TOKEN = Op(
    "fp8_quant_per_token",
    "Tensor(a!) out, Tensor(b!) scale, Tensor input, Tensor? scale_ub",
    public_name="scaled_fp8_quant",
    check=check_per_token,
    reference=_per_token,
)
GROUP_PARAMETERS = (
    "Tensor(a!) out, Tensor(b!) scales, Tensor input, int group_size, float eps, bool power_of_two"
)
PER_GROUP = Op(
    "per_group_fp8_quant", GROUP_PARAMETERS, check=_check_per_group, reference=_per_group
)
