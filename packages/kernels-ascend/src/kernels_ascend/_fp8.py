"""Quantisation to fp8, with a static, a per-tensor, a per-token or a per-group scale."""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ._launch import Kernel, matrix, piece, unused, vector_programs
from ._pieces.fp8_codec import TOPS, as_codes, divide, inverse, reciprocal, scaled, store_fp8
from ._pieces.planes import TILE, find_band, planes_of, tile_for
from ._pieces.reductions import larger, magnitudes, row_amax
from ._pieces.tiles import extent, load_row, load_strided, load_tile, store_strided

__all__ = ["fp8_quant_per_tensor", "fp8_quant_per_token", "fp8_quant_static", "per_group_fp8_quant"]

_MOST_PEAKS = 64  # programs that look for a tensor's amax


@Kernel
def _quantise_static(
    x: tl.tensor, out: tl.tensor, scale: tl.tensor,
    outers: tl.int64, x_outer: tl.int64, out_outer: tl.int64, scale_outer: tl.int64,
    inners: tl.int64, x_inner: tl.int64, out_inner: tl.int64, scale_inner: tl.int64,
    lines: tl.int64, x_line: tl.int64, out_line: tl.int64, scale_line: tl.int64,
    width: tl.int64, top: float,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PER_COLUMN: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a tile of an [outers, inners, lines, width] view of the input.

    Each line has one scale or, with `PER_COLUMN`, each column has, so no scale is gathered.
    """
    down = tl.cdiv(lines, ROWS)
    across = tl.cdiv(width, COLUMNS)
    for item in range(tl.program_id(0), outers * inners * down * across, tl.num_programs(0)):
        first = item % across * COLUMNS
        outer, inner, line, rows = find_band(item // across, inners, lines, ROWS)
        columns = extent(width, first, COLUMNS)
        source = x + outer * x_outer + inner * x_inner + line * x_line + first
        scales = scale + outer * scale_outer + inner * scale_inner + line * scale_line
        values = load_tile(source, x_line, rows, columns, ROWS, COLUMNS).to(tl.float32)
        if PER_COLUMN:
            tile = load_tile(scales + first, scale_line, rows, columns, ROWS, COLUMNS)
            factors, divisors = inverse(tile)
            values = scaled(values, factors, divisors)
        else:
            factor, divisor = inverse(load_strided(scales, scale_line, rows, ROWS)[:, None])
            values = scaled(values, factor, divisor)
        target = out + outer * out_outer + inner * out_inner + line * out_line + first
        store_fp8(target, out_line, rows, columns, values, top)


@piece
def _tile_of(
    item: tl.tensor, tokens: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first row and column of a matrix's tile number `item`, and how many of each it has."""
    across = tl.cdiv(width, COLUMNS)
    token = item // across * ROWS
    first = item % across * COLUMNS
    return token, first, extent(tokens, token, ROWS), extent(width, first, COLUMNS)


@Kernel
def _find_peaks(
    x: tl.tensor, x_stride: tl.int64, peaks: tl.tensor,
    tokens: tl.int64, width: tl.int64, tiles: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a tile. Each program writes the amax of those that it saw."""
    largest = tl.zeros((ROWS, COLUMNS), tl.float32)
    for item in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, first, rows, columns = _tile_of(item, tokens, width, ROWS, COLUMNS)
        tile = load_tile(x + token * x_stride + first, x_stride, rows, columns, ROWS, COLUMNS)
        largest = larger(largest, magnitudes(tile))
    tl.store(peaks + tl.program_id(0), tl.max(tl.max(largest, 1), 0))


@Kernel
def _quantise_per_tensor(
    x: tl.tensor, x_stride: tl.int64, peaks: tl.tensor,
    tokens: tl.int64, width: tl.int64, tiles: tl.int64,
    out: tl.tensor, out_stride: tl.int64, top: float, scale: tl.tensor, programs: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PEAKS: tl.constexpr,
) -> None:  # fmt: skip
    """Has the grid of `_find_peaks`. Every program works out the scale for itself."""
    amaxes = load_row(peaks, programs.to(tl.int32), PEAKS)
    scales = divide(amaxes, tl.full((PEAKS,), top, tl.float32))
    found = tl.max(scales, 0)
    if tl.program_id(0) == 0:
        tl.store(scale, found)
    # The compiler has no correctly rounded division of scalars.
    factors, divisors = inverse(scales)
    factor = tl.max(tl.where(scales == found, factors, 0.0), 0)
    divisor = tl.max(tl.where(scales == found, divisors, 0.0), 0)
    for item in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, first, rows, columns = _tile_of(item, tokens, width, ROWS, COLUMNS)
        tile = load_tile(x + token * x_stride + first, x_stride, rows, columns, ROWS, COLUMNS)
        values = scaled(tile.to(tl.float32), factor, divisor)
        store_fp8(out + token * out_stride + first, out_stride, rows, columns, values, top)


@Kernel
def _quantise_rows(
    x: tl.tensor, x_outer: tl.int64, x_inner: tl.int64, x_line: tl.int64,
    out: tl.tensor, out_outer: tl.int64, out_inner: tl.int64, out_line: tl.int64,
    scale: tl.tensor, scale_outer: tl.int64, scale_inner: tl.int64, scale_line: tl.int64,
    inners: tl.int64, lines: tl.int64, bands: tl.int64, width: tl.int64, top: float,
    least: float, bound: tl.tensor, bounded: tl.int64, power_of_two: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a few whole rows, read once for their scales and once for their codes.

    A row is a token, whose scale is at least `least`, or else a group, whose amax is.
    """
    for item in range(tl.program_id(0), bands, tl.num_programs(0)):
        outer, inner, line, rows = find_band(item, inners, lines, ROWS)
        source = x + outer * x_outer + inner * x_inner + line * x_line
        target = out + outer * out_outer + inner * out_inner + line * out_line
        amax = row_amax(source, x_line, rows, width, ROWS, COLUMNS)
        tops = tl.full((ROWS,), top, tl.float32)
        if GROUPS:
            found = divide(larger(amax, least), tops)
            if power_of_two:  # any fraction bit carries into the exponent
                raised = (found.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
                found = raised.to(tl.float32, bitcast=True)
            factors = reciprocal(found)[:, None]
        else:
            if bounded:
                most = tl.load(bound)
                amax = tl.where(amax > most, most, amax)
            found = larger(divide(amax, tops), least)
            divisor = tl.broadcast_to(found[:, None], (ROWS, COLUMNS))
        scales = scale + outer * scale_outer + inner * scale_inner + line * scale_line
        store_strided(scales, scale_line, rows, found)
        for first in range(0, width, COLUMNS):
            columns = extent(width, first, COLUMNS)
            values = load_tile(source + first, x_line, rows, columns, ROWS, COLUMNS).to(tl.float32)
            values = values * factors if GROUPS else divide(values, divisor)
            store_fp8(target + first, out_line, rows, columns, values, top)


class _Axis(NamedTuple):
    """A dimension of the input's view, and how far a step along it moves in each tensor."""

    size: int
    x: int
    out: int
    scale: int


def fp8_quant_static(out: Tensor, input: Tensor, scale: Tensor) -> None:
    if input.numel() == 0:
        return
    if scale.dim() != 2:
        scale = scale.view(1, 1)
    down, across = scale.shape
    height, width = input.shape[0] // down, input.shape[1] // across
    per_column = width == 1
    if per_column:
        scale, across, width = scale.contiguous(), 1, across
    # Tiles run down the longest axis: the rows of a block, the blocks in a column, or in a row.
    axes = sorted(
        [
            _Axis(height, input.stride(0), out.stride(0), 0),
            _Axis(down, height * input.stride(0), height * out.stride(0), scale.stride(0)),
            _Axis(across, width, width, scale.stride(1)),
        ]
    )
    tile = tile_for(width)
    if per_column:  # a tile of scales needs room too
        tile = tile._replace(rows=tile.rows // 2)
    items = math.prod(axis.size for axis in axes[:2]) * tile.needed_for(axes[2].size, width)
    codes, _, top = as_codes(out)
    _quantise_static[vector_programs(items)](
        input, codes, scale, *axes[0], *axes[1], *axes[2], width, top, *tile, per_column
    )


def fp8_quant_per_tensor(out: Tensor, scale: Tensor, input: Tensor) -> None:
    if input.numel() == 0:
        scale.zero_()
        return
    tiles = TILE.needed_for(*input.shape)
    programs = vector_programs(min(tiles, _MOST_PEAKS))
    arguments = (*matrix(input), scale.new_empty(programs), *input.shape, tiles)
    _find_peaks[programs](*arguments, *TILE)
    _quantise_per_tensor[programs](*arguments, *as_codes(out), scale, programs, *TILE, _MOST_PEAKS)


def _launch_rows(
    out: Tensor,
    scale: Tensor,
    input: Tensor,
    least: float,
    bound: Tensor | None = None,
    power_of_two: bool = False,
) -> None:
    """`input` is [tokens, width] or [tokens, groups, width], and `scale` has a width of 1."""
    planes, width, groups = planes_of(input), input.shape[-1], input.dim() == 3
    tile = tile_for(width) if groups else TILE
    bands = planes.bands(tile)
    codes, _, top = as_codes(out)
    _quantise_rows[vector_programs(bands)](
        *planes.of(input), *planes.of(codes), *planes.of(scale), *planes.counts[1:], bands, width,
        top, least, unused(input, torch.float32) if bound is None else bound, bound is not None,
        power_of_two, *tile, groups,
    )  # fmt: skip


def fp8_quant_per_token(out: Tensor, scale: Tensor, input: Tensor, scale_ub: Tensor | None) -> None:
    least_scale = 1 / (TOPS[out.dtype] * 512)
    if input.numel() == 0:
        scale.fill_(least_scale)
        return
    _launch_rows(out, scale.view(-1, 1), input, least_scale, scale_ub)


def per_group_fp8_quant(
    out: Tensor, scales: Tensor, input: Tensor, group_size: int, eps: float, power_of_two: bool
) -> None:
    if input.numel() == 0:
        return
    out, input = (tensor.unflatten(1, (-1, group_size)) for tensor in (out, input))
    _launch_rows(out, scales.unsqueeze(2), input, eps, power_of_two=power_of_two)
