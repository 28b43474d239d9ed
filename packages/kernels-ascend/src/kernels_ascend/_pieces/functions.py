"""Elementwise functions of fp32 values, which keep their relative accuracy near a result of 0."""

import triton.language as tl

from .._launch import piece


@piece
def rounded_for(pointer: tl.tensor, values: tl.tensor) -> tl.tensor:
    """What storing `values` there and loading them again would give."""
    return values.to(pointer.dtype.element_ty).to(tl.float32)


@piece
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(x * -1.0))


@piece
def tanh(x: tl.tensor) -> tl.tensor:
    """Lambert's continued fraction near 0, where the exponential form cancels."""
    square = x * x
    near = x * ((square + 105.0) * square + 945.0) / ((15.0 * square + 420.0) * square + 945.0)
    return tl.where(square < 0.5, near, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@piece
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """The tail is t * exp(p(t) - x^2 / 2), with p fitted for |x| < 14. 1 + erf would cancel."""
    t = 1.0 / (1.0 + 0.375 * tl.abs(x))
    p = t * 0.146559491 - 0.836238494
    p = p * t + 1.879479671
    p = p * t - 1.965193476
    p = p * t + 0.816305011
    p = p * t - 0.243923515
    p = p * t + 0.415132484
    p = p * t + 0.994251061
    p = p * t - 1.899519474
    tail = t * tl.exp(p - 0.5 * x * x)
    return tl.where(x < 0, tail, 1.0 - tail)
