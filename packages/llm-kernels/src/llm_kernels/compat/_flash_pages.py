"""FlashAttention's ways to hold keys, each as a block table. All is computed on the device."""

import torch
from torch import Tensor


def packed_table(cu_seqlens: Tensor, width: int) -> Tensor:
    """For sequences that lie end to end, where each key is a page."""
    offsets = torch.arange(width, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return cu_seqlens[:-1, None] + offsets


def cache_table(
    block_table: Tensor | None, cache_batch_idx: Tensor | None, sequences: int, device: torch.device
) -> Tensor:
    """Without a block table, each row of the cache's batch is one long page."""
    if block_table is not None:
        return block_table if cache_batch_idx is None else _rows(block_table, cache_batch_idx)
    if cache_batch_idx is None:
        cache_batch_idx = torch.arange(sequences, dtype=torch.int32, device=device)
    return cache_batch_idx[:, None]


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    """An index out of range gets a row with no page."""
    if len(table) == 0:
        return table.new_full((len(indices), table.shape[1]), -1)
    rows = indices.long().clamp(0, len(table) - 1)
    return table[rows].masked_fill((rows != indices)[:, None], -1)


def even_starts(sequences: int, length: int, device: torch.device) -> Tensor:
    """The cumulative lengths of sequences that are all as long."""
    return torch.arange(sequences + 1, dtype=torch.int32, device=device) * length


def locate(starts: Tensor, tokens: int, first: Tensor, step: int = 1) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its position, which counts from `first[sequence]` by `step`.

    A token of no sequence has the position -1.
    """
    token, starts = torch.arange(tokens, device=starts.device), starts.long().contiguous()
    if len(first) == 0:
        return torch.zeros_like(token), torch.full_like(token, -1)
    found = torch.searchsorted(starts, token, right=True) - 1
    sequence = found.clamp(0, len(first) - 1)
    position = first[sequence] + (token - starts[sequence]) * step
    return sequence, position.masked_fill(found != sequence, -1)


def slots_of(table: Tensor, cache: Tensor, sequence: Tensor, position: Tensor) -> Tensor:
    """Where these positions lie in the cache, or -1 where the table has no page for one."""
    pages, page_size = cache.shape[:2]
    capacity = table.shape[1] * page_size
    if capacity == 0 or len(table) == 0:
        return torch.full_like(position, -1)
    held = position.clamp(0, capacity - 1)
    page = table[sequence, held // page_size].long()
    valid = (held == position) & (page >= 0) & (page < pages)
    return torch.where(valid, page * page_size + held % page_size, -1)
