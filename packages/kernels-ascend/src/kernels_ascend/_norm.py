"""Root-mean-square normalisation, alone or after adding a residual."""

import triton.language as tl
from torch import Tensor

from ._launch import Kernel, unused, vector_programs
from ._pieces.planes import find_band, planes_of, tile_for
from ._pieces.rms import NO_OFFSET, load_sum, load_weights, unit_factors
from ._pieces.tiles import extent, store_tile

__all__ = ["fused_add_rms_norm", "offset_add_rms_norm", "offset_rms_norm", "rms_norm"]


@Kernel
def _normalise(
    out: tl.tensor, out_outer: tl.int64, out_inner: tl.int64, out_line: tl.int64,
    x: tl.tensor, x_outer: tl.int64, x_inner: tl.int64, x_line: tl.int64,
    residual: tl.tensor, residual_outer: tl.int64, residual_inner: tl.int64,
    residual_line: tl.int64, has_residual: tl.int64,
    weight: tl.tensor, has_weight: tl.int64, offset: float,
    outers: tl.int64, inners: tl.int64, lines: tl.int64, width: tl.int64, eps: float,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a few whole rows, read twice. Nothing that was stored is read back."""
    for item in range(tl.program_id(0), outers * inners * tl.cdiv(lines, ROWS), tl.num_programs(0)):
        outer, inner, line, rows = find_band(item, inners, lines, ROWS)
        source = x + outer * x_outer + inner * x_inner + line * x_line
        carried = residual + outer * residual_outer + inner * residual_inner + line * residual_line
        target = out + outer * out_outer + inner * out_inner + line * out_line
        gains, factors = unit_factors(
            source, x_line, carried, residual_line, has_residual, rows, width, eps, ROWS, COLUMNS
        )
        for first in range(0, width, COLUMNS):
            columns = extent(width, first, COLUMNS)
            values = load_sum(
                source + first, x_line, carried + first, residual_line, has_residual,
                rows, columns, ROWS, COLUMNS,
            )  # fmt: skip
            if has_residual:
                store_tile(carried + first, residual_line, rows, columns, values)
            normed = values * gains[:, None] * factors[:, None]
            if has_weight:
                normed *= load_weights(weight + first, offset, columns, COLUMNS)
            store_tile(target + first, out_line, rows, columns, normed)


def _launch(
    out: Tensor, input: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float,
    offset: float = NO_OFFSET,
) -> None:  # fmt: skip
    if input.numel() == 0:
        return
    planes, width = planes_of(input), input.shape[-1]
    tile = tile_for(width)
    _normalise[vector_programs(planes.bands(tile))](
        *planes.of(out), *planes.of(input),
        *planes.of(input if residual is None else residual), residual is not None,
        unused(input, input.dtype) if weight is None else weight, weight is not None, offset,
        *planes.counts, width, eps, *tile,
    )  # fmt: skip


def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, eps: float) -> None:
    _launch(out, input, None, weight, eps)


def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> None:
    _launch(input, input, residual, weight, eps)


def offset_rms_norm(out: Tensor, input: Tensor, weight: Tensor, eps: float, offset: float) -> None:
    _launch(out, input, None, weight, eps, offset)


def offset_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float
) -> None:
    _launch(input, input, residual, weight, eps, offset)
