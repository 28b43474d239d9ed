"""A ragged batch and a paged cache in plain PyTorch, with shapes that depend on no value."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._checks import INT32_MAX
from ._fp8 import widen

_MAX_TILE_HEIGHT = 64


class Tiles:
    """Splits the queries into tiles of equal height, each within one sequence.

    Attributes:
        tokens: `[tiles, height]`. The rows that a sequence does not fill repeat some token.
        table: `[tiles, max_pages]`: the pages of each tile's sequence.
    """

    def __init__(
        self, tokens: int, block_table: Tensor, seq_lens: Tensor, query_starts: Tensor | None
    ) -> None:
        device, sequences = seq_lens.device, len(seq_lens)
        token = torch.arange(tokens, device=device)
        table, lengths = block_table.long(), seq_lens.long().clamp(0, INT32_MAX)
        if query_starts is None:
            self.tokens, self.table, self._lengths = token[:, None], table, lengths
            self._positions, self._place = lengths[:, None] - 1, token
            return
        if sequences == 0:
            table = table.new_zeros(0, 0)
        # The tokens before the first sequence and after the last make two more, with no keys.
        starts = query_starts.long().clamp(0, tokens).cummax(0).values
        starts, ends = pad(starts, (1, 0)), pad(starts, (0, 1), value=tokens)
        table, lengths = pad(table, (0, 0, 1, 1)), pad(lengths, (1, 1))

        height = min(-(-tokens // max(sequences, 1)), _MAX_TILE_HEIGHT)
        counts = (ends - starts + height - 1) // height
        end_tiles = counts.cumsum(0)
        first_tiles = end_tiles - counts
        tile = torch.arange(sequences + 2 + tokens // height, device=device)
        owner = torch.searchsorted(end_tiles, tile, right=True).clamp_(max=sequences + 1)
        first_tokens = starts[owner] + (tile - first_tiles[owner]) * height
        rows = first_tokens[:, None] + torch.arange(height, device=device)
        self.tokens, self.table = rows.clamp(max=tokens - 1), table[owner]
        self._lengths = lengths[owner]
        self._positions = rows + (lengths - ends)[owner, None]
        owner = torch.searchsorted(ends, token, right=True)
        self._place = first_tiles[owner] * height + token - starts[owner]

    def sees(self, keys: Tensor, causal: bool, window: int) -> Tensor:
        """`[tiles, height, keys]`: whether each query sees the keys at these positions."""
        behind = self._positions[..., None] - keys
        seen = (keys < self._lengths[:, None, None]).expand(behind.shape)
        return seen & (behind >= 0) & (behind < window) if causal else seen

    def by_token(self, rows: Tensor) -> Tensor:
        """From `[tiles, height, ...]` to `[tokens, ...]`."""
        return rows.flatten(0, 1)[self._place]


def gather(cache: Tensor, place: tuple[Tensor, Tensor]) -> Tensor:
    """The rows at `[tiles, keys]` pages and rows, as fp32 `[tiles, kv_heads, keys, size]`."""
    if cache.itemsize > 1:
        return cache[place].float().transpose(1, 2)
    return widen(cache.view(torch.int8)[place], cache.dtype).transpose(1, 2)
