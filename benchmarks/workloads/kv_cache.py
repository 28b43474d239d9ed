"""The norms of query and key, their rotation and the cache write."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from kernels_common._examples import Arguments

from .base import Workload

_POSITIONS, _PAGES, _PAGE = 8192, 1024, 16


class NormRotaryCache(Workload):
    name = "norm_rotary_cache"
    fields = "tokens, heads, kv_heads, size"
    index_type = torch.int64
    shapes = tuple((tokens, 32, 8, 128) for tokens in (1, 32, 4096))
    odd_shapes = ()
    small_results = True

    def build(self, tokens: int, options: Arguments) -> Arguments:
        data, (heads, kv_heads, size) = self.data, options.values()
        self.counts = heads, kv_heads, kv_heads
        self.qkv = data.normal(tokens, sum(self.counts) * size, std=0.1)
        query, key, value = self.qkv.view(tokens, -1, size).split(self.counts, 1)
        key_cache, value_cache = data.normal(2, _PAGES, _PAGE, kv_heads, size, std=0.1)
        q_weight, k_weight = data.normal(2, size, std=0.1)
        self.one = torch.ones(1, device=data.device)
        return self.op.example(data, 0, quantised=False) | dict(
            positions=data.integers(0, _POSITIONS, tokens),
            query=query,
            key=key,
            value=value,
            cos_sin_cache=data.normal(_POSITIONS, size, std=0.1),
            key_cache=key_cache,
            value_cache=value_cache,
            slots=data.permutation(_PAGES * _PAGE)[:tokens],
            q_weight=q_weight,
            k_weight=k_weight,
            eps=1e-6,
            weight_offset=0.0,
        )

    def result(self) -> Sequence[Tensor]:
        written = (cache.flatten(0, 1)[self.slots] for cache in (self.key_cache, self.value_cache))
        return [output.float().flatten() for output in (self.query, *written)]

    def vllm(self) -> None:
        torch.ops._C.fused_qk_norm_rope(
            *(self.qkv, *self.counts, self.key.size(2), self.eps, self.q_weight, self.k_weight),
            *(self.cos_sin_cache, True, self.positions, -1),
        )
        torch.ops._C_cache_ops.reshape_and_cache_flash(
            *(self.key, self.value, self.key_cache, self.value_cache, self.slots),
            *("auto", self.one, self.one),
        )

    @cached_property
    def copies(self) -> list[Tensor]:
        tokens, _, size = self.key.shape
        return [self.data.output(tokens, heads * size) for heads in self.counts]

    def vllm_fused(self) -> None:
        """Out of place: it returns query, key and value."""
        size = self.key.size(2)
        torch.ops._C.fused_qknorm_rope_cache(
            *(*self.copies, self.qkv, self.q_weight, self.k_weight),
            *(*self.cos_sin_cache.chunk(2, -1), self.positions, self.slots),
            *(self.key_cache, self.value_cache, size, *self.counts[:2], size // 2, self.eps),
            *(0.0, "auto", 1.0, None, None),
        )
        self.query = self.copies[0]
