"""Writes to the paged KV cache: alone, or behind the norm and the rotation of each head."""

from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor, contiguous_format, float32

from .._checks import INDICES, Arg
from .._examples import Arguments, Data, Examples
from .._op import Run, fusion
from .._signature import In, InOut, Must, Scale, Shares, Values, entries
from .._tolerance import Close, bits
from . import fp8, norm, rotary

__all__ = ["norm_rotary_cache", "write_kv_cache"]


def write_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Stores each token's key and value in the row of the caches that its slot names.

    Args:
        key: `[tokens, kv_heads, size]`. It may be a slice of a fused qkv tensor.
        value: `[tokens, kv_heads, value_size]`, likewise.
        key_cache: `[pages, page_size, kv_heads, size]`, in the dtype of `key` or in fp8.
        value_cache: `[pages, page_size, kv_heads, value_size]`, in the dtype of `key_cache`. It may
            be a view of that cache's first channels, which then get the value.
        slots: `[tokens]`, each `page * page_size + row`. One outside the cache is skipped. The
            others must differ, or their row holds a mixture.
        k_scale: For an fp8 cache, where a key is its code times this: a number, or an fp32 tensor
            with one element or one for each head. None stands for 1.
        v_scale: Likewise for the values.

    >>> keys, values = torch.zeros(2, 2, 2, 1, 1)
    >>> key = torch.tensor([[[1.0]], [[2.0]]])
    >>> write_kv_cache(key, -key, keys, values, torch.tensor([3, -1]))
    >>> keys.flatten().tolist(), values.flatten().tolist()
    ([0.0, 0.0, 0.0, 1.0], [0.0, 0.0, 0.0, -1.0])
    """
    scales = scale_tensor(k_scale, key), scale_tensor(v_scale, key)
    _write_kv_cache.call(key, value, key_cache, value_cache, slots, *scales)


def norm_rotary_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos_sin_cache: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    is_neox: bool = True,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """`rms_norm` of each head, `rotary_embedding` and `write_kv_cache`, with the same bits.

    Args:
        positions: `[tokens]`. A position outside `cos_sin_cache` leaves its token unrotated.
        query: `[tokens, heads, size]`, which is updated in place.
        key: `[tokens, kv_heads, size]`. It is left as it is: its result goes to the cache alone.
        value: As for `write_kv_cache`, like the caches, `slots` and the scales.
        cos_sin_cache: As for `rotary_embedding`, like `is_neox`.
        q_weight: `[size]`, in the dtype of `query` or in fp32. With None, queries get no norm.
        k_weight: Likewise for the keys.
        eps: As for `rms_norm`, like `weight_offset`.

    >>> query, key, value = torch.tensor([[[2.0, 2.0], [1.0, 2.0], [5.0, 6.0]]]).split(1, dim=1)
    >>> quarter_turn, first = torch.tensor([[0.0, 1.0]]), torch.tensor([0])
    >>> caches = torch.zeros(2, 1, 1, 1, 2)
    >>> norm_rotary_cache(
    ...     first, query, key, value, quarter_turn, *caches, first, q_weight=torch.ones(2), eps=0
    ... )
    >>> query.flatten().tolist(), caches.flatten().tolist()
    ([-1.0, 1.0], [-2.0, 1.0, 5.0, 6.0])
    """
    tensors = positions, query, key, value, cos_sin_cache, key_cache, value_cache, slots
    scales = scale_tensor(k_scale, key), scale_tensor(v_scale, key)
    _norm_rotary_cache.call(*tensors, q_weight, k_weight, *scales, eps, weight_offset, is_neox)


def scale_tensor(scale: Tensor | float | None, like: Tensor) -> Tensor | None:
    if isinstance(scale, (int, float)):
        return like.new_full((1,), scale, dtype=float32)
    return scale


def example_caches(data: Data, *shape: int, value_size: int, quantised: bool) -> Arguments:
    """Full caches, whose values are of about unit size. `shape` is that of the keys."""

    def cache(*shape: int) -> Tensor:
        if not quantised:
            return data.normal(*shape)
        # Made as bytes, since not every device can cast to fp8.
        magnitudes = data.integers(0x50, 0x70, *shape, dtype=torch.uint8)
        return (magnitudes | data.integers(0, 2, *shape, dtype=torch.uint8) << 7).view(data.fp8)

    def scale(count: int) -> Tensor | None:
        return 0.015 + data.normal(count, std=0.01, dtype=float32).abs() if quantised else None

    caches = dict(key_cache=cache(*shape), value_cache=cache(*shape[:-1], value_size))
    return caches | dict(k_scale=scale(shape[2]), v_scale=scale(1))


def _example(
    data: Data,
    tokens: int,
    heads: int = 4,
    kv_heads: int = 2,
    head_size: int = 32,
    page_size: int = 4,
    quantised: bool = True,
    ragged: bool = True,
    normed: bool = True,
    is_neox: bool = True,
    rotated: int = 0,
    rows: int = 100,
) -> Arguments:
    """A ragged batch has some tokens with no slot."""
    qkv = data.normal(tokens, heads + 2 * kv_heads, head_size)
    query, key, value = qkv.split([heads, kv_heads, kv_heads], 1)
    pages = tokens // page_size + 10
    shape = pages, page_size, kv_heads, head_size
    slots = data.permutation(pages * page_size)[:tokens]
    if ragged:
        slots[1::8] = -1
    weights = (1 + data.normal(head_size, std=0.3) if normed else None for _ in range(2))
    return (
        example_caches(data, *shape, value_size=head_size, quantised=quantised)
        | dict(query=query, key=key, value=value, slots=slots)
        | dict(zip(("q_weight", "k_weight"), weights, strict=True), eps=2.0, weight_offset=0.25)
        | dict(cos_sin_cache=rotary.example_cache(data, rows, rotated or head_size))
        | dict(positions=data.integers(0, rows, tokens), is_neox=is_neox)
    )


def _bytes(call: Arguments) -> int:
    stored = (call["key"].numel() + call["value"].numel()) * call["key_cache"].itemsize
    rotated = 2 * call["query"].nbytes if "query" in call else 0
    return int(call["key"].nbytes + call["value"].nbytes + stored + rotated)


def _check_slots(slots: Arg, sizes: dict[str, Any]) -> None:
    slots.expect_entries(-1, sizes["pages"] * sizes["page_size"] - 1)
    slots.expect_distinct()


_QWEN = dict(heads=32, kv_heads=8, head_size=128, page_size=16, rows=8192)
_MODELS = {"Qwen3-8B": _QWEN | dict(quantised=False, ragged=False)}
_writer = partial(fusion, bytes=_bytes)

KEY_CACHE, VALUE_CACHE = (f"pages, page_size, kv_heads, {size}" for size in ("size", "value_size"))
Key = Annotated[Tensor, In("tokens, kv_heads, size")]
Value = Annotated[Tensor, In("tokens, kv_heads, value_size", "key")]
KeyCache = Annotated[Tensor, InOut(KEY_CACHE, ("key", *fp8.FMAX))]
ValueCache = Annotated[Tensor, InOut(VALUE_CACHE, "key_cache"), Shares("it.may_begin(key_cache)")]
Slots = Annotated[Tensor, In("tokens", INDICES, "any"), Values(_check_slots, distinct=True)]
CacheScale = Annotated[
    Tensor,
    In("*", float32, "any"),
    Must(
        "(it.numel() == 1) | ((it.dim() == 1) & (it.numel() == kv_heads))",
        "have one element or shape [{kv_heads}]",
    ),
    Must(
        "key_cache.item_size() == 1",
        "be None unless the cache is in fp8",
        got="a cache of {key_cache.dtype()}",
    ),
]
HeadWeight = Annotated[Tensor, In("size", ("key", float32))]


def _store(run: Run, heads: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    if heads.numel() == 0 or cache.numel() == 0:
        return
    if cache.dtype in fp8.FMAX:
        flat = heads.flatten(1).contiguous()
        codes = torch.empty_like(flat, dtype=cache.dtype)
        scale = flat.new_ones(1, dtype=float32) if scale is None else scale
        run(fp8._fp8_quant_static, codes, flat, scale.reshape(1, -1))
        heads = codes.view(heads.shape)
    heads, cache, page_size = bits(heads), bits(cache), cache.shape[1]
    slots = slots.long()
    valid = (slots >= 0) & (slots < len(cache) * page_size)
    # Leaving a token out would wait for the device. So one with no slot repeats the write of one
    # that has a slot, and if none has, all write back what slot 0 holds.
    token = torch.arange(len(slots), device=slots.device)
    token = torch.where(valid, token, valid.int().argmax())
    valid = valid[token]
    slots = slots[token] * valid
    rows = torch.where(valid[:, None, None], heads[token], cache[0, 0])
    cache[slots // page_size, slots % page_size] = rows


@_writer(
    args="WriteKvArgs",
    examples=Examples(_example, _MODELS, {"plain": dict(quantised=False)}),
    flops="key.numel() + value.numel()",
)
def _write_kv_cache(
    run: Run,
    key: Key,
    value: Value,
    key_cache: KeyCache,
    value_cache: ValueCache,
    slots: Slots,
    k_scale: CacheScale | None,
    v_scale: CacheScale | None,
) -> None:
    _store(run, key, key_cache, slots, k_scale)
    _store(run, value, value_cache, slots, v_scale)


# A normalised value may differ by a rounding before it is rotated.
_ROUNDED_TWICE = Close(ulps=2, atol_ulps=4)


@_writer(
    args="NormRotaryCacheArgs",
    examples=Examples(
        _example, _MODELS, {"gptj": dict(quantised=False, normed=False, is_neox=False, rotated=8)}
    ),
    flops="7 * (query.numel() + key.numel())",
    tolerance={"query": _ROUNDED_TWICE, "key_cache": _ROUNDED_TWICE},
)
def _norm_rotary_cache(
    run: Run,
    positions: Annotated[Tensor, In("tokens", INDICES, "any"), entries(0, "rows")],
    query: Annotated[Tensor, InOut("tokens, heads, size", "key")],
    key: Key,
    value: Value,
    cos_sin_cache: Annotated[
        Tensor,
        In("rows, rotated"),
        Must("(rotated % 2 == 0) & (rotated <= size)", "have an even width of at most {size}"),
    ],
    key_cache: KeyCache,
    value_cache: ValueCache,
    slots: Slots,
    q_weight: HeadWeight | None,
    k_weight: HeadWeight | None,
    k_scale: CacheScale | None,
    v_scale: CacheScale | None,
    eps: norm.Eps,
    weight_offset: Scale,
    is_neox: bool,
) -> None:
    key = key.clone(memory_format=contiguous_format)
    for heads, weight in ((query, q_weight), (key, k_weight)):
        if weight is not None and (weight_offset or weight.dtype != heads.dtype):
            run(norm._offset_rms_norm, heads, heads, weight, eps, weight_offset)
        elif weight is not None:
            run(norm._rms_norm, heads, heads, weight, eps)
    if size := key.shape[-1]:
        run(rotary._rotary_embedding, positions, query, key, size, cos_sin_cache, is_neox, 0, False)
    run(_write_kv_cache, key, value, key_cache, value_cache, slots, k_scale, v_scale)
