"""Rotates pairs of channels, in a tile that has a row for each head."""

import triton.language as tl

from .._launch import piece
from .tiles import load_row


@piece
def load_angles(
    cosines: tl.tensor, pairs: tl.tensor, count: tl.tensor, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row of `count` cosines, and one of the sines that lie `pairs` further on."""
    cos = load_row(cosines, count, PAIRS).to(tl.float32)[None, :]
    return cos, load_row(cosines + pairs, count, PAIRS).to(tl.float32)[None, :]


@piece
def turn(x: tl.tensor, y: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return x * cos - y * sin, y * cos + x * sin


@piece
def turn_adjacent(both: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """Pairs are taken apart on the core: memory only moves adjacent elements quickly."""
    even, odd = tl.split(tl.reshape(both, (both.shape[0], cos.shape[1], 2)))
    even, odd = turn(even, odd, cos, sin)
    return tl.interleave(even, odd)
