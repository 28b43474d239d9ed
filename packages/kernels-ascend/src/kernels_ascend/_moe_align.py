"""Groups tokens by expert: a stable counting sort in two launches, with no atomics.

Each program owns one run of consecutive ids. The vector unit has no histogram and no gather, so ids
are compared with a tile of buckets instead. Bucket b is expert `lowest + b`, and -1 is no bucket.
"""

import torch
import triton.language as tl
from torch import Tensor

from ._launch import Kernel, Tile, piece, tiles_in, vector_programs
from ._pieces.indices import as_words, gather_indices, load_indices
from ._pieces.tiles import extent, lanes, load_row, store_row

__all__ = ["moe_align_block_size"]

_TILE = Tile(32, 256)  # ids by buckets
_FILL = 2048
_LONGEST_RUN = 2**24  # what fp32 can count


@piece
def _fill(start: tl.tensor, size: tl.tensor, value: tl.tensor, FILL: tl.constexpr) -> None:
    for item in range(tl.program_id(0), tl.cdiv(size, FILL), tl.num_programs(0)):
        first = item * FILL
        store_row(start + first, extent(size, first, FILL), tl.full((FILL,), value, tl.int32))


@piece
def _own_run(n: tl.tensor, run: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    begin = tl.program_id(0) * run
    return begin, tl.minimum(begin + run, n)


@piece
def _ones_where(condition: tl.tensor) -> tl.tensor:
    return tl.where(condition, 1.0, 0.0)


@piece
def _matches(bucket: tl.tensor, first: tl.tensor, BUCKETS: tl.constexpr) -> tl.tensor:
    """1.0 where an id, by row, is in one of the buckets from `first` on, by column."""
    within = bucket - tl.cast(first, tl.int32).to(tl.float32)
    return _ones_where(within[:, None] == lanes(BUCKETS)[None, :])


@Kernel
def _classify(
    ids: tl.tensor, ids_stride: tl.int64, wide_ids: tl.int64,
    expert_map: tl.tensor, map_stride: tl.int64, wide_map: tl.int64, mapped: tl.int64,
    sorted_ids: tl.tensor, slots: tl.int64, labels: tl.tensor, blocks: tl.int64,
    bucket_of: tl.tensor, counts: tl.tensor,
    n: tl.int64, run: tl.int64, buckets: tl.int64, lowest: tl.int64,
    IDS: tl.constexpr, BUCKETS: tl.constexpr, FILL: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each id's bucket and each run's counts, and fills the outputs with their padding."""
    _fill(sorted_ids, slots, n.to(tl.int32), FILL)
    _fill(labels, blocks, -1, FILL)
    begin, end = _own_run(n, run)
    limit = buckets.to(tl.int32).to(tl.float32)
    for first in range(0, buckets, BUCKETS):
        tally = tl.zeros((BUCKETS,), tl.int32)
        for at in range(begin, end, IDS):
            count = extent(end, at, IDS)
            bucket = load_indices(ids + at * ids_stride, wide_ids, count, IDS)
            bucket -= lowest.to(tl.int32).to(tl.float32)
            bucket = tl.where((lanes(IDS) < count.to(tl.float32)) & (bucket < limit), bucket, -1.0)
            if mapped:
                places = tl.where(bucket > 0, bucket, 0.0).to(tl.int32)
                local = gather_indices(expert_map, map_stride, wide_map, places)
                bucket = tl.where((bucket >= 0) & (local < limit), local, -1.0)
            if first == 0:
                tl.store(bucket_of + at + tl.arange(0, IDS), bucket)
            tally += tl.sum(_matches(bucket, first, BUCKETS), 0).to(tl.int32)
        mine = counts + tl.program_id(0) * buckets + first
        store_row(mine, extent(buckets, first, BUCKETS), tally)


@piece
def _sum_counts(
    counts: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    buckets: tl.tensor,
    first: tl.tensor,
    BUCKETS: tl.constexpr,
) -> tl.tensor:
    """How many ids the runs `begin` to `end` have in each bucket from `first` on."""
    total = tl.zeros((BUCKETS,), tl.int32)
    for run in range(begin, end):
        total += load_row(counts + run * buckets + first, extent(buckets, first, BUCKETS), BUCKETS)
    return total


@piece
def _label_blocks(
    labels: tl.tensor, ends: tl.tensor, blocks: tl.tensor, expert: tl.tensor, IDS: tl.constexpr
) -> None:
    """Labels `blocks` blocks, given where those of each expert from `expert` on end."""
    for item in range(tl.program_id(0), tl.cdiv(blocks, IDS), tl.num_programs(0)):
        first = item * IDS
        # Rounding a distant end to fp32 leaves it on its side of these blocks.
        passed = (ends - first).to(tl.float32)[None, :] <= lanes(IDS)[:, None]
        found = tl.sum(_ones_where(passed), 1).to(tl.int32) + expert
        store_row(labels + first, extent(blocks, first, IDS), found)


@piece
def _look_up(table: tl.tensor, matches: tl.tensor) -> tl.tensor:
    """The int32 entry that each row matches, in halves that fp32 sums exactly."""
    high = tl.sum(matches * (table >> 16).to(tl.float32)[None, :], 1)
    low = tl.sum(matches * (table & 0xFFFF).to(tl.float32)[None, :], 1)
    return (high.to(tl.int32) << 16) + low.to(tl.int32)


@piece
def _scatter(target: tl.tensor, places: tl.tensor, kept: tl.tensor, first: tl.tensor) -> None:
    """Writes `first + lane` to the place of each lane that `kept` marks with 1.0.

    A scatter cannot be masked, so the other lanes repeat the write of the last kept one.
    """
    lane = lanes(kept.shape[0])
    last = tl.max(kept * (lane + 1.0), 0) - 1.0
    if last >= 0:
        spare = tl.sum(places * _ones_where(lane == last).to(tl.int32), 0)
        places = spare + (places - spare) * kept.to(tl.int32)
        tl.store(target + places, tl.where(kept > 0, lane, last).to(tl.int32) + first)


@Kernel
def _place(
    sorted_ids: tl.tensor, labels: tl.tensor, padded_count: tl.tensor, block_size: tl.int64,
    bucket_of: tl.tensor, counts: tl.tensor,
    n: tl.int64, run: tl.int64, buckets: tl.int64, lowest: tl.int64,
    IDS: tl.constexpr, BUCKETS: tl.constexpr,
) -> None:  # fmt: skip
    """Has the grid of `_classify`. Every program sums the counts to learn where its ids go."""
    begin, end = _own_run(n, run)
    size = block_size.to(tl.int32)
    earlier = _ones_where(lanes(IDS)[None, :] < lanes(IDS)[:, None])
    used = 0  # blocks of the buckets before `first`
    for first in range(0, buckets, BUCKETS):
        ahead = _sum_counts(counts, 0, tl.program_id(0), buckets, first, BUCKETS)
        rest = _sum_counts(counts, tl.program_id(0), tl.num_programs(0), buckets, first, BUCKETS)
        total = ahead + rest
        blocks = ((total + (block_size - 1)) // block_size).to(tl.int32)
        ends = tl.cumsum(blocks, 0)
        added = tl.sum(blocks, 0)
        _label_blocks(labels + used, ends, added, (first + lowest).to(tl.int32), IDS)

        starts = (used + ends - blocks) * size + ahead
        # fp32, as Triton-Ascend drops the updates of integers that a loop carries into an address.
        placed = tl.zeros((BUCKETS,), tl.float32)
        for at in range(begin, end, IDS):
            bucket = tl.load(bucket_of + at + tl.arange(0, IDS))
            matches = _matches(bucket, first, BUCKETS)
            rank = tl.sum(_ones_where(bucket[:, None] == bucket[None, :]) * earlier, 1)
            places = _look_up(starts + placed.to(tl.int32), matches) + rank.to(tl.int32)
            _scatter(sorted_ids, places, tl.sum(matches, 1), tl.cast(at, tl.int32))
            placed += tl.sum(matches, 0)
        used += added
    if tl.program_id(0) == 0:
        tl.store(padded_count, used * size)


def moe_align_block_size(
    sorted_ids: Tensor,
    block_experts: Tensor,
    padded_count: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    expert_map: Tensor | None,
    keep_unrouted: bool = False,
) -> None:
    n = topk_ids.numel()
    if n == 0:
        sorted_ids.zero_()
        block_experts.fill_(-1)
        padded_count.zero_()
        return
    if topk_ids.dtype == torch.uint32:
        topk_ids = topk_ids.view(torch.int32)  # which any device can copy
    adjacent = topk_ids.contiguous().view(n)
    tiles = tiles_in(n, _TILE.rows)
    run = min(tiles_in(tiles, vector_programs(tiles)) * _TILE.rows, _LONGEST_RUN)
    programs = tiles_in(n, run)
    buckets = num_experts + keep_unrouted
    bucket_of = sorted_ids.new_empty(tiles * _TILE.rows, dtype=torch.float32)
    counts = sorted_ids.new_empty(programs, buckets)
    shared = (bucket_of, counts, n, run, buckets, -keep_unrouted, *_TILE)
    _classify[programs](
        *as_words(adjacent, counts), *as_words(expert_map, counts),
        expert_map is not None, sorted_ids, len(sorted_ids), block_experts, len(block_experts),
        *shared, _FILL,
    )  # fmt: skip
    _place[programs](sorted_ids, block_experts, padded_count, block_size, *shared)
