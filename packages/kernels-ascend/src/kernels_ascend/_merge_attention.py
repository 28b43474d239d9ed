"""Attention over two sets of keys, from the attention over each."""

import triton.language as tl
from torch import Tensor

from ._launch import Kernel, Tile, piece, vector_programs
from ._pieces.planes import find_band, planes_of
from ._pieces.reductions import larger
from ._pieces.tiles import extent, load_strided, load_tile, store_strided, store_tile

__all__ = ["merge_attention"]

_TILE = Tile(32, 128)  # heads or tokens by channels


@piece
def _load_lse(
    start: tl.tensor, stride: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """With -inf for a row that had no keys."""
    lse = load_strided(start, stride, rows, ROWS)
    return tl.where(lse == float("inf"), -float("inf"), lse)


@piece
def _term(values: tl.tensor, lse: tl.tensor, shares: tl.tensor) -> tl.tensor:
    """A row that had no keys may hold anything."""
    empty = tl.broadcast_to(tl.where(lse == -float("inf"), 1.0, 0.0)[:, None], values.shape)
    return tl.where(empty > 0, 0.0, values.to(tl.float32) * shares[:, None])


@Kernel
def _merge(
    out: tl.tensor, _out_outer: tl.int64, out_inner: tl.int64, out_line: tl.int64,
    a: tl.tensor, _a_outer: tl.int64, a_inner: tl.int64, a_line: tl.int64,
    b: tl.tensor, _b_outer: tl.int64, b_inner: tl.int64, b_line: tl.int64,
    lse: tl.tensor, _lse_outer: tl.int64, lse_inner: tl.int64, lse_line: tl.int64,
    a_lse: tl.tensor, _a_lse_outer: tl.int64, a_lse_inner: tl.int64, a_lse_line: tl.int64,
    b_lse: tl.tensor, _b_lse_outer: tl.int64, b_lse_inner: tl.int64, b_lse_line: tl.int64,
    inners: tl.int64, lines: tl.int64, bands: tl.int64, size: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a few whole heads. With two outer dimensions, the outermost count is 1."""
    for item in range(tl.program_id(0), bands, tl.num_programs(0)):
        _outer, inner, line, rows = find_band(item, inners, lines, ROWS)
        a_log = _load_lse(a_lse + inner * a_lse_inner + line * a_lse_line, a_lse_line, rows, ROWS)
        b_log = _load_lse(b_lse + inner * b_lse_inner + line * b_lse_line, b_lse_line, rows, ROWS)
        peak = larger(a_log, b_log)
        peak = tl.where(peak == -float("inf"), 0.0, peak)
        a_weight, b_weight = tl.exp(a_log - peak), tl.exp(b_log - peak)
        total = a_weight + b_weight
        store_strided(
            lse + inner * lse_inner + line * lse_line, lse_line, rows, peak + tl.log(total)
        )
        left, right = a + inner * a_inner + line * a_line, b + inner * b_inner + line * b_line
        target = out + inner * out_inner + line * out_line
        for first in range(0, size, COLUMNS):
            columns = extent(size, first, COLUMNS)
            x = load_tile(left + first, a_line, rows, columns, ROWS, COLUMNS)
            y = load_tile(right + first, b_line, rows, columns, ROWS, COLUMNS)
            merged = _term(x, a_log, a_weight / total) + _term(y, b_log, b_weight / total)
            store_tile(target + first, out_line, rows, columns, merged)


def merge_attention(
    out: Tensor, lse: Tensor, a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor
) -> None:
    if lse.numel() == 0:
        return
    planes = planes_of(a)
    tensors = out, a, b, *(each.unsqueeze(2) for each in (lse, a_lse, b_lse))
    bands = planes.bands(_TILE)
    _merge[vector_programs(bands)](
        *(argument for tensor in tensors for argument in planes.of(tensor)),
        *planes.counts[1:], bands, a.shape[2], *_TILE,
    )  # fmt: skip
