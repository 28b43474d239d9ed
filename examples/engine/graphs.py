"""Replays decode steps from CUDA graphs, which saves the host's time for each launch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .batch import Batch, make_batch, uses_adapters
from .scheduler import Chunk

Step = Callable[[], object]
Capture = Callable[[Step], Step]  # records a step, and returns what replays it


def capture_for(device: torch.device) -> Capture | None:
    """None on a device without CUDA graphs. ROCm has them under the same name."""
    if device.type != "cuda":
        return None
    pool = torch.cuda.graph_pool_handle()  # graphs never run at once, so they can share memory

    def capture(step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            step()  # libraries set themselves up at their first call, which cannot be captured
            with torch.cuda.graph(graph, pool=pool, stream=torch.cuda.Stream()):
                step()
        return graph.replay

    return capture


class DecodeGraphs:
    """A graph for each of a few batch sizes, with and without adapters. A graph reads and writes
    fixed addresses, so a step is padded to the next size and copied there."""

    def __init__(
        self,
        run: Callable[[Batch], Tensor],
        capture: Capture,
        device: torch.device,
        max_sequences: int,
        max_pages: int,
        has_adapters: bool,
    ) -> None:
        smaller = (1, 2, 4, 8, *range(16, max_sequences, 16))
        self.sizes = [*(size for size in smaller if size < max_sequences), max_sequences]
        self.sampled = torch.zeros(max_sequences, dtype=torch.int64, device=device)
        self.graphs: dict[tuple[int, bool], tuple[Batch, Step]] = {}

        def step(batch: Batch) -> None:
            self.sampled[: len(batch.tokens)].copy_(run(batch))

        for size in reversed(self.sizes):  # smaller graphs reuse the memory of larger ones
            for with_adapters in {False, has_adapters}:
                batch = make_batch([], device, padding=size)
                batch.block_table = batch.block_table.new_zeros(size, max_pages)
                batch.adapters = torch.full_like(batch.seq_lens, -1) if with_adapters else None
                self.graphs[size, with_adapters] = batch, capture(partial(step, batch))

    def run(self, chunks: list[Chunk]) -> Tensor:
        size = next(size for size in self.sizes if size >= len(chunks))
        batch, replay = self.graphs[size, uses_adapters(chunks)]
        batch.copy_(make_batch(chunks, torch.device("cpu"), padding=size - len(chunks)))
        replay()
        return self.sampled[: len(chunks)]
