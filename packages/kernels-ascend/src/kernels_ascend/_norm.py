"""Root-mean-square normalisation, alone or after adding a residual."""

import triton.language as tl
from torch import Tensor

from ._launch import Kernel, piece, unused, vector_programs
from ._pieces.functions import rounded_for
from ._pieces.planes import find_band, planes_of, tile_for
from ._pieces.tiles import extent, lanes, load_row, load_tile, store_tile

__all__ = ["fused_add_rms_norm", "rms_norm"]


@piece
def _load_sum(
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
        values = gains[:, None] * _load_sum(
            x + first, x_line, residual + first, residual_line, has_residual,
            rows, extent(width, first, COLUMNS), ROWS, COLUMNS,
        )  # fmt: skip
        squares += values * values
    return tl.sum(squares, 1) / width.to(tl.float32) + gains * eps * gains


@Kernel
def _normalise(
    out: tl.tensor, out_outer: tl.int64, out_inner: tl.int64, out_line: tl.int64,
    x: tl.tensor, x_outer: tl.int64, x_inner: tl.int64, x_line: tl.int64,
    residual: tl.tensor, residual_outer: tl.int64, residual_inner: tl.int64,
    residual_line: tl.int64, has_residual: tl.int64,
    weight: tl.tensor, has_weight: tl.int64,
    outers: tl.int64, inners: tl.int64, lines: tl.int64, width: tl.int64, eps: float,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a few whole rows, read twice. Nothing that was stored is read back.

    If a row's squares leave fp32's range, they are summed once more, after a gain that brings any
    such row of up to 2^31 elements back into it.
    """
    for item in range(tl.program_id(0), outers * inners * tl.cdiv(lines, ROWS), tl.num_programs(0)):
        outer, inner, line, rows = find_band(item, inners, lines, ROWS)
        source = x + outer * x_outer + inner * x_inner + line * x_line
        carried = residual + outer * residual_outer + inner * residual_inner + line * residual_line
        target = out + outer * out_outer + inner * out_inner + line * out_line
        gains = tl.full((ROWS,), 1.0, tl.float32)
        means = _mean_square(
            source, x_line, carried, residual_line, has_residual, rows, width, gains, eps,
            ROWS, COLUMNS,
        )  # fmt: skip
        gains = tl.where((means < 2.0**-100) & (lanes(ROWS) < rows.to(tl.float32)), 2.0**96, gains)
        gains = tl.where(means == float("inf"), 2.0**-80, gains)
        if tl.max(tl.abs(gains - 1.0), 0) > 0:
            means = _mean_square(
                source, x_line, carried, residual_line, has_residual, rows, width, gains, eps,
                ROWS, COLUMNS,
            )  # fmt: skip
        factors = 1.0 / tl.sqrt(means)
        for first in range(0, width, COLUMNS):
            columns = extent(width, first, COLUMNS)
            values = _load_sum(
                source + first, x_line, carried + first, residual_line, has_residual,
                rows, columns, ROWS, COLUMNS,
            )  # fmt: skip
            if has_residual:
                store_tile(carried + first, residual_line, rows, columns, values)
            normed = values * gains[:, None] * factors[:, None]
            if has_weight:
                normed *= load_row(weight + first, columns, COLUMNS).to(tl.float32)[None, :]
            store_tile(target + first, out_line, rows, columns, normed)


def _launch(
    out: Tensor, input: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float
) -> None:
    if input.numel() == 0:
        return
    planes, width = planes_of(input), input.shape[-1]
    tile = tile_for(width)
    _normalise[vector_programs(planes.bands(tile))](
        *planes.of(out), *planes.of(input),
        *planes.of(input if residual is None else residual), residual is not None,
        unused(input, input.dtype) if weight is None else weight, weight is not None,
        *planes.counts, width, eps, *tile,
    )  # fmt: skip


def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, eps: float) -> None:
    _launch(out, input, None, weight, eps)


def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> None:
    _launch(input, input, residual, weight, eps)
