"""Encodes and decodes fp8 with integer operations, as the chips have no such type.

A kernel takes codes as int8, and the format as `top`, the value that codes are clamped to.
"""

import torch
import triton.language as tl

from .._launch import piece
from .reductions import larger, smaller
from .tiles import store_tile

# e4m3fnuz reaches 240, but engines clamp it at 224, which has the bits of e4m3fn's 448.
TOPS = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}


def as_codes(out: torch.Tensor) -> tuple[torch.Tensor, int, float]:
    """A kernel's arguments for an fp8 matrix: its bytes, its row stride and `top`."""
    return out.view(torch.int8), out.stride(0), TOPS[out.dtype]


@piece
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Correctly rounded, since an error of one ulp moves a value across a tie."""
    return tl.math.div_rn(dividend, divisor)


@piece
def reciprocal(values: tl.tensor) -> tl.tensor:
    return divide(tl.full(values.shape, 1.0, tl.float32), values)


@piece
def inverse(scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A factor and a divisor: 1 / scale and 1 where that factor is normal, else 1 and scale."""
    reciprocals = reciprocal(scales)
    sizes = tl.abs(reciprocals)
    normal = (sizes >= 2.0**-126) & (sizes < float("inf"))
    return tl.where(normal, reciprocals, 1.0), tl.where(normal, 1.0, scales)


@piece
def scaled(values: tl.tensor, factors: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    """Applies an `inverse`. A zero stays one under any scale."""
    return divide(values * factors, tl.where(values == 0, 1.0, divisors))


@piece
def store_fp8(
    corner: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    top: tl.tensor,
) -> None:
    """Clamps fp32 `values` to +-top, NaN going to the top, and rounds them to nearest even."""
    fnuz = top < 448.0
    values = tl.where(values < top, values, top)
    # Doubled, an e4m3fnuz value has the code of the e4m3fn value.
    size = tl.abs(larger(values, -top)) * tl.where(fnuz, 2.0, 1.0)
    # Codes have the exponent of `size`, or -6 if subnormal. Adding 2^20 times that power of two
    # makes the adder round to three fractional bits, which end up in the sum's lowest bits.
    power = larger(size, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    anchor = power + (20 << 23)
    steps = (size + anchor.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchor
    code = steps + (power >> 20) - ((127 - 6) << 3)
    # As an int8, the sign bit is worth -128. e4m3fnuz has no -0.
    sign = (values.to(tl.int32, bitcast=True) >> 31) * tl.minimum(code + 1 - fnuz.to(tl.int32), 1)
    # The vector unit narrows to int8 from fp16, saturating. Any other way takes a large buffer.
    signed = (code + sign * 128).to(tl.float32).to(tl.float16)
    # The method takes this option in every triton-ascend, and `tl.cast` only in 3.2.0.
    store_tile(corner, stride, rows, columns, signed.cast(tl.int8, overflow_mode="saturate"))


@piece
def widen(codes: tl.tensor, top: tl.tensor) -> tl.tensor:
    """The fp32 values of int8 codes. No step has a subnormal number."""
    fnuz = top < 448.0
    signed = codes.to(tl.float16).to(tl.float32)
    size = (((signed.to(tl.int32) & 0x7F) << 20) + ((127 - 7) << 23)).to(tl.float32, bitcast=True)
    # Below 2^-6 a code has no leading one.
    size = smaller(size, 2.0 * size - 2.0**-6)
    # e4m3fn has its NaN in the place of +-480, and e4m3fnuz in that of -0.
    size = tl.where(size - tl.where(fnuz, 512.0, 480.0) == 0, float("nan"), size)
    size = tl.where(signed + tl.where(fnuz, 128.0, 256.0) == 0, float("nan"), size)
    return size * tl.where(signed < 0, -1.0, 1.0) * tl.where(fnuz, 0.5, 1.0)
