"""Reductions along the rows of a tile. None depends on how `tl.max` treats NaN."""

import triton.language as tl

from .._launch import piece
from .tiles import extent, load_tile


@piece
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """One instruction, where `tl.maximum` by default takes five to skip NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@piece
def smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@piece
def magnitudes(values: tl.tensor) -> tl.tensor:
    """Absolute values in fp32, with 0 for NaN."""
    absolute = tl.abs(values.to(tl.float32))
    return tl.where(absolute > 0, absolute, 0.0)


@piece
def row_amax(
    corner: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The largest magnitude in each of `rows` rows of any width, skipping NaN."""
    peaks = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, width, COLUMNS):
        columns = extent(width, first, COLUMNS)
        tile = load_tile(corner + first, stride, rows, columns, ROWS, COLUMNS)
        peaks = larger(peaks, magnitudes(tile))
    return tl.max(peaks, 1)


@piece
def row_shares(values: tl.tensor) -> tl.tensor:
    """Scales each row to sum to 1, if its sum is positive. A row has at most 2^12 values."""
    gains = tl.where(tl.abs(tl.sum(values, 1)) < float("inf"), 1.0, 2.0**-13)
    scaled = values * gains[:, None]
    totals = tl.sum(scaled, 1)
    return scaled / tl.where(totals > 0, totals, gains)[:, None]


@piece
def row_shares_with_logs(values: tl.tensor) -> tl.tensor:
    """As `row_shares`, where a negative value is the logarithm of a tiny positive one."""
    large = larger(values, 0.0)
    logs = tl.where(values < 0, values, -float("inf"))
    totals = tl.sum(large, 1)
    # The tiny values, in units of the others' sum or, if there are no others, of the largest.
    log_units = tl.where(totals > 0, tl.log(totals), tl.max(logs, 1))
    tiny = tl.where(values < 0, tl.exp(logs - log_units[:, None]), 0.0)
    wholes = larger(tl.sum(tiny, 1) + tl.where(totals > 0, 1.0, 0.0), 1.0)
    return (large / tl.where(totals > 0, totals, 1.0)[:, None] + tiny) / wholes[:, None]


@piece
def row_softmax(logits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """With each row's log-sum-exp.

    All zeros in a row with NaN or +inf, or with nothing but -inf.
    """
    peaks = tl.max(logits, 1)
    powers = tl.exp(logits - peaks[:, None])
    totals = tl.sum(powers, 1)
    shares = powers * (1.0 / totals)[:, None]
    return tl.where(shares > 0, shares, 0.0), peaks + tl.log(totals)
