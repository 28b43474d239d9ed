"""Routing: a softmax over the experts, and its k best."""

import torch
import triton.language as tl
from torch import Tensor

from ._launch import Kernel, Tile, matrix, piece, tiles_in, unused, vector_programs
from ._pieces.indices import as_words, store_indices
from ._pieces.reductions import row_shares, row_softmax
from ._pieces.selection import start_selection, take_best
from ._pieces.tiles import extent, lanes, load_row, load_tile, store_strided, store_tile

__all__ = ["topk_softmax"]

# Tokens by experts. A call takes the first that spans its experts.
_TILES = (Tile(16, 128), Tile(4, 512), Tile(1, 4096))
_SLOTS = 64  # the most weights of a token that wait on the core for their sum


@piece
def _tanh(x: tl.tensor) -> tl.tensor:
    """Lambert's continued fraction near 0, where the exponential form cancels."""
    square = x * x
    near = x * ((square + 105.0) * square + 945.0) / ((15.0 * square + 420.0) * square + 945.0)
    return tl.where(square < 0.5, near, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@Kernel
def _route(
    logits: tl.tensor, logits_stride: tl.int64,
    weights: tl.tensor, weights_stride: tl.int64,
    ids: tl.tensor, ids_token: tl.int64, ids_slot: tl.int64, wide: tl.int64,
    bias: tl.tensor, has_bias: tl.int64,
    logit_bias: tl.tensor, has_logit_bias: tl.int64,
    padding: tl.tensor, has_padding: tl.int64,
    source_rows: tl.tensor, source_stride: tl.int64, has_source_rows: tl.int64,
    tokens: tl.int64, experts: tl.int64, k: tl.int64, renormalize: tl.int64, soft_cap: float,
    ROWS: tl.constexpr, EXPERTS: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a few whole rows, which stay on the core through the k rounds of selection."""
    count = experts.to(tl.int32)
    for item in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        token = item * ROWS
        rows = extent(tokens, token, ROWS)
        source = logits + token * logits_stride
        values = load_tile(source, logits_stride, rows, count, ROWS, EXPERTS).to(tl.float32)
        if soft_cap > 0:
            values = _tanh(values / soft_cap) * soft_cap
        if has_logit_bias:
            values += load_row(logit_bias, count, EXPERTS)[None, :]
        real = tl.broadcast_to(lanes(EXPERTS)[None, :], (ROWS, EXPERTS)) < count.to(tl.float32)
        shares = row_softmax(tl.where(real, values, -float("inf")))
        scores = shares
        if has_bias:
            scores += load_row(bias, count, EXPERTS)[None, :]
        padded = tl.zeros((ROWS,), tl.float32)
        if has_padding:
            padded = load_row(padding + token, rows, ROWS).to(tl.float16).to(tl.float32)

        scores, numbers = start_selection(scores, real)
        corner = weights + token * weights_stride
        chosen = tl.zeros((ROWS, SLOTS), tl.float32)
        for slot in range(k):
            best, won, scores, numbers = take_best(scores, numbers)
            share = tl.sum(tl.where(won, shares, 0.0), 1)
            if k <= SLOTS:
                here = lanes(SLOTS) == tl.cast(slot, tl.int32).to(tl.float32)
                chosen += share[:, None] * tl.where(here, 1.0, 0.0)[None, :]
            else:
                store_strided(corner + slot, weights_stride, rows, share)
            expert = (best - padded * (best + 1.0)).to(tl.int32)
            store_indices(ids + token * ids_token + slot * ids_slot, ids_token, wide, rows, expert)
            if has_source_rows:
                origin = (slot * tokens + token).to(tl.int32) + tl.arange(0, ROWS)
                column = source_rows + token * source_stride + slot
                store_strided(column, source_stride, rows, origin)
        if k <= SLOTS:
            if renormalize:
                chosen = row_shares(chosen)
            store_tile(corner, weights_stride, rows, k.to(tl.int32), chosen)


@Kernel
def _renormalise(
    weights: tl.tensor, stride: tl.int64, tokens: tl.int64, k: tl.int64, MOST: tl.constexpr
) -> None:
    """An item is a token. For more slots than `_route` keeps on the core."""
    count = k.to(tl.int32)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        row = weights + token * stride
        store_tile(row, stride, 1, count, row_shares(load_tile(row, stride, 1, count, 1, MOST)))


def _optional_row(row: Tensor | None, like: Tensor, dtype: torch.dtype) -> tuple[Tensor, bool]:
    if row is None:
        return unused(like, dtype), False
    return row.view(dtype).contiguous(), True


def topk_softmax(
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    source_rows: Tensor | None = None,
    is_padding: Tensor | None = None,
    logit_bias: Tensor | None = None,
    soft_cap: float = 0.0,
) -> None:
    (tokens, experts), k = logits.shape, weights.shape[1]
    if tokens == 0:
        return
    tile = next(tile for tile in _TILES if experts <= tile.columns)
    _route[vector_programs(tiles_in(tokens, tile.rows))](
        *matrix(logits), *matrix(weights), *as_words(ids, logits),
        *_optional_row(bias, logits, torch.float32),
        *_optional_row(logit_bias, logits, torch.float32),
        *_optional_row(is_padding, logits, torch.int8),
        *matrix(unused(logits, torch.int32) if source_rows is None else source_rows),
        source_rows is not None, tokens, experts, k, renormalize, soft_cap, *tile, _SLOTS,
        multibuffer=tile != _TILES[-1],  # the widest leaves no room to load ahead
    )  # fmt: skip
    if renormalize and k > _SLOTS:
        _renormalise[vector_programs(tokens)](*matrix(weights), tokens, k, _TILES[-1].columns)
