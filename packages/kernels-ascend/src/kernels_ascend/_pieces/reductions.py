"""Reductions along the rows of a tile. None depends on how `tl.max` treats NaN."""

import triton.language as tl

from .._launch import piece
from .tiles import extent, load_tile


@piece
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """One instruction, where `tl.maximum` by default takes five to skip NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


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
    """Scales each row to sum to 1, if its sum is positive."""
    totals = tl.sum(values, 1)
    return values / tl.where(totals > 0, totals, 1.0)[:, None]


@piece
def row_softmax(logits: tl.tensor) -> tl.tensor:
    """All zeros in a row with NaN or +inf, or with nothing but -inf."""
    powers = tl.exp(logits - tl.max(logits, 1)[:, None])
    shares = powers * (1.0 / tl.sum(powers, 1))[:, None]
    return tl.where(shares > 0, shares, 0.0)
