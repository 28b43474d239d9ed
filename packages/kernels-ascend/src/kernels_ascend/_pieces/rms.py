"""The factors of a root-mean-square norm, for rows alone or added to a residual."""

import triton.language as tl

from .._launch import piece
from .functions import rounded_for
from .tiles import extent, lanes, load_row, load_tile

NO_OFFSET = -0.0  # adding +0 would change a weight of -0


@piece
def load_sum(
    x: tl.tensor, x_line: tl.tensor, residual: tl.tensor, residual_line: tl.tensor,
    has_residual: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    values = load_tile(x, x_line, rows, columns, ROWS, COLUMNS).to(tl.float32)
    if has_residual:
        values += load_tile(residual, residual_line, rows, columns, ROWS, COLUMNS).to(tl.float32)
        values = rounded_for(residual, values)
    return values


@piece
def _mean_square(
    x: tl.tensor, x_line: tl.tensor, residual: tl.tensor, residual_line: tl.tensor,
    has_residual: tl.tensor, rows: tl.tensor, width: tl.tensor, gains: tl.tensor, eps: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each row's mean square plus `eps`, times the square of its gain."""
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, width, COLUMNS):
        values = gains[:, None] * load_sum(
            x + first, x_line, residual + first, residual_line, has_residual,
            rows, extent(width, first, COLUMNS), ROWS, COLUMNS,
        )  # fmt: skip
        squares += values * values
    return tl.sum(squares, 1) / width.to(tl.float32) + gains * eps * gains


@piece
def unit_factors(
    x: tl.tensor, x_line: tl.tensor, residual: tl.tensor, residual_line: tl.tensor,
    has_residual: tl.tensor, rows: tl.tensor, width: tl.tensor, eps: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each row's gain and factor, which normalise it if they are applied in that order.

    If a row's squares leave fp32's range, they are summed once more, after a gain that brings any
    such row of up to 2^31 elements back into it.
    """
    gains = tl.full((ROWS,), 1.0, tl.float32)
    means = _mean_square(
        x, x_line, residual, residual_line, has_residual, rows, width, gains, eps, ROWS, COLUMNS
    )
    gains = tl.where((means < 2.0**-100) & (lanes(ROWS) < rows.to(tl.float32)), 2.0**96, gains)
    gains = tl.where(means == float("inf"), 2.0**-80, gains)
    if tl.max(tl.abs(gains - 1.0), 0) > 0:
        means = _mean_square(
            x, x_line, residual, residual_line, has_residual, rows, width, gains, eps, ROWS, COLUMNS
        )
    return gains, 1.0 / tl.sqrt(means)


@piece
def load_weights(
    weight: tl.tensor, offset: tl.tensor, count: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    return (load_row(weight, count, COUNT).to(tl.float32) + offset)[None, :]
