"""Walks the rows of tensors that have up to three outer dimensions, a tile's height at a time.

A kernel sees each as [outers, inners, lines, width], and takes those three counts once and their
three strides for each tensor. Tiles run down the lines.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from .._launch import Tile, piece, tiles_in
from .tiles import extent

TILE = Tile(4, 1024)
_NARROW_TILE = Tile(32, 128)


def tile_for(width: int) -> Tile:
    return _NARROW_TILE if width <= _NARROW_TILE.columns else TILE


class Planes(NamedTuple):
    """The outer dimensions of a tensor. The longest is last, so that tiles are full."""

    counts: tuple[int, ...]
    order: list[int]

    def of(self, tensor: Tensor) -> tuple[Tensor | int, ...]:
        """A kernel's arguments for a tensor that has these outer dimensions."""
        strides = (0, 0, 0, *tensor.stride()[:-1])[-3:]
        return tensor, *(strides[dim] for dim in self.order)

    def bands(self, tile: Tile) -> int:
        outers, inners, lines = self.counts
        return outers * inners * tiles_in(lines, tile.rows)


def planes_of(tensor: Tensor) -> Planes:
    counts = (1, 1, 1, *tensor.shape[:-1])[-3:]
    return Planes(tuple(sorted(counts)), sorted(range(3), key=counts.__getitem__))


@piece
def find_band(
    band: tl.tensor, inners: tl.tensor, lines: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The three indices of the first row in band number `band`, and how many rows it has."""
    down = tl.cdiv(lines, ROWS)
    plane = band // down
    line = band % down * ROWS
    return plane // inners, plane % inners, line, extent(lines, line, ROWS)
