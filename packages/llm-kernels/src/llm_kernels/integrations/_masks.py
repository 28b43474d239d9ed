"""Reads transformers' dense caches as pages, and its masks as block tables."""

from typing import NamedTuple

import torch
from torch import Tensor, int32


class Layout(NamedTuple):
    """Which keys each query sees, in the terms of `paged_attention`."""

    block_table: Tensor
    seq_lens: Tensor
    query_starts: Tensor | None
    window: int | None = None
    blind: Tensor | None = None  # `[batch or 1, queries]`: those that see no key, if any


def rows_apart(cache: Tensor) -> int | None:
    """How far apart the sequences of `[batch, heads, length, size]` lie, if in whole rows."""
    (batch, _, length, _), (outer, _, row, inner) = cache.shape, cache.stride()
    if inner != 1 or row == 0:
        return None
    return length if batch == 1 else None if outer % row else outer // row


def dense(cache: Tensor) -> Tensor:
    """Contiguous, with the usual strides even in dimensions of size 1."""
    _, heads, length, size = cache.shape
    strides = heads * length * size, length * size, size, 1
    return cache.contiguous().as_strided(cache.shape, strides)


def as_pages(cache: Tensor, apart: int) -> Tensor:
    """A view in which each row is a page, so that a table can hide any key. The pages between two
    sequences overlap other heads, and no table names them."""
    (batch, heads, length, size), (_, head, row, _) = cache.shape, cache.stride()
    return cache.as_strided(((batch - 1) * apart + length, 1, heads, size), (row, row, head, 1))


def whole(batch: int, queries: int, length: int, device: torch.device) -> Layout:
    """With no mask, each sequence is one page. Several queries are its first positions."""
    table = torch.arange(batch, dtype=int32, device=device)[:, None]
    lengths = torch.full((batch,), length if queries == 1 else queries, dtype=int32, device=device)
    return Layout(table, lengths, _starts(batch, queries, device))


def masked(mask: Tensor, batch: int, apart: int, window: int | None) -> Layout | None:
    """For a mask `[batch or 1, 1, queries, keys]` that is boolean, or adds 0 to the keys it shows.

    One query may see any keys, and nothing waits for the device. For several the mask is read, and
    the result is None unless it is causal, with this window and with keys hidden from all queries.
    """
    shown = (mask if mask.dtype == torch.bool else mask == 0)[:, 0]
    _, queries, length = shown.shape
    places = torch.arange(length, dtype=int32, device=mask.device)
    keys = shown[:, 0] if queries == 1 else shown.any(1)
    ends = (keys * (places + 1)).amax(1)
    blind = None
    if queries == 1:
        window = None
    else:
        # The last query's own key is the last of all, except in a cache with room to spare.
        end = length if length == queries else int(ends.max())
        band = shown.new_ones(queries, length).tril_(end - queries)
        if window is not None:
            band.triu_(end - queries - window + 1)
        if not torch.equal(shown, keys[:, None] & band):
            return None
        ends, sees = torch.full_like(ends, end), shown.any(2)
        blind = None if sees.all() else ~sees
    # A table starts after the left padding, which then costs nothing.
    firsts = torch.where(keys, places, ends[:, None]).amin(1)
    rows = (firsts[:, None] + places).clamp_(max=length - 1)
    origins = torch.arange(batch, dtype=int32, device=mask.device)[:, None] * apart
    table = torch.where(keys.gather(1, rows.long()), origins + rows, -1)
    lengths = (ends - firsts).expand(batch)
    return Layout(table, lengths, _starts(batch, queries, mask.device), window, blind)


def _starts(batch: int, queries: int, device: torch.device) -> Tensor | None:
    if queries == 1:
        return None
    return torch.arange(0, (batch + 1) * queries, queries, dtype=int32, device=device)
