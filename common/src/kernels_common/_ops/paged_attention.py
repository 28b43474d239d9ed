"""Attention over a paged KV cache, for any mix of decodes and prefill chunks."""

import math
from typing import Annotated, Any, Literal, TypedDict, overload

import torch
from torch import Tensor, float32
from typing_extensions import Unpack

from .._checks import INDICES, INT32_MAX, Arg, refuse_shape
from .._examples import Arguments, Data, Examples
from .._op import op
from .._paged import Tiles, gather
from .._signature import In, Must, Out, Scale, Values, finite, limit, within
from .._tolerance import Close
from . import fp8
from .kv_cache import KEY_CACHE, VALUE_CACHE, CacheScale, example_caches, scale_tensor

__all__ = ["paged_attention"]

MAX_HEAD_SIZE = 576
_NO_WINDOW = INT32_MAX
# The reference holds the scores of this many keys at a time.
_KEYS_AT_ONCE = 256


class _Options(TypedDict, total=False):
    max_query_len: int | None
    scale: float | None
    causal: bool
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    k_scale: Tensor | float | None
    v_scale: Tensor | float | None
    out: Tensor | None


@overload
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@overload
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    return_lse: bool,
    **options: Unpack[_Options],
) -> Any: ...


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    max_query_len: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns each query's attention over its sequence's keys, `[tokens, heads, value_size]`.

    Queries are the last positions of their sequence, so their own keys must be in the cache. One
    that sees no key, or belongs to no sequence, gives zeros.

    Args:
        query: `[tokens, heads, size]`. It may be a slice of a fused qkv tensor.
        key_cache: `[pages, page_size, kv_heads, size]`, in the dtype of `query` or in fp8.
            Each kv head serves `heads / kv_heads` consecutive heads.
        value_cache: `[pages, page_size, kv_heads, value_size]`. It may be a view of `key_cache`.
        block_table: `[sequences, max_pages]`: each sequence's pages. The keys of a page outside
            the cache, and keys past the table's width, are hidden.
        seq_lens: `[sequences]`: how many keys each has, those of its queries included.
        query_starts: `[sequences + 1]`: each sequence's first token, and the last one's end.
            With None, each sequence has one query.
        max_query_len: The most queries in a sequence. It is a hint: a wrong one costs only time.
        scale: Multiplies the scores. The default is `size ** -0.5`.
        causal: Hide the keys after a query's own position.
        window: A query sees only its own position and the `window - 1` before it.
        softcap: Replaces a score by `softcap * tanh(score / softcap)`, unless it is 0.
        sinks: `[heads]` of any float type: a logit that joins each softmax, and has no value.
        k_scale: As for `write_kv_cache`, like `v_scale`.
        return_lse: Also return the natural log of each softmax's sum, as fp32 `[tokens, heads]`.
        out: Where to write the result.

    >>> values = torch.tensor([2.0, 4.0, 9.0, torch.nan]).view(2, 2, 1, 1)
    >>> table, lengths, starts = torch.tensor([[0, 1]]), torch.tensor([3]), torch.tensor([0, 2])
    >>> paged_attention(torch.zeros(2, 1, 1), values, values, table, lengths, starts).tolist()
    [[[3.0]], [[5.0]]]
    """
    if query.dim() != 3:
        refuse_shape("paged_attention", "query", "[tokens, heads, size]", query)
    tokens, heads, size = query.shape
    if out is None:
        out = query.new_empty(tokens, heads, *value_cache.shape[-1:])
    lse = query.new_empty(tokens, heads, dtype=float32) if return_lse else None
    # A trace would be specialised to the hint's value.
    hint = 0 if max_query_len is None or torch.compiler.is_compiling() else max_query_len
    _paged_attention.call(
        *(out, lse, query, key_cache, value_cache, block_table, seq_lens, query_starts, sinks),
        scale_tensor(k_scale, query),
        scale_tensor(v_scale, query),
        max(size, 1) ** -0.5 if scale is None else scale,
        causal,
        _NO_WINDOW if window is None else window,
        softcap or 0.0,
        hint,
    )
    return out if lse is None else (out, lse)


def _example(
    data: Data,
    tokens: int,
    heads: int = 4,
    kv_heads: int = 2,
    head_size: int = 32,
    value_size: int = 0,
    page_size: int = 4,
    context: int = 40,
    batch: int = 0,
    decode: bool = False,
    quantised: bool = True,
    extras: bool = True,
    causal: bool = True,
) -> Arguments:
    """Up to `batch` sequences of `context` keys share the tokens, and have pages of their own.

    With no `batch`, sequences have a few queries each, any shorter length, and pages in common.
    """
    sequences = tokens if decode else min(tokens, batch) if batch else tokens // 4 + 12
    starts = torch.arange(sequences + 1, device=data.device) * tokens // max(sequences, 1)
    width = -(-context // page_size)
    if batch:
        pages = sequences * width
        table = data.permutation(pages).view(sequences, width)
        lengths = torch.full((sequences,), context, dtype=data.index_type, device=data.device)
    else:
        pages = 24
        table = data.integers(0, pages, sequences, width)
        lengths = data.integers(1, context + 1, sequences)
        starts[1:-1] = data.integers(0, tokens + 1, len(starts[1:-1])).sort().values
    shape, value_size = (pages, page_size, kv_heads, head_size), value_size or head_size
    return example_caches(data, *shape, value_size=value_size, quantised=quantised) | dict(
        out=data.output(tokens, heads, value_size),
        lse=data.output(tokens, heads, dtype=float32) if extras else None,
        query=data.normal(tokens, heads, head_size),
        block_table=table,
        seq_lens=lengths,
        query_starts=None if decode else starts.to(data.index_type),
        sinks=data.normal(heads, std=2.0, dtype=float32) if extras else None,
        scale=head_size**-0.5,
        causal=causal,
        window=19 if extras else _NO_WINDOW,
        softcap=3.0 if extras else 0.0,
        max_query_len=0,
    )


def _bytes(call: Arguments) -> int:
    row = sum(call[cache][:1, :1].nbytes for cache in ("key_cache", "value_cache"))
    return int(call["query"].nbytes + call["out"].nbytes + row * call["seq_lens"].sum())


def _check_table(table: Arg, sizes: dict[str, Any]) -> None:
    ids, lengths = table.tensor.long(), sizes["seq_lens"].tensor
    used = torch.arange(ids.shape[1], device=ids.device) * sizes["page_size"] < lengths[:, None]
    bad = used & ((ids < -1) | (ids >= sizes["pages"]))
    table.refuse_first(bad, f"be from -1 to {sizes['pages'] - 1}")


def _check_lengths(seq_lens: Arg, sizes: dict[str, Any]) -> None:
    seq_lens.expect_entries(0, min(sizes["max_pages"] * sizes["page_size"], INT32_MAX))


def _check_starts(query_starts: Arg, sizes: dict[str, Any]) -> None:
    tokens, starts = sizes["tokens"], query_starts.tensor.long()
    bad = starts != starts.clamp(0, tokens).cummax(0).values
    query_starts.refuse_first(bad, f"be from the entry before it, or 0, to {tokens}")


_LLAMA = dict(heads=32, kv_heads=8, head_size=128, page_size=16, context=512, batch=16)
_PLAIN = dict(quantised=False, extras=False)


@op(
    args="AttentionArgs",
    examples=Examples(
        _example,
        {"Llama-3-8B": _LLAMA | _PLAIN},
        {
            "decode": _PLAIN | dict(decode=True),
            "latent": _PLAIN | dict(kv_heads=1, value_size=24, causal=False),
        },
    ),
    # As if each query saw a full row of the table.
    flops="2 * tokens * heads * (size + value_size) * max_pages * page_size",
    bytes=_bytes,
    # Matrix units round the softmax's weights to the dtype.
    tolerance={"out": Close(ulps=1, atol_ulps=1), "lse": Close(atol=1e-4)},
)
def _paged_attention(
    out: Annotated[Tensor, Out("tokens, heads, value_size", "query")],
    lse: Annotated[Tensor, Out("tokens, heads", float32, "any")] | None,
    query: Annotated[Tensor, In("tokens, heads, size"), limit("size", 1, MAX_HEAD_SIZE)],
    key_cache: Annotated[
        Tensor,
        In(KEY_CACHE, ("query", *fp8.FMAX)),
        limit("page_size", 1, INT32_MAX),
        Must("divides(kv_heads, heads)", "have a head count that divides query's {heads}"),
    ],
    value_cache: Annotated[
        Tensor, In(VALUE_CACHE, "key_cache"), limit("value_size", 1, MAX_HEAD_SIZE)
    ],
    block_table: Annotated[
        Tensor,
        In("sequences, max_pages", INDICES, "any"),
        Must("sequences == tokens", "have a row for each of {tokens} tokens", "not query_starts"),
        Must(f"max_pages <= {INT32_MAX}", f"have at most {INT32_MAX} columns"),
        Values(_check_table),
    ],
    seq_lens: Annotated[Tensor, In("sequences", INDICES, "any"), Values(_check_lengths)],
    query_starts: Annotated[Tensor, In("sequences + 1", INDICES, "any"), Values(_check_starts)]
    | None,
    sinks: Annotated[Tensor, In("heads", strides="any")] | None,
    k_scale: CacheScale | None,
    v_scale: CacheScale | None,
    scale: Scale,
    causal: bool,
    window: Annotated[
        int,
        within(1, _NO_WINDOW),
        Must(f"(causal) | (it == {_NO_WINDOW})", "be None unless causal"),
    ],
    softcap: Annotated[float, finite(0)],
    max_query_len: Annotated[int, within(0, INT32_MAX)],
) -> None:
    if out.numel() == 0:
        return
    tiles = Tiles(len(query), block_table, seq_lens, query_starts)
    pages, page_size, kv_heads, _ = key_cache.shape
    # [tiles, kv_heads, queries of a tile, heads of a group, size]
    rows = query[tiles.tokens].unflatten(2, (kv_heads, -1)).transpose(1, 2).float().contiguous()
    factor = scale if k_scale is None else scale * k_scale.reshape(-1, 1, 1, 1)
    # The softmax is online: `peak` is the largest logit so far, and the sums are relative to it.
    peak = rows.new_full((*rows.shape[:-1], 1), torch.finfo(float32).min)
    total, result = torch.zeros_like(peak), rows.new_zeros(*rows.shape[:-1], out.shape[-1])
    if sinks is not None:
        logits = sinks.float().reshape(kv_heads, 1, -1, 1)
        peak = torch.maximum(peak, logits)
        total = (logits - peak).exp()

    capacity = tiles.table.shape[1] * page_size if pages else 0
    for first in range(0, capacity, _KEYS_AT_ONCE):
        keys = torch.arange(first, min(first + _KEYS_AT_ONCE, capacity), device=out.device)
        page = tiles.table[:, keys // page_size]
        seen = tiles.sees(keys, causal, window) & ((page >= 0) & (page < pages))[:, None]
        place = page.clamp(0, pages - 1), keys % page_size
        values = gather(value_cache, place).masked_fill_(~seen.any(1)[:, None, :, None], 0)
        with torch.autocast(out.device.type, enabled=False):
            scores = rows.flatten(2, 3) @ gather(key_cache, place).mT
            scores = scores.unflatten(2, rows.shape[2:4]).mul_(factor)
            if softcap:
                scores.div_(softcap).tanh_().mul_(softcap)
            scores.masked_fill_(~seen[:, None, :, None], -math.inf)
            earlier, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
            weights, decay = scores.sub_(peak).exp_(), (earlier - peak).exp_()
            total = total * decay + weights.sum(-1, keepdim=True)
            result.mul_(decay).add_((weights.flatten(2, 3) @ values).view(result.shape))

    result.div_(total.masked_fill(total == 0, 1))
    if v_scale is not None:
        result.mul_(v_scale.reshape(-1, 1, 1, 1))
    out.copy_(tiles.by_token(result.transpose(1, 2)).flatten(1, 2))
    if lse is not None:
        lse.copy_(tiles.by_token((peak + total.log()).transpose(1, 2)).flatten(1))
