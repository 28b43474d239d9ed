"""Rotary embedding in place."""

from functools import cache

import torch
from torch import Tensor

import llm_kernels as K
from kernels_common import OPS

from .base import TOKENS, Workload, compiled, integers, normal, size_of

_POSITIONS = 8192


@cache
def _cache(head_size: int) -> Tensor:
    frequencies = 1e4 ** -torch.arange(0, 1, 2 / head_size, device="cuda")
    angles = torch.arange(_POSITIONS, device="cuda")[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1).bfloat16()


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
    fields = "tokens, query heads, key heads, head size, NeoX"
    shapes = tuple((tokens, 32, 8, 128, True) for tokens in TOKENS)
    odd_shapes = ((7, 64, 8, 64, True), (200, 28, 4, 128, True), (3000, 12, 2, 128, False))
    tolerance = 1e-3

    def __init__(self, tokens: int, heads: int, key_heads: int, head_size: int, neox: bool) -> None:
        positions = integers(_POSITIONS, tokens, dtype=torch.int64)
        query, key = normal(tokens, heads * head_size), normal(tokens, key_heads * head_size)
        self.arguments = positions, query, key, head_size, _cache(head_size), neox
        self.rotated: tuple[Tensor, ...] = query, key

    def ours(self) -> None:
        K.rotary_embedding(*self.arguments)

    def vllm(self) -> None:
        torch.ops._C.rotary_embedding(*self.arguments)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.rotary_embedding(*self.arguments)

    def compiled(self) -> None:
        """Out of place, which spares it a copy."""
        self.rotated = compiled(_rotate)(*self.arguments)

    def reference(self) -> None:
        OPS["rotary_embedding"].reference(*self.arguments, 0, False)

    def result(self) -> tuple[Tensor, ...]:
        return self.rotated

    def moved(self) -> int:
        return 2 * size_of(*self.rotated)
