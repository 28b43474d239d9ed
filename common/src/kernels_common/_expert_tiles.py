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

_MAX_HEIGHT = 256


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

    def add(
        self, experts: Tensor, tokens: Tensor, sums: Tensor, x: Tensor, *pair: Tensor | None
    ) -> None:
        """Adds the deltas of one pair to `[tiles, height, outputs]`. Every adapter is run on every
        place, which costs less than a copy of its matrices for each."""
        a, b = pair
        if a is None or b is None or self.indices is None:
            return
        indices, x = self.indices[tokens][..., None], x.float()
        for index in range(self.adapters):
            first, second = (stack[index][experts % stack.shape[1]].float() for stack in (a, b))
            with torch.autocast(x.device.type, enabled=False):
                delta = (x @ first.mT).mul_(self.scale) @ second.mT
            sums.copy_(torch.where(indices == index, delta.add_(sums), sums))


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
    per_tile = max(rows * hidden, height * (rows + hidden))
    step = max(AT_ONCE // per_tile, 1)
    for first in range(0, len(all_experts), step):
        experts, slots = all_experts[first : first + step], all_slots[first : first + step]
        sources = (slots // k).clamp_(max=tokens - 1)
        gate_up, down = (weight.experts(experts) for weight in weights)
        gate_up_bias, down_bias = (None if bias is None else bias[experts] for bias in biases)

        x = input[sources]
        halves = multiply(run, x, gate_up, gate_up_bias, x.dtype)
        lora.add(experts, sources, halves[..., : rows // 2], x, lora.gate_a, lora.gate_b)
        lora.add(experts, sources, halves[..., rows // 2 :], x, lora.up_a, lora.up_b)
        x = gated(run, halves, gate)
        sums = multiply(run, x, down, down_bias, x.dtype)
        lora.add(experts, sources, sums, x, lora.down_a, lora.down_b)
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
