"""Rotary position embedding, in place."""

import triton.language as tl
from torch import Tensor

from ._launch import Kernel, Tile, matrix, piece, unused, vector_programs
from ._pieces.indices import as_words, is_within, load_index
from ._pieces.pairs import load_angles, turn, turn_adjacent
from ._pieces.tiles import extent, load_tile, store_tile

__all__ = ["rotary_embedding"]

_TILE = Tile(16, 64)  # heads by pairs


@piece
def _rotate_heads(
    start: tl.tensor, stride: tl.tensor, heads: tl.tensor,
    cos: tl.tensor, sin: tl.tensor,
    pairs: tl.tensor, first: tl.tensor, count: tl.tensor, neox: tl.tensor,
    HEADS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates `count` pairs from pair `first` on, in every head of one token."""
    for head in range(0, heads, HEADS):
        rows = extent(heads, head, HEADS)
        if neox:
            low = start + head * stride + first
            x = load_tile(low, stride, rows, count, HEADS, PAIRS).to(tl.float32)
            y = load_tile(low + pairs, stride, rows, count, HEADS, PAIRS).to(tl.float32)
            x, y = turn(x, y, cos, sin)
            store_tile(low, stride, rows, count, x)
            store_tile(low + pairs, stride, rows, count, y)
        else:
            corner = start + head * stride + 2 * first
            both = load_tile(corner, stride, rows, 2 * count, HEADS, 2 * PAIRS).to(tl.float32)
            store_tile(corner, stride, rows, 2 * count, turn_adjacent(both, cos, sin))


@Kernel
def _rotate(
    positions: tl.tensor, positions_batch: tl.int64, positions_token: tl.int64, wide: tl.int64,
    query: tl.tensor, query_batch: tl.int64, query_token: tl.int64, query_head: tl.int64,
    query_heads: tl.int64,
    key: tl.tensor, key_batch: tl.int64, key_token: tl.int64, key_head: tl.int64,
    key_heads: tl.int64,
    cache: tl.tensor, cache_stride: tl.int64, cache_rows: tl.int64, pairs: tl.int64,
    tokens: tl.int64, length: tl.int64, offset: tl.int64, neox: tl.int64, direction: float,
    HEADS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a token, whose cosines and sines are read once for all its heads."""
    for item in range(tl.program_id(0), tokens, tl.num_programs(0)):
        batch = item // length
        token = item % length
        position = load_index(positions + batch * positions_batch + token * positions_token, wide)
        if is_within(position, cache_rows):
            angles = cache + position * cache_stride
            q = query + batch * query_batch + token * query_token + offset
            k = key + batch * key_batch + token * key_token + offset
            for first in range(0, pairs, PAIRS):
                count = extent(pairs, first, PAIRS)
                cos, sin = load_angles(angles + first, pairs, count, PAIRS)
                sin *= direction
                _rotate_heads(
                    q, query_head, query_heads, cos, sin, pairs, first, count, neox, HEADS, PAIRS
                )
                _rotate_heads(
                    k, key_head, key_heads, cos, sin, pairs, first, count, neox, HEADS, PAIRS
                )


def _heads(tensor: Tensor, lead: int, head_size: int) -> tuple[Tensor, int, int, int, int]:
    """The tensor with its batch, token and head strides, and its number of heads."""
    batch_stride = tensor.stride(0) if lead == 2 else 0
    if tensor.dim() == lead + 1:
        head_stride, count = head_size, tensor.shape[-1] // head_size
    else:
        head_stride, count = tensor.stride(-2), tensor.shape[-2]
    return tensor, batch_stride, tensor.stride(lead - 1), head_stride, count


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cache: Tensor,
    is_neox: bool,
    offset: int,
    inverse: bool,
) -> None:
    lead = positions.dim()
    given = [_heads(t, lead, head_size) for t in (query, key) if t is not None and t.numel()]
    if not given or cache.numel() == 0:
        return
    if len(given) == 1:
        given.append((unused(query, query.dtype), 0, 0, 0, 0))
    table = positions if lead == 2 else positions[None]
    _rotate[vector_programs(table.numel())](
        *as_words(table, query), *given[0], *given[1],
        *matrix(cache), len(cache), cache.shape[1] // 2,
        table.numel(), table.shape[1], offset, is_neox, -1.0 if inverse else 1.0, *_TILE,
    )  # fmt: skip
