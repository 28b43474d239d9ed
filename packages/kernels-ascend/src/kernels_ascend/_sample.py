"""Draws a token from each row of logits, by the steps of csrc/launch/sample.h.

Nothing is sorted. Top-k and top-p each come down to a cut: the logit of the worst token that stays,
and how many of the tokens with just that logit do. A bisection finds it, reading the row once a
round. In every kernel an item is a few whole rows, and ids are fp32.
"""

import torch
import triton.language as tl
from torch import Tensor

from ._launch import Kernel, Tile, matrix, optional, piece, tiles_in, vector_programs
from ._pieces.fp8_codec import divide, reciprocal
from ._pieces.indices import as_words, load_strided_indices, store_indices
from ._pieces.noise import gumbel_noise
from ._pieces.reductions import larger, smaller
from ._pieces.tiles import extent, lanes, load_optional, load_strided, load_tile, store_strided

__all__ = ["sample"]

# Rows by tokens. A vocabulary that does not fill the first takes the second.
_TILE, _NARROW_TILE = Tile(1, 1024), Tile(8, 128)
_RAW, _PROCESSED = 0, 2  # the spec's values of `logprobs_mode`
# The notes that each launch leaves to the next have these fp32 fields for a row.
_FIELDS = tl.constexpr(9)
_BEST, _WORST = tl.constexpr(0), tl.constexpr(1)  # of the logits above -inf
_WARM, _SCALE = tl.constexpr(2), tl.constexpr(3)  # 0 if greedy, else 1; 1 / temperature
_LEAST = tl.constexpr(4)  # log(min_p)
_TOP_K, _TOP_P = tl.constexpr(5), tl.constexpr(6)  # adjacent, and -1 for no filter
_CUT, _TIES = tl.constexpr(7), tl.constexpr(8)


@piece
def _load_logits(
    corner: tl.tensor, stride: tl.tensor, rows: tl.tensor, width: tl.tensor, first: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From token `first` on, in fp32, with -inf for NaN and past the vocabulary."""
    columns = extent(width, first, COLUMNS)
    x = load_tile(corner + first, stride, rows, columns, ROWS, COLUMNS).to(tl.float32)
    x += tl.where(lanes(COLUMNS) - columns.to(tl.float32) < 0, 0.0, -float("inf"))[None, :]
    return tl.where(x > -float("inf"), x, -float("inf"))


@piece
def _below(x: tl.tensor, best: tl.tensor) -> tl.tensor:
    """`x - best` for x up to `best`, where equal infinities give 0."""
    gaps = x - best
    return tl.where(gaps < 0, gaps, 0.0)


@piece
def _field(notes: tl.tensor, item: tl.tensor, field: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Where an item's rows have that field."""
    return notes + (item * _FIELDS + field) * ROWS + tl.arange(0, ROWS)


@Kernel
def _survey(
    logits: tl.tensor, stride: tl.int64, batch: tl.int64, width: tl.int64, notes: tl.tensor,
    temperatures: tl.tensor, temperatures_stride: tl.int64, has_temperatures: tl.int64,
    top_ps: tl.tensor, top_ps_stride: tl.int64, has_top_ps: tl.int64,
    min_ps: tl.tensor, min_ps_stride: tl.int64, has_min_ps: tl.int64,
    top_ks: tl.tensor, top_ks_stride: tl.int64, wide_top_ks: tl.int64, has_top_ks: tl.int64,
    shared_temperature: float, shared_top_p: float, shared_min_p: float, shared_top_k: float,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Starts the notes, with a cut that keeps all. A greedy row gets no filter and no noise."""
    for item in range(tl.program_id(0), tl.cdiv(batch, ROWS), tl.num_programs(0)):
        row = item * ROWS
        rows, corner = extent(batch, row, ROWS), logits + row * stride
        count = tl.zeros((ROWS,), tl.float32)
        best, worst = count - float("inf"), count + float("inf")
        for first in range(0, width, COLUMNS):
            x = _load_logits(corner, stride, rows, width, first, ROWS, COLUMNS)
            drawable = x > -float("inf")
            best = larger(best, tl.max(x, 1))
            worst = smaller(worst, tl.min(tl.where(drawable, x, float("inf")), 1))
            count += tl.sum(tl.where(drawable, 1.0, 0.0), 1)
        temperature = load_optional(
            temperatures + row * temperatures_stride, temperatures_stride, has_temperatures,
            shared_temperature, rows, ROWS,
        )  # fmt: skip
        top_p = load_optional(
            top_ps + row * top_ps_stride, top_ps_stride, has_top_ps, shared_top_p, rows, ROWS
        )
        min_p = load_optional(
            min_ps + row * min_ps_stride, min_ps_stride, has_min_ps, shared_min_p, rows, ROWS
        )
        top_k = tl.full((ROWS,), shared_top_k, tl.float32)
        if has_top_ks:
            own = top_ks + row * top_ks_stride
            top_k = load_strided_indices(own, top_ks_stride, wide_top_ks, rows, ROWS)
        warm = temperature >= 2.0**-126
        scale = reciprocal(tl.where(warm, smaller(temperature, 2.0**126), 1.0))
        least = tl.where(min_p > 0, tl.log(smaller(min_p, 1.0)), -float("inf"))
        top_k = tl.where(warm & (top_k > 0) & (top_k < count), top_k, -1.0)
        top_p = tl.where(warm & (top_p < 1), larger(top_p, 0.0), -1.0)
        tl.store(_field(notes, item, _BEST, ROWS), best)
        tl.store(_field(notes, item, _WORST, ROWS), worst)
        tl.store(_field(notes, item, _WARM, ROWS), tl.where(warm, 1.0, 0.0))
        tl.store(_field(notes, item, _SCALE, ROWS), scale)
        tl.store(_field(notes, item, _LEAST, ROWS), least)
        tl.store(_field(notes, item, _TOP_K, ROWS), top_k)
        tl.store(_field(notes, item, _TOP_P, ROWS), top_p)
        tl.store(_field(notes, item, _CUT, ROWS), tl.full((ROWS,), -float("inf"), tl.float32))
        tl.store(_field(notes, item, _TIES, ROWS), tl.zeros((ROWS,), tl.float32))


@piece
def _weights(x: tl.tensor, best: tl.tensor, scale: tl.tensor, by_mass: tl.tensor) -> tl.tensor:
    weights = tl.full(x.shape, 1.0, tl.float32)
    if by_mass:
        weights = tl.exp(_below(x, best) * scale)
    return weights


@piece
def _split(
    corner: tl.tensor, stride: tl.tensor, rows: tl.tensor, width: tl.tensor,
    best: tl.tensor, scale: tl.tensor, by_mass: tl.tensor, pivot: tl.tensor, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The weight of the logits above `pivot`, the worst of those, and the best of the others."""
    mass = tl.zeros(best.shape, tl.float32)
    over, under = mass + float("inf"), mass - float("inf")
    for first in range(0, width, COLUMNS):
        x = _load_logits(corner, stride, rows, width, first, best.shape[0], COLUMNS)
        ahead = x > pivot[:, None]
        weights = _weights(x, best[:, None], scale[:, None], by_mass)
        mass += tl.sum(tl.where(ahead, weights, 0.0), 1)
        over = smaller(over, tl.min(tl.where(ahead, x, float("inf")), 1))
        under = larger(under, tl.max(tl.where(ahead, -float("inf"), x), 1))
    return mass, over, under


@piece
def _rank(values: tl.tensor) -> tl.tensor:
    """Consecutive integers for consecutive fp32 numbers, and 0 for either zero."""
    bits = values.to(tl.int32, bitcast=True)
    return (bits & 0x7FFFFFFF) * ((bits >> 31) | 1)


@piece
def _halfway(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """By rank and rounded down, so that 32 halvings part any two numbers."""
    a, b = _rank(low), _rank(high)
    middle = (a >> 1) + (b >> 1) + (a & b & 1)
    sign = middle >> 31
    return ((middle * (sign | 1)) | (sign << 31)).to(tl.float32, bitcast=True)


@Kernel
def _raise_cut(
    logits: tl.tensor, stride: tl.int64, batch: tl.int64, width: tl.int64, notes: tl.tensor,
    by_mass: tl.int64, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Applies top-p if `by_mass`, and else top-k, in which each token weighs 1.

    Both bounds move on to logits that the row has, so that few distinct ones take few rounds.
    """
    for item in range(tl.program_id(0), tl.cdiv(batch, ROWS), tl.num_programs(0)):
        rows, corner = extent(batch, item * ROWS, ROWS), logits + item * ROWS * stride
        wanted = tl.load(_field(notes, item, by_mass + _TOP_K, ROWS))
        if tl.max(wanted, 0) >= 0:
            best = tl.load(_field(notes, item, _BEST, ROWS))
            scale = tl.load(_field(notes, item, _SCALE, ROWS))
            cut = tl.load(_field(notes, item, _CUT, ROWS))
            ties = tl.load(_field(notes, item, _TIES, ROWS))
            low = larger(tl.load(_field(notes, item, _WORST, ROWS)), cut)
            high, ahead = tl.where(wanted >= 0, best, -float("inf")), tl.zeros((ROWS,), tl.float32)
            if by_mass:
                kept, _over, _under = _split(
                    corner, stride, rows, width, best, scale, True, cut, COLUMNS
                )
                wanted *= kept + ties * _weights(cut, best, scale, True)
            unsettled = tl.max(tl.where(low < high, 1.0, 0.0), 0)
            for _round in range(32):
                if unsettled > 0:
                    mass, over, under = _split(
                        corner, stride, rows, width, best, scale, by_mass, _halfway(low, high),
                        COLUMNS,
                    )  # fmt: skip
                    rises, falls = (low < high) & (mass >= wanted), (low < high) & (mass < wanted)
                    low = tl.where(rises, over, low)
                    high, ahead = tl.where(falls, under, high), tl.where(falls, mass, ahead)
                    unsettled = tl.max(tl.where(low < high, 1.0, 0.0), 0)
            needed = tl.ceil(divide(wanted - ahead, _weights(high, best, scale, by_mass)))
            needed = tl.where(needed > 1, needed, 1.0)
            stricter = (high > cut) | ((high == cut) & (needed < ties))
            tl.store(_field(notes, item, _TIES, ROWS), tl.where(stricter, needed, ties))
            tl.store(_field(notes, item, _CUT, ROWS), larger(cut, high))


@piece
def _first_ties(tied: tl.tensor, room: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The column before which at most `room` of each row's `tied` ones lie, and the room left."""
    count, column = tl.sum(tied, 1), lanes(tied.shape[1])[None, :]
    end = tl.where(room > 0, tied.shape[1] * 1.0, 0.0)
    if tl.max(smaller(room, count - room), 0) > 0:
        end = tl.zeros(room.shape, tl.float32)
        step = end + tied.shape[1]
        for _round in range(11):  # enough for 1,024 columns
            before = tl.sum(tl.where(column - (end + step)[:, None] < 0, tied, 0.0), 1)
            end, step = tl.where(before <= room, end + step, end), tl.floor(step * 0.5)
    return end, room - count


@piece
def _load_halves(
    words: tl.tensor, stride: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return load_strided(words, stride, rows, ROWS), load_strided(words + 1, stride, rows, ROWS)


@Kernel
def _draw(
    logits: tl.tensor, stride: tl.int64, batch: tl.int64, width: tl.int64, notes: tl.tensor,
    ids: tl.tensor, ids_stride: tl.int64, wide_ids: tl.int64,
    logprobs: tl.tensor, logprobs_stride: tl.int64, has_logprobs: tl.int64,
    seeds: tl.tensor, seeds_stride: tl.int64, _wide_seeds: tl.int64,
    offsets: tl.tensor, offsets_stride: tl.int64, has_offsets: tl.int64,
    raw_logprobs: tl.int64, filtered_logprobs: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Goes along the rows once, keeping the best score so far and its token."""
    for item in range(tl.program_id(0), tl.cdiv(batch, ROWS), tl.num_programs(0)):
        row = item * ROWS
        rows, corner = extent(batch, row, ROWS), logits + row * stride
        best = tl.load(_field(notes, item, _BEST, ROWS))
        warm = tl.load(_field(notes, item, _WARM, ROWS))
        scale = tl.load(_field(notes, item, _SCALE, ROWS))
        least = tl.load(_field(notes, item, _LEAST, ROWS))
        cut = tl.load(_field(notes, item, _CUT, ROWS))
        room = tl.load(_field(notes, item, _TIES, ROWS))
        seed_low, seed_high = _load_halves(seeds + row * seeds_stride, seeds_stride, rows, ROWS)
        offset_low, offset_high = tl.zeros((ROWS,), tl.int32), tl.zeros((ROWS,), tl.int32)
        if has_offsets:
            own = offsets + row * offsets_stride
            offset_low, offset_high = _load_halves(own, offsets_stride, rows, ROWS)
        total, drawn = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        record, drawn_gap = total - float("inf"), tl.zeros((ROWS,), tl.float32)
        column, log_scale = lanes(COLUMNS)[None, :], tl.where(raw_logprobs != 0, 1.0, scale)
        for first in range(0, width, COLUMNS):
            x = _load_logits(corner, stride, rows, width, first, ROWS, COLUMNS)
            tied = tl.where(x == cut[:, None], 1.0, 0.0)
            end, room = _first_ties(tied, room)
            gaps = _below(x, best[:, None])
            z = gaps * scale[:, None]
            kept = (x > cut[:, None]) | (tied * (end[:, None] - column) > 0)
            scores = tl.where(kept & (z >= least[:, None]), z, -float("inf"))
            if has_logprobs:
                if filtered_logprobs:
                    total += tl.sum(tl.exp(scores), 1)
                else:
                    total += tl.sum(tl.exp(gaps * log_scale[:, None]), 1)
            # The noise costs more than all else, and is below 23.
            if tl.max(warm * tl.where(tl.max(scores, 1) + 23.0 > record, 1.0, 0.0), 0) > 0:
                scores += warm[:, None] * gumbel_noise(
                    seed_low, seed_high, offset_low, offset_high, tl.cast(first, tl.int32), COLUMNS
                )
            peak = tl.max(scores, 1)
            winner = tl.min(tl.where(scores == peak[:, None], column, float("inf")), 1)
            gap = tl.sum(tl.where(column - winner[:, None] == 0, gaps, 0.0), 1)
            drawn = tl.where(peak > record, winner + tl.cast(first, tl.int32).to(tl.float32), drawn)
            drawn_gap, record = tl.where(peak > record, gap, drawn_gap), larger(record, peak)

        store_indices(ids + row * ids_stride, ids_stride, wide_ids, rows, drawn.to(tl.int32))
        if has_logprobs:
            total = tl.where((warm == 0) & (filtered_logprobs != 0), 1.0, total)
            result = drawn_gap * log_scale - tl.log(total)
            result = tl.where(best > -float("inf"), result, -float("inf"))
            store_strided(logprobs + row * logprobs_stride, logprobs_stride, rows, result)


def sample(
    ids: Tensor, logprobs: Tensor | None, logits: Tensor, seeds: Tensor, offsets: Tensor | None,
    temperature: Tensor | None, top_k: Tensor | None, top_p: Tensor | None, min_p: Tensor | None,
    shared_temperature: float, shared_top_k: int, shared_top_p: float, shared_min_p: float,
    logprobs_mode: int,
) -> None:  # fmt: skip
    rows, width = logits.shape
    if rows == 0:
        return
    tile = _TILE if width >= _TILE.columns else _NARROW_TILE
    items = tiles_in(rows, tile.rows)
    programs = vector_programs(items)
    notes = logits.new_empty(items, _FIELDS.value, tile.rows, dtype=torch.float32)
    shared = (*matrix(logits), rows, width, notes)
    _survey[programs](
        *shared, *optional(temperature, logits), *optional(top_p, logits), *optional(min_p, logits),
        *as_words(top_k, logits), top_k is not None,
        shared_temperature, shared_top_p, shared_min_p, float(shared_top_k), *tile,
    )  # fmt: skip
    if top_k is not None or 0 < shared_top_k < width:
        _raise_cut[programs](*shared, False, *tile)
    if top_p is not None or shared_top_p < 1:
        _raise_cut[programs](*shared, True, *tile)
    # Offsets are int64, so their words are wide just if they are given.
    _draw[programs](
        *shared, *as_words(ids, logits), *optional(logprobs, logits),
        *as_words(seeds, logits), *as_words(offsets, logits),
        logprobs_mode == _RAW, logprobs_mode == _PROCESSED, *tile,
    )  # fmt: skip
