"""FlashAttention's function for a KV cache, which it may first append to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, int32

from kernels_common._checks import refuse, refuse_shape
from kernels_common._ops.kv_cache import write_kv_cache
from kernels_common._ops.paged_attention import paged_attention

from ._attention import FP8, count_sequences, expect_dims, expect_indices, expect_table
from ._flash_append import expect_angles, new_tokens, rotated
from ._flash_options import (
    as_data,
    bound,
    either,
    expect_off,
    mask_options,
    scale_options,
    score_options,
    window_sides,
)
from ._flash_pages import cache_table, even_starts, locate, slots_of
from ._shared import expect_output

_OP = "flash_attn_with_kvcache"


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    **others: Any,
) -> Any:
    """Attention of `q`: `[batch, length, heads, size]`, or with `cu_seqlens_q` one of tokens.

    A cache is `[batch, capacity, kv_heads, size]`, or with a block table `[pages, page_size,
    kv_heads, size]`. It holds `cache_seqlens` keys of each sequence, by default as many as fit.
    `k` and `v` are first stored after those; one that does not fit is dropped. The rotary tables
    turn copies of `q` and `k`, at positions from `rotary_seqlens` or else `cache_seqlens` on.
    Without `causal` or a window, every query has the first of those positions.

    Returns the output. `return_softmax_lse` adds the lse, as `[batch, heads, length]` or
    `[heads, tokens]`.
    """
    expect_off(_OP, dict(others, cache_leftpad=cache_leftpad, alibi_slopes=alibi_slopes))
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        expect_dims(_OP, name, cache, "pages or batch, rows, kv_heads, size")
    if cu_seqlens_q is None:
        sequences, max_queries = expect_dims(_OP, "q", q, "batch, length, heads, size").shape[:2]
        query = as_data(q.flatten(0, 1))
        starts = None if max_queries == 1 else even_starts(sequences, max_queries, q.device)
    else:
        query, starts = as_data(expect_dims(_OP, "q", q, "tokens, heads, size")), cu_seqlens_q
        sequences = count_sequences(_OP, "cu_seqlens_q", starts, q)
        max_queries = bound(max_seqlen_q, len(q))
    block_table = either(_OP, "block_table and page_table", block_table, page_table)
    table = _table(k_cache, block_table, cache_batch_idx, sequences, q)
    capacity = table.shape[1] * k_cache.shape[1]
    lengths = _lengths(capacity if cache_seqlens is None else cache_seqlens, sequences, q)
    shape, sides = (*q.shape[:-1], v_cache.shape[-1]), window_sides(_OP, window_size)
    if out is not None:
        expect_output(_OP, "out", out, shape, [query.dtype], q)
    scales = scale_options(_OP, (q, k_cache, v_cache), (q_descale, k_descale, v_descale))
    options: dict[str, Any] = (
        mask_options(_OP, causal, sides, max_queries, capacity)
        | score_options(softmax_scale, softcap, sinks)
        | scales
        | dict(max_query_len=max_queries)
    )

    rotates = rotary_cos is not None or rotary_sin is not None
    appends = k is not None or v is not None or rotates
    if appends:
        key, value, new_starts = new_tokens(k, v, cu_seqlens_k_new, sequences, q)
        if cache_seqlens is None:
            refuse(_OP, "cache_seqlens", "be given with k and v", None)
        # With no tokens this only checks, so that a refusal comes before the caches are written.
        paged_attention(query[:0], k_cache, v_cache, table[:0], lengths[:0], **options)
        if rotates:
            angles = *expect_angles(rotary_cos, rotary_sin, q), rotary_interleaved
            expect_indices(_OP, "rotary_seqlens", rotary_seqlens, sequences, q)
            first = lengths if rotary_seqlens is None else rotary_seqlens
            step = 1 if causal or max(sides) >= 0 else 0
            query_starts = even_starts(sequences, 1, q.device) if starts is None else starts
            query = rotated(query, locate(query_starts, len(query), first, step)[1], *angles)
            key = rotated(key, locate(new_starts, len(key), first)[1], *angles)
        slots = slots_of(table, k_cache, *locate(new_starts, len(key), lengths))
        # New keys in fp8 are codes already.
        write_kv_cache(key, value, k_cache, v_cache, slots, **({} if q.dtype in FP8 else scales))
        lengths = lengths + (new_starts[1:] - new_starts[:-1])

    direct = out if cu_seqlens_q is not None and not appends else None
    tensors = query, k_cache, v_cache, table, lengths, starts
    results: Any = paged_attention(*tensors, **options, return_lse=return_softmax_lse, out=direct)
    result, lse = results if return_softmax_lse else (results, None)
    if out is None:
        out = result.view(shape)
    elif direct is None:
        out.copy_(result.view(shape))
    return out if lse is None else (out, lse.view(shape[:-1]).mT.contiguous())


def _table(
    cache: Tensor, block_table: Tensor | None, indices: Tensor | None, sequences: int, q: Tensor
) -> Tensor:
    expect_indices(_OP, "cache_batch_idx", indices, sequences, q)
    if block_table is not None:
        expect_table(_OP, block_table, sequences if indices is None else None, q)
    elif indices is None and len(cache) < sequences:
        refuse_shape(_OP, "k_cache", f"[{sequences} or more, capacity, kv_heads, size]", cache)
    return cache_table(block_table, indices, sequences, q.device)


def _lengths(cache_seqlens: int | Tensor, sequences: int, q: Tensor) -> Tensor:
    if isinstance(cache_seqlens, int):
        return torch.full((sequences,), cache_seqlens, dtype=int32, device=q.device)
    expect_indices(_OP, "cache_seqlens", cache_seqlens, sequences, q)
    return cache_seqlens
