"""Rotary position embedding, in place."""

import torch
from torch import Tensor

from ._checks import FLOATS, INDICES, INT32_MAX, Arg, expect_range, holds
from ._op import Op


def _check_heads(heads: Arg, positions: Arg, head_size: int) -> None:
    lead = len(positions.shape)
    fits = len(heads.shape) in (lead + 1, lead + 2)
    if fits:
        last = heads.shape[-1]
        fits = last % head_size == 0 if len(heads.shape) == lead + 1 else last == head_size
        for got, size in zip(heads.shape, positions.shape, strict=False):
            fits &= got == size
    if not holds(fits):
        tokens = ", ".join(map(str, positions.shape))
        heads.refuse_shape(
            f"have shape [{tokens}, heads * {head_size}] or [{tokens}, heads, {head_size}]"
        )
    heads.expect_rows()


def _check(
    positions: Arg,
    query: Arg,
    key: Arg | None,
    head_size: int,
    cache: Arg,
    is_neox: bool,
    offset: int,
    inverse: bool,
) -> None:
    positions.expect_dtype(*INDICES)
    positions.expect_dims(1, 2, "[tokens] or [batch, length]")
    expect_range(query.op, "head_size", head_size, 1, INT32_MAX)
    query.expect_dtype(*FLOATS)
    _check_heads(query, positions, head_size)
    if key:
        key.expect_dtype_of(query)
        _check_heads(key, positions, head_size)
    cache.expect_dtype(*FLOATS)
    cache.expect_dims(2, 2, "[positions, rotated channels]")
    rotated = cache.shape[1]
    if not holds((rotated % 2 == 0) & (rotated <= head_size)):
        cache.refuse_shape(f"have an even width of at most head_size ({head_size})")
    cache.expect_rows()
    expect_range(query.op, "offset", offset, 0, head_size - rotated)


def _check_indices(
    positions: Arg, query: Arg, key: Arg | None, head_size: int, cache: Arg, *options: object
) -> None:
    positions.expect_entries(0, cache.shape[0] - 1)


def _reference(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cache: Tensor,
    is_neox: bool,
    offset: int,
    inverse: bool,
) -> None:
    if cache.numel() == 0:
        return
    rows = positions.long().clamp(0, len(cache) - 1)
    known = (rows == positions)[..., None, None]
    cos, sin = cache[rows].float().unsqueeze(-2).chunk(2, dim=-1)
    if inverse:
        sin = -sin
    for heads in (query, key):
        if heads is None or heads.numel() == 0:
            continue
        window = heads.view(*positions.shape, -1, head_size).narrow(-1, offset, cache.shape[1])
        first, second = window.chunk(2, -1) if is_neox else (window[..., ::2], window[..., 1::2])
        x, y = first.float(), second.float()
        for half, turned in ((first, x * cos - y * sin), (second, y * cos + x * sin)):
            half.copy_(torch.where(known, turned.to(half.dtype), half))


Op(
    "rotary_embedding",
    "Tensor positions, Tensor(a!) query, Tensor(b!)? key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox, int offset, bool inverse",
    check=_check,
    check_indices=_check_indices,
    reference=_reference,
)
