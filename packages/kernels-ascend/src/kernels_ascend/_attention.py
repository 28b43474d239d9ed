"""Attention over a paged KV cache, for any mix of decodes and prefill chunks.

The rows of a tile share a kv head: they are some heads of one query, or some queries of one head.
One program takes them through all their keys with an online softmax. A tile of keys lies within a
page, and starts at a multiple of its size there, so no sum depends on the rest of the batch.
"""

import torch
import triton.language as tl
from torch import Tensor

from ._launch import Kernel, Tile, cube_programs, optional, piece, tiles_in, unused
from ._pieces.caches import as_pages, top_of
from ._pieces.fp8_codec import widen
from ._pieces.functions import tanh
from ._pieces.indices import as_words, is_within, load_index
from ._pieces.reductions import larger, smaller
from ._pieces.tiles import extent, lanes, load_optional, load_tile, store_strided, store_tile

__all__ = ["paged_attention"]

_TILE = Tile(32, 128)  # rows by channels
# Only a 16-bit cache leaves room for many keys at a time, and only large pages fill that.
_FEW_KEYS, _MANY_KEYS = 32, 128


@piece
def _load_cache(
    corner: tl.tensor, stride: tl.tensor, count: tl.tensor, columns: tl.tensor,
    query: tl.tensor, top: tl.tensor, KEYS: tl.constexpr, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Keys or values in the type of `query`, which holds any fp8 code exactly."""
    tile = load_tile(corner, stride, count, columns, KEYS, CHANNELS)
    if corner.dtype.element_ty == tl.int8:
        tile = widen(tile, top).to(query.dtype.element_ty)
    return tile


@piece
def _load_scale(scale: tl.tensor, has_scale: tl.tensor) -> tl.tensor:
    value = tl.full((), 1.0, tl.float32)
    if has_scale:
        value = tl.load(scale)
    return value


@piece
def _hide(
    scores: tl.tensor, count: tl.tensor, own: tl.tensor, step: tl.tensor, window: tl.tensor
) -> tl.tensor:
    """Row r sees, of the first `count` columns, the `window` that end at `own + r * step`."""
    # Rounding a distant bound to fp32 leaves it on its side of the tile.
    shifts = lanes(scores.shape[0]) * step.to(tl.float32)
    last = smaller(shifts + own.to(tl.float32), count.to(tl.float32) - 1.0)
    before = shifts + (own - window).to(tl.float32)
    column = lanes(scores.shape[1])[None, :]
    seen = (column - last[:, None] <= 0) & (column - before[:, None] > 0)
    return tl.where(seen, scores, -float("inf"))


@Kernel
def _attend(
    out: tl.tensor, out_token: tl.int64, out_head: tl.int64,
    lse: tl.tensor, lse_token: tl.int64, lse_head: tl.int64, has_lse: tl.int64,
    query: tl.tensor, query_token: tl.int64, query_head: tl.int64,
    keys: tl.tensor, keys_page: tl.int64, keys_row: tl.int64, keys_head: tl.int64, size: tl.int64,
    k_scale: tl.tensor, k_scale_head: tl.int64, has_k_scale: tl.int64,
    values: tl.tensor, values_page: tl.int64, values_row: tl.int64, values_head: tl.int64,
    value_size: tl.int64, v_scale: tl.tensor, v_scale_head: tl.int64, has_v_scale: tl.int64,
    table: tl.tensor, table_sequence: tl.int64, table_entry: tl.int64, wide_table: tl.int64,
    lengths: tl.tensor, lengths_stride: tl.int64, wide_lengths: tl.int64,
    starts: tl.tensor, starts_stride: tl.int64, wide_starts: tl.int64, has_starts: tl.int64,
    sinks: tl.tensor, sinks_head: tl.int64, has_sinks: tl.int64,
    tokens: tl.int64, sequences: tl.int64, capacity: tl.int64, group: tl.int64,
    pages: tl.int64, page_size: tl.int64, kv_heads: tl.int64, top: float,
    scale: float, causal: tl.int64, window: tl.int64, softcap: float,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a tile of the output. As in sgmv, every program walks the sequences, and items are
    dealt out in turn across them.

    The tokens before the first sequence and after the last make two more, which have no keys.
    """
    programs = tl.num_programs(0).to(tl.int64)
    turn = tl.program_id(0).to(tl.int64)  # this program's first item in the next sequence
    across, per_page = tl.cdiv(value_size, CHANNELS), tl.cdiv(page_size, KEYS)
    start = tl.full((), 0, tl.int64)
    for boundary in range(sequences + 2):
        end = tokens
        if sequences >= boundary:
            end = tl.cast(boundary, tl.int64)
            if has_starts:
                end = load_index(starts + boundary * starts_stride, wide_starts)
        if end > start:
            sequence, queries = tl.cast(boundary, tl.int64) - 1, tl.minimum(end, tokens) - start
            length = tl.full((), 0, tl.int64)
            if is_within(sequence, sequences):
                length = load_index(lengths + sequence * lengths_stride, wide_lengths)
                length = tl.minimum(tl.maximum(length, 0), 2**31 - 1)
            # Tiles run down whichever axis gives fewer of them.
            by_query = tl.cdiv(queries, ROWS) * group < tl.cdiv(group, ROWS) * queries
            lines, others = tl.where(by_query, queries, group), tl.where(by_query, group, queries)
            down, step = tl.cdiv(lines, ROWS), by_query.to(tl.int64) * causal
            items = down * others * kv_heads * across
            for item in range(turn, items, programs):
                channel, kv_head = item % across * CHANNELS, item // across % kv_heads
                band = item // (across * kv_heads)
                line, other = band // others * ROWS, band % others
                rows, columns = extent(lines, line, ROWS), extent(value_size, channel, CHANNELS)
                token = start + tl.where(by_query, line, other)
                head = kv_head * group + tl.where(by_query, other, line)
                own = query + token * query_token + head * query_head
                own_row = tl.where(by_query, query_token, query_head)

                # The first row's position. If not causal, every row stands at the last one.
                position = length - 1 - causal * (start + queries - 1 - token)
                low = tl.maximum(position - window + 1, 0)
                high = tl.maximum(tl.minimum(position + step * (rows - 1) + 1, capacity), 0)
                first_tile = low // page_size * per_page + low % page_size // KEYS
                end_tile = high // page_size * per_page + tl.cdiv(high % page_size, KEYS)

                factor = scale * _load_scale(k_scale + kv_head * k_scale_head, has_k_scale)
                sink = load_optional(
                    sinks + head * sinks_head, tl.where(by_query, 0, sinks_head), has_sinks,
                    -float("inf"), rows, ROWS,
                )  # fmt: skip
                # `peak` is the largest logit so far, and the sums are relative to it.
                peak = larger(sink, -3.4028234663852886e38)
                total, sums = tl.exp(sink - peak), tl.zeros((ROWS, CHANNELS), tl.float32)
                for tile in range(first_tile, end_tile):
                    entry, row = tile // per_page, tile % per_page * KEYS
                    first = entry * page_size + row
                    page = load_index(
                        table + sequence * table_sequence + entry * table_entry, wide_table
                    )
                    if is_within(page, pages):
                        count = extent(tl.minimum(page_size, high - first + row), row, KEYS)
                        key = keys + page * keys_page + row * keys_row + kv_head * keys_head
                        scores = tl.zeros((ROWS, KEYS), tl.float32)
                        for done in range(0, size, CHANNELS):
                            terms = extent(size, done, CHANNELS)
                            left = load_tile(own + done, own_row, rows, terms, ROWS, CHANNELS)
                            right = _load_cache(
                                key + done, keys_row, count, terms, query, top, KEYS, CHANNELS
                            )
                            scores = tl.dot(left, tl.trans(right), scores)
                        scores *= factor
                        if softcap > 0:
                            scores = tanh(scores / softcap) * softcap
                        scores = _hide(scores, count, position - first, step, window)
                        raised = larger(peak, tl.max(scores, 1))
                        weights, decay = tl.exp(scores - raised[:, None]), tl.exp(peak - raised)
                        peak, total = raised, total * decay + tl.sum(weights, 1)
                        value = values + page * values_page + row * values_row
                        stored = _load_cache(
                            value + kv_head * values_head + channel, values_row, count, columns,
                            query, top, KEYS, CHANNELS,
                        )  # fmt: skip
                        sums = sums * decay[:, None] + tl.dot(weights.to(stored.dtype), stored)

                sums /= tl.where(total == 0, 1.0, total)[:, None]
                sums *= _load_scale(v_scale + kv_head * v_scale_head, has_v_scale)
                corner = out + token * out_token + head * out_head + channel
                store_tile(corner, tl.where(by_query, out_token, out_head), rows, columns, sums)
                if (has_lse != 0) & (channel == 0):
                    logs = lse + token * lse_token + head * lse_head
                    logs_row = tl.where(by_query, lse_token, lse_head)
                    store_strided(logs, logs_row, rows, peak + tl.log(total))
            turn = (turn + programs - items % programs) % programs
            start += queries


def paged_attention(
    out: Tensor, lse: Tensor | None, query: Tensor, key_cache: Tensor, value_cache: Tensor,
    block_table: Tensor, seq_lens: Tensor, query_starts: Tensor | None, sinks: Tensor | None,
    k_scale: Tensor | None, v_scale: Tensor | None,
    scale: float, causal: bool, window: int, softcap: float, max_query_len: int,
) -> None:  # fmt: skip
    if out.numel() == 0:
        return
    (tokens, heads, value_size), (pages, page_size, kv_heads, _) = out.shape, key_cache.shape
    logs = unused(out, torch.float32)[None] if lse is None else lse
    keys = _MANY_KEYS if key_cache.itemsize == 2 and page_size > _FEW_KEYS else _FEW_KEYS
    group = heads // kv_heads
    most_down = tokens * tiles_in(group, _TILE.rows)
    _attend[cube_programs(most_down * kv_heads * tiles_in(value_size, _TILE.columns))](
        out, *out.stride()[:2], logs, *logs.stride(), lse is not None, query, *query.stride()[:2],
        *as_pages(key_cache, k_scale), *as_pages(value_cache, v_scale),
        *as_words(block_table, out, dims=2), *as_words(seq_lens, out),
        *as_words(query_starts, out), query_starts is not None,
        *optional(None if sinks is None else sinks.float(), out),
        tokens, len(seq_lens), block_table.shape[1] * page_size, group,
        pages, page_size, kv_heads, top_of(key_cache),
        scale, causal, window, softcap, *_TILE, keys,
    )  # fmt: skip
