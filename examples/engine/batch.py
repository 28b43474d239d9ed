"""One step's inputs as tensors."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, float32, int32, int64

from .scheduler import PAGE_SIZE, Chunk


@dataclass
class Batch:
    # By token, with the chunks end to end:
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    # By sequence:
    block_table: Tensor
    seq_lens: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    seeds: Tensor
    offsets: Tensor
    adapters: Tensor | None = None  # None if no sequence has one
    # These keep their defaults if each sequence has one token:
    query_lens: Tensor | None = None
    query_starts: Tensor | None = None
    max_query_len: int = 1

    def copy_(self, source: "Batch") -> None:
        """Overwrites a decode batch. Table entries past the source's are stale, and never read."""
        for name, tensor in vars(self).items():
            if name == "block_table":
                tensor = tensor[:, : source.block_table.shape[1]]
            if isinstance(tensor, Tensor):
                tensor.copy_(getattr(source, name))


def uses_adapters(chunks: list[Chunk]) -> bool:
    return any(sequence.adapter >= 0 for sequence, _ in chunks)


def make_batch(chunks: list[Chunk], device: torch.device, padding: int = 0) -> Batch:
    """Each of `padding` more sequences has a slot of -1 and a length of 0, so it neither writes nor
    reads the cache."""

    def column(values: list[int] | list[float], dtype: torch.dtype, fill: int = 0) -> Tensor:
        return torch.tensor([*values, *[fill] * padding], dtype=dtype, device=device)

    sequences = [chunk.sequence for chunk in chunks]
    requests = [sequence.request for sequence in sequences]
    places = [(sequence, position) for sequence, positions in chunks for position in positions]
    slots = [s.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for s, p in places]
    tables = [sequence.pages for sequence in sequences] + [[0]] * padding
    width = max(map(len, tables))
    tables = [pages + [0] * (width - len(pages)) for pages in tables]
    batch = Batch(
        tokens=column([sequence.tokens[position] for sequence, position in places], int64),
        positions=column([position for _, position in places], int64),
        slots=column(slots, int64, fill=-1),
        block_table=torch.tensor(tables, dtype=int32, device=device),
        seq_lens=column([chunk.positions.stop for chunk in chunks], int32),
        temperature=column([request.temperature for request in requests], float32),
        top_k=column([request.top_k for request in requests], int32),
        top_p=column([request.top_p for request in requests], float32, fill=1),
        min_p=column([request.min_p for request in requests], float32),
        # A token's random noise depends on these alone, and not on the step or the batch.
        seeds=column([request.seed for request in requests], int64),
        offsets=column([len(request.output) for request in requests], int64),
    )
    if uses_adapters(chunks):
        batch.adapters = column([sequence.adapter for sequence in sequences], int32, fill=-1)
    if len(places) > len(chunks):
        lengths = [len(chunk.positions) for chunk in chunks] + [1] * padding
        batch.query_lens = torch.tensor(lengths, dtype=int32, device=device)
        batch.query_starts = torch.tensor([0, *accumulate(lengths)], dtype=int32, device=device)
        batch.max_query_len = max(lengths)
    return batch
