"""Reads fp8 codes with integer ops, as not every device can cast from fp8."""

import math

import torch
from torch import Tensor


def widen(codes: Tensor, format: torch.dtype) -> Tensor:
    """The fp32 values of int8 `codes`. A code's bits fit into those of an fp16 number."""
    values = (codes.short() << 7).bitwise_and_(~0x4000).view(torch.float16).float()
    if format == torch.float8_e4m3fn:
        return values.mul_(2.0**8).masked_fill_((codes & 0x7F) == 0x7F, math.nan)
    return values.mul_(2.0**7).masked_fill_(codes == -128, math.nan)
