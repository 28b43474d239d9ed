"""Rotary embedding in place."""

import torch
from torch import Tensor

from .base import TOKENS, Workload, compiled


def _rotate(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, table: Tensor, neox: bool
) -> tuple[Tensor, ...]:
    cos, sin = table[positions, None].float().chunk(2, dim=-1)

    def turn(heads: Tensor) -> Tensor:
        shape, axis = ((2, head_size // 2), -2) if neox else ((head_size // 2, 2), -1)
        x, y = heads.unflatten(1, (-1, *shape)).unbind(axis)
        return torch.stack([x * cos - y * sin, y * cos + x * sin], axis).flatten(1).to(heads.dtype)

    return turn(query), turn(key)


class Rotary(Workload):
    name = "rotary_embedding"
    fields = "tokens, heads, key_heads, head_size, is_neox"
    fixed = dict(rows=8192)
    index_type = torch.int64
    shapes = tuple((tokens, 32, 8, 128, True) for tokens in TOKENS)
    odd_shapes = ((7, 64, 8, 64, True), (200, 28, 4, 128, True), (3000, 12, 2, 128, False))

    def adapt(self) -> None:
        self.call |= {name: self.call[name].flatten(1).contiguous() for name in ("query", "key")}
        self.arguments = tuple(self.call.values())[:6]

    def vllm(self) -> None:
        torch.ops._C.rotary_embedding(*self.arguments)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.rotary_embedding(*self.arguments)

    def compiled(self) -> None:
        """Out of place, which spares it a copy."""
        self.query, self.key = compiled(_rotate)(*self.arguments)
