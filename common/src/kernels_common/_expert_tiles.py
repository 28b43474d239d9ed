"""Runs slots through their experts in plain PyTorch, without reading an id on the host.

The slots are sorted by expert and cut into tiles of one height, whose number the shapes bound. Each
tile then takes a copy of its expert's weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ._op import Run
from ._product import gated, multiply
from ._weights import AT_ONCE, Weight

_MAX_HEIGHT = 512


class Adapters(NamedTuple):
    """An op's arguments for LoRA."""

    indices: Tensor | None
    gate_a: Tensor | None
    gate_b: Tensor | None
    up_a: Tensor | None
    up_b: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None
    adapters: int
    scale: float

    def add(self, sums: Tensor, x: Tensor, pair: slice, experts: Tensor, tokens: Tensor) -> None:
        """Adds the deltas of the fields `pair` to `[tiles, height, outputs]`."""
        a, b = self[pair]
        if not (isinstance(a, Tensor) and isinstance(b, Tensor) and self.adapters):
            return
        assert self.indices is not None
        indices = self.indices[tokens].long()
        inside = indices.clamp(0, self.adapters - 1)
        a, b = (stack[inside, experts[:, None] % stack.shape[1]].float() for stack in (a, b))
        low_rank = a.mul_(x[..., None, :]).sum(-1) * self.scale
        delta = b.mul_(low_rank[..., None, :]).sum(-1)
        sums.copy_(torch.where((inside == indices)[..., None], sums + delta, sums))

    @property
    def rank(self) -> int:
        return max(0 if a is None else a.shape[2] for a in (self.gate_a, self.up_a, self.down_a))


_GATE, _UP, _DOWN = slice(1, 3), slice(3, 5), slice(5, 7)


def run_slots(
    run: Run,
    input: Tensor,
    ids: Tensor,
    weights: tuple[Weight, Weight],
    biases: tuple[Tensor | None, Tensor | None],
    gate: int,
    lora: Adapters,
) -> Tensor:
    """Each slot's result, `[tokens, k, hidden]`. An id of `ids` is an expert or their number; the
    slots of the latter are not written."""
    (tokens, k), hidden = ids.shape, input.shape[1]
    count, rows = weights[0].codes.shape[:2]
    results = input.new_empty(tokens * k + 1, hidden)  # the last row takes the empty places
    height = min(1 << (tokens * k // count).bit_length(), _MAX_HEIGHT, max(tokens, 1))
    all_experts, all_slots = _tiles(ids.flatten(), count, height)
    per_tile = max(rows * hidden, height * (rows + hidden) * (1 + lora.rank))
    step = max(AT_ONCE // per_tile, 1)
    for first in range(0, len(all_experts), step):
        experts, slots = all_experts[first : first + step], all_slots[first : first + step]
        sources = (slots // k).clamp_(max=tokens - 1)
        gate_up, down = (weight.experts(experts) for weight in weights)
        gate_up_bias, down_bias = (None if bias is None else bias[experts] for bias in biases)

        x = input[sources]
        halves = multiply(run, x, gate_up, gate_up_bias, x.dtype)
        for half, pair in zip(halves.chunk(2, -1), (_GATE, _UP), strict=True):
            lora.add(half, x, pair, experts, sources)
        x = gated(run, halves, gate)
        sums = multiply(run, x, down, down_bias, x.dtype)
        lora.add(sums, x, _DOWN, experts, sources)
        results[slots] = sums
    return results[:-1].view(tokens, k, hidden)


def _tiles(ids: Tensor, experts: int, height: int) -> tuple[Tensor, Tensor]:
    """Each tile's expert, and its `[tiles, height]` slots. An empty place has `len(ids)`."""
    slots = len(ids)

    def count(end: int) -> Tensor:
        return torch.arange(end, device=ids.device)

    ordered, order = ids.sort(stable=True)
    bounds = torch.searchsorted(ordered, count(experts + 1))
    tile_counts = (bounds.diff() + height - 1) // height
    tile_ends = tile_counts.cumsum(0)
    tiles = count(min(slots, slots // height + experts))
    owners = torch.searchsorted(tile_ends, tiles, right=True).clamp_(max=experts - 1)
    firsts = bounds[owners] + (tiles - (tile_ends - tile_counts)[owners]) * height
    places = firsts[:, None] + count(height)
    empty = places >= bounds[owners + 1, None]
    return owners, order[places.masked_fill_(empty, 0)].masked_fill_(empty, slots)
