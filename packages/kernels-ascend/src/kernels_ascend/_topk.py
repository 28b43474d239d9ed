"""Routing: score the experts, keep the best groups of them, and choose the k best of those."""

import torch
import triton.language as tl
from torch import Tensor

from ._launch import Kernel, Tile, matrix, piece, tiles_in, unused, vector_programs
from ._pieces.functions import sigmoid, tanh
from ._pieces.indices import as_words, store_indices
from ._pieces.reductions import row_shares, row_shares_with_logs, row_softmax
from ._pieces.selection import drop_groups, start_selection, take_best
from ._pieces.tiles import extent, lanes, load_row, load_tile, store_row, store_strided, store_tile

__all__ = ["grouped_topk", "topk_sigmoid", "topk_softmax"]

# Tokens by experts. A call takes the first that spans its experts.
_TILES = (Tile(16, 128), Tile(4, 512), Tile(1, 4096))
_SLOTS = 64  # the most weights of a token that wait on the core for their sum
_GROUPS = 32  # the most that the spec allows
_SOFTMAX, _SIGMOID = 0, 1  # the spec's values of `scoring`; any other takes the logits as scores
# A smaller score is near enough to underflow that its logarithm is renormalised in its place.
_LEAST_SHARE = 2.0**-100


@piece
def _load_logits(
    corner: tl.tensor, stride: tl.tensor, rows: tl.tensor, count: tl.tensor,
    logit_bias: tl.tensor, has_logit_bias: tl.tensor, soft_cap: tl.tensor,
    ROWS: tl.constexpr, EXPERTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    values = load_tile(corner, stride, rows, count, ROWS, EXPERTS).to(tl.float32)
    if soft_cap > 0:
        values = tanh(values / soft_cap) * soft_cap
    if has_logit_bias:
        values += load_row(logit_bias, count, EXPERTS)[None, :]
    return values


@piece
def _scores(
    values: tl.tensor, count: tl.tensor, by_softmax: tl.tensor, by_sigmoid: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The finite scores of rows of `count` logits, and an offset for each row.

    The logarithm of a tiny softmax or sigmoid is its logit less that offset.
    """
    offsets = tl.zeros((values.shape[0],), tl.float32)
    if by_softmax:
        values, offsets = row_softmax(tl.where(_leading(count, values), values, -float("inf")))
    else:
        if by_sigmoid:
            values = sigmoid(values)
        values = tl.where(tl.abs(values) < float("inf"), values, 0.0)
    return values, offsets


@piece
def _renormalised(shares: tl.tensor, least: tl.tensor) -> tl.tensor:
    return row_shares_with_logs(shares) if least > 0 else row_shares(shares)


@piece
def _leading(count: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return tl.broadcast_to(lanes(tile.shape[1])[None, :], tile.shape) < count.to(tl.float32)


@Kernel
def _score(
    logits: tl.tensor, stride: tl.int64, scores: tl.tensor, tokens: tl.int64, experts: tl.int64,
    logit_bias: tl.tensor, has_logit_bias: tl.int64,
    soft_cap: float, by_softmax: tl.int64, by_sigmoid: tl.int64, EXPERTS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a token. For rows so wide that `_route` has no room to score them.

    A token's row of `scores` holds its scores, its capped and biased logits, and its offset.
    """
    count = experts.to(tl.int32)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        row = _load_logits(
            logits + token * stride, stride, 1, count, logit_bias, has_logit_bias, soft_cap,
            1, EXPERTS,
        )  # fmt: skip
        target = scores + token * (2 * experts + 1)
        store_tile(target + experts, experts, 1, count, row)
        row, offsets = _scores(row, count, by_softmax, by_sigmoid)
        store_tile(target, experts, 1, count, row)
        store_row(target + 2 * experts, 1, offsets)


@Kernel
def _route(
    logits: tl.tensor, logits_stride: tl.int64,
    weights: tl.tensor, weights_stride: tl.int64,
    ids: tl.tensor, ids_token: tl.int64, ids_slot: tl.int64, wide: tl.int64,
    logit_bias: tl.tensor, has_logit_bias: tl.int64,
    soft_cap: float, by_softmax: tl.int64, by_sigmoid: tl.int64, least: float,
    bias: tl.tensor, has_bias: tl.int64,
    padding: tl.tensor, has_padding: tl.int64,
    source_rows: tl.tensor, source_stride: tl.int64, has_source_rows: tl.int64,
    tokens: tl.int64, experts: tl.int64, k: tl.int64, renormalize: tl.int64, scale: float,
    group_size: tl.int64, groups: tl.int64, kept: tl.int64,
    ROWS: tl.constexpr, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, GROUPS: tl.constexpr,
    SCORED: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a few whole rows, which stay on the core through the k rounds of selection.

    An expert's share of the weight is its score or, if that is below `least`, its logarithm.
    """
    count = experts.to(tl.int32)
    for item in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        token = item * ROWS
        rows = extent(tokens, token, ROWS)
        source = logits + token * logits_stride
        if SCORED:  # by `_score`, and then ROWS is 1
            scores = load_tile(source, logits_stride, rows, count, ROWS, EXPERTS)
            values = load_tile(source + experts, logits_stride, rows, count, ROWS, EXPERTS)
            offsets = load_row(source + 2 * experts, rows, ROWS)
        else:
            values = _load_logits(
                source, logits_stride, rows, count, logit_bias, has_logit_bias, soft_cap,
                ROWS, EXPERTS,
            )  # fmt: skip
            scores, offsets = _scores(values, count, by_softmax, by_sigmoid)
        logs = values - offsets[:, None]
        # Comparing with anything but 0 would take a tile to hold the constant.
        shares = tl.where((scores - least < 0) & (logs > -float("inf")), logs, scores)
        if has_bias:
            scores += load_row(bias, count, EXPERTS)[None, :]
        elif by_sigmoid:  # one that is about to underflow ranks by its logit
            scores = tl.where(values + 80.0 >= 0, scores, values)
        padded = tl.zeros((ROWS,), tl.float32)
        if has_padding:
            padded = load_row(padding + token, rows, ROWS).to(tl.float16).to(tl.float32)

        scores, numbers = start_selection(scores, _leading(count, scores))
        scores, numbers = drop_groups(scores, numbers, group_size, groups, kept, has_bias, GROUPS)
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
                chosen = _renormalised(chosen, least)
            store_tile(corner, weights_stride, rows, k.to(tl.int32), chosen * scale)


@Kernel
def _rescale(
    weights: tl.tensor, stride: tl.int64, tokens: tl.int64, k: tl.int64,
    renormalize: tl.int64, least: float, scale: float, MOST: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a token. For more slots than `_route` keeps on the core."""
    count = k.to(tl.int32)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        row = weights + token * stride
        chosen = load_tile(row, stride, 1, count, 1, MOST)
        if renormalize:
            chosen = _renormalised(chosen, least)
        store_tile(row, stride, 1, count, chosen * scale)


def _optional_row(row: Tensor | None, like: Tensor, dtype: torch.dtype) -> tuple[Tensor, bool]:
    if row is None:
        return unused(like, dtype), False
    return row.view(dtype).contiguous(), True


def _launch(
    weights: Tensor, ids: Tensor, logits: Tensor, renormalize: bool, bias: Tensor | None,
    scale: float, scoring: int, groups: int, kept: int, is_padding: Tensor | None,
    source_rows: Tensor | None = None, logit_bias: Tensor | None = None, soft_cap: float = 0.0,
) -> None:  # fmt: skip
    (tokens, experts), k = logits.shape, weights.shape[1]
    if tokens == 0:
        return
    tile = next(tile for tile in _TILES if experts <= tile.columns)
    # A branch around the groups' loops would take two more tiles than loops of no rounds do.
    grouping = (experts // groups, groups, kept) if kept < groups else (experts, 0, 0)
    least = _LEAST_SHARE if renormalize and scoring in (_SOFTMAX, _SIGMOID) else 0.0
    scorer = (
        *_optional_row(logit_bias, logits, torch.float32),
        soft_cap, scoring == _SOFTMAX, scoring == _SIGMOID,
    )  # fmt: skip
    programs, widest = vector_programs(tiles_in(tokens, tile.rows)), tile == _TILES[-1]
    if widest:  # which leaves no room to load ahead either
        scores = weights.new_empty(tokens, 2 * experts + 1)
        _score[programs](
            *matrix(logits), scores, tokens, experts, *scorer, tile.columns, multibuffer=False
        )
        logits = scores
    _route[programs](
        *matrix(logits), *matrix(weights), *as_words(ids, logits), *scorer, least,
        *_optional_row(bias, logits, torch.float32),
        *_optional_row(is_padding, logits, torch.int8),
        *matrix(unused(logits, torch.int32) if source_rows is None else source_rows),
        source_rows is not None, tokens, experts, k, renormalize, scale, *grouping,
        *tile, _SLOTS, _GROUPS, widest, multibuffer=not widest,
    )  # fmt: skip
    if k > _SLOTS and (renormalize or scale != 1):
        _rescale[vector_programs(tokens)](
            *matrix(weights), tokens, k, renormalize, least, scale, _TILES[-1].columns
        )


def topk_softmax(
    weights: Tensor, ids: Tensor, logits: Tensor, renormalize: bool, bias: Tensor | None,
    source_rows: Tensor | None = None, is_padding: Tensor | None = None,
    logit_bias: Tensor | None = None, soft_cap: float = 0.0,
) -> None:  # fmt: skip
    extras = is_padding, source_rows, logit_bias, soft_cap
    _launch(weights, ids, logits, renormalize, bias, 1.0, _SOFTMAX, 1, 1, *extras)


def topk_sigmoid(
    weights: Tensor, ids: Tensor, logits: Tensor, renormalize: bool, bias: Tensor | None,
    scale: float, source_rows: Tensor | None = None, is_padding: Tensor | None = None,
) -> None:  # fmt: skip
    _launch(weights, ids, logits, renormalize, bias, scale, _SIGMOID, 1, 1, is_padding, source_rows)


def grouped_topk(
    weights: Tensor, ids: Tensor, logits: Tensor, renormalize: bool, bias: Tensor | None,
    scale: float, scoring: int, num_groups: int, kept_groups: int, is_padding: Tensor | None = None,
) -> None:  # fmt: skip
    groups = num_groups, kept_groups
    _launch(weights, ids, logits, renormalize, bias, scale, scoring, *groups, is_padding)
