"""SGLang's rotary embedding, with its store to the KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kernels_common._checks import FLOATS, INDICES, refuse, refuse_shape

from .. import _ops
from ._shared import expect, expect_output

_OP = "apply_rope_with_cos_sin_cache_inplace"


@dataclass
class FusedSetKVBufferArg:
    """Values as large as the keys, two caches `[slots, ...]`, and the slot of each token."""

    value: Tensor
    k_buffer: Tensor
    v_buffer: Tensor
    cache_loc: Tensor


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """As `llm_kernels.rotary_embedding`. Returns `query` and `key`."""
    _ops.rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox, 0, False)
    return query, key


def apply_rope_with_cos_sin_cache_inplace(
    q: Tensor,
    k: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    is_neox: bool,
    rope_dim: int = 0,
    fused_args: FusedSetKVBufferArg | None = None,
) -> None:
    """Rotates `[tokens, heads, head_size]` in place. `rope_dim` is 0 or the cache's width.

    With `fused_args`, the rotated keys and the values are then stored in their caches, but for
    those whose slot is out of range.
    """
    shape = q.shape
    if len(shape) != 3:
        refuse_shape(_OP, "q", "[tokens, heads, head_size]", q)
    if rope_dim and cos_sin_cache.shape[-1:] != (rope_dim,):
        expected = f"be 0 or the width of cos_sin_cache {list(cos_sin_cache.shape)}"
        refuse(_OP, "rope_dim", expected, rope_dim)
    if fused_args is not None:
        _expect_caches(k, fused_args)
    if k is None or k.dtype == q.dtype:
        _ops.rotary_embedding(positions, q, k, shape[2], cos_sin_cache, is_neox, 0, False)
    else:  # a copy first, so that either refusal comes before any write
        expect_output(_OP, "k", k, k.shape, FLOATS, q)
        rotated = k.clone()
        for heads in (rotated, q):
            options = shape[2], cos_sin_cache, is_neox, 0, False
            _ops.rotary_embedding(positions, heads, None, *options)
        k.copy_(rotated)
    if fused_args is not None:
        _store(fused_args.k_buffer, fused_args.cache_loc, k)
        _store(fused_args.v_buffer, fused_args.cache_loc, fused_args.value)


def _expect_caches(k: Tensor, store: FusedSetKVBufferArg) -> None:
    for field in ("value", "k_buffer", "v_buffer", "cache_loc"):
        if not isinstance(getattr(store, field, None), Tensor):
            refuse(_OP, "fused_args", f"have the tensor {field}", type(store).__name__)
    if k.dim() != 3:
        refuse_shape(_OP, "k", "[tokens, heads, head_size]", k)
    tokens, heads, size = k.shape

    def shape_of(tensor: Tensor, rows: int) -> tuple[int, ...]:
        return (rows, heads, size) if tensor.dim() == 3 else (rows, heads * size)

    expect(_OP, "fused_args.value", store.value, shape_of(store.value, tokens), [k.dtype], k)
    expect(_OP, "fused_args.cache_loc", store.cache_loc, [tokens], INDICES, k)
    for name, cache in (("k_buffer", store.k_buffer), ("v_buffer", store.v_buffer)):
        slots = cache.shape[0] if cache.dim() else 0
        expect_output(_OP, f"fused_args.{name}", cache, shape_of(cache, slots), [k.dtype], k)


def _store(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    """Dropping a token would need a wait. One with no slot repeats the write of one that has."""
    tokens = slots.shape[0]
    if tokens == 0 or cache.shape[0] == 0:
        return
    valid = (slots >= 0) & (slots < cache.shape[0])
    source = torch.where(valid, torch.arange(tokens, device=slots.device), valid.int().argmax())
    # If no token has a slot, slot 0 gets what it holds.
    some = valid.any()
    rows = torch.where(some, values.reshape(tokens, *cache.shape[1:])[source], cache[:1])
    cache.index_copy_(0, torch.where(some, slots[source], 0).long(), rows)
