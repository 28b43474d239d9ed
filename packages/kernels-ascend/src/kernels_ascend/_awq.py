"""Dequantisation of AWQ's packed 4-bit weights."""

import triton.language as tl
from torch import Tensor

from ._launch import Kernel, Tile, matrix, piece, tiles_in, vector_programs
from ._pieces.tiles import extent, load_tile, store_tile

__all__ = ["awq_dequantize"]

_TILE = Tile(8, 64)  # of packed words


@piece
def _four_columns(words: tl.tensor) -> tl.tensor:
    """Nibbles 0 to 3 of each word, side by side."""
    even = tl.interleave(words & 15, (words >> 8) & 15)
    return tl.interleave(even, tl.interleave((words >> 4) & 15, (words >> 12) & 15))


@piece
def _unpack(words: tl.tensor) -> tl.tensor:
    """Nibbles 0 4 1 5 2 6 3 7. The vector unit shifts all its lanes by the same amount."""
    return tl.interleave(_four_columns(words), _four_columns(words >> 16)).to(tl.float32)


@Kernel
def _dequantise(
    out: tl.tensor, out_stride: tl.int64,
    qweight: tl.tensor, qweight_stride: tl.int64,
    scales: tl.tensor, scales_stride: tl.int64,
    zeros: tl.tensor, zeros_stride: tl.int64,
    groups: tl.int64, group_size: tl.int64, width: tl.int64,
    ROWS: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is some columns of one group, whose scales and zero points are read once."""
    across = tl.cdiv(width, WORDS)
    for item in range(tl.program_id(0), groups * across, tl.num_programs(0)):
        group = item // across
        first = item % across * WORDS
        words = extent(width, first, WORDS)
        zero = _unpack(load_tile(zeros + group * zeros_stride + first, width, 1, words, 1, WORDS))
        steps = scales + group * scales_stride + 8 * first
        step = load_tile(steps, width, 1, 8 * words, 1, 8 * WORDS).to(tl.float32)
        for within in range(0, group_size, ROWS):
            row = group * group_size + within
            rows = extent(group_size, within, ROWS)
            source = qweight + row * qweight_stride + first
            levels = _unpack(load_tile(source, qweight_stride, rows, words, ROWS, WORDS))
            values = (levels - zero) * step
            values = tl.where(values == 0, 0.0, values)  # never -0
            store_tile(out + row * out_stride + 8 * first, out_stride, rows, 8 * words, values)


def awq_dequantize(out: Tensor, qweight: Tensor, scales: Tensor, zeros: Tensor) -> None:
    if out.numel() == 0:
        return
    groups, width = zeros.shape
    _dequantise[vector_programs(groups * tiles_in(width, _TILE.columns))](
        *matrix(out), *matrix(qweight), *matrix(scales), *matrix(zeros),
        groups, len(out) // groups, width, *_TILE,
    )  # fmt: skip
