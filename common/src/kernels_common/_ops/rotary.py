"""Rotary position embedding, in place, with one position a token or M-RoPE's three."""

from collections.abc import Sequence
from functools import partial, wraps
from typing import Annotated, Any

import torch
from torch import Tensor, float32

from .._checks import INDICES, INT32_MAX, refuse
from .._examples import Arguments, Data, Examples
from .._op import op
from .._signature import In, InOut, Must, entries, within
from .._tolerance import Close

__all__ = ["rotary_embedding"]


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
    *,
    offset: int = 0,
    inverse: bool = False,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
) -> None:
    """Rotates pairs of channels in each head of `query` and `key`, in place.

    Args:
        positions: `[tokens]` or `[batch, length]`. A position outside the cache leaves its token
            unchanged.
        query: The shape of `positions`, then `[heads * head_size]` or `[heads, head_size]`.
            It may be a slice of a fused qkv tensor.
        key: Likewise, with its own head count and strides; or None.
        head_size: Channels in a head.
        cos_sin_cache: `[max_positions, rotated]` of any float type: cosines, then sines.
        is_neox: Pair channel `i` with `i + rotated / 2`; else `2 * i` with `2 * i + 1`.
        offset: The first rotated channel of a head.
        inverse: Rotate the other way.
        mrope_section: For M-RoPE, how many pairs take a token's position in time, in height and in
            width. `positions` is then `[3, tokens]` or `[3, batch, length]`; `[tokens]` stands for
            three equal ones. One of the three outside the cache leaves the token unchanged.
        mrope_interleaved: The three take the pairs in turn, as in Qwen3-VL; else one after another.

    >>> quarter_turn = torch.tensor([[0.0, 1.0]])
    >>> query = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
    >>> rotary_embedding(torch.tensor([0]), query, None, 4, quarter_turn)
    >>> query
    tensor([[-2.,  1.,  3.,  4.]])
    """
    if mrope_section is None and not mrope_interleaved:
        _rotary_embedding.call(
            positions, query, key, head_size, cos_sin_cache, is_neox, offset, inverse
        )
        return
    if mrope_section is None or len(mrope_section) != 3:
        refuse("rotary_embedding", "mrope_section", "have three entries for M-RoPE", mrope_section)
    axes = positions.expand(3, -1) if positions.dim() == 1 else positions
    options = is_neox, offset, inverse, *mrope_section, mrope_interleaved
    _mrope.call(axes, query, key, head_size, cos_sin_cache, *options)


def example_cache(data: Data, rows: int, rotated: int, dtype: torch.dtype | None = None) -> Tensor:
    angles = data.normal(rows, rotated // 2, std=3.0, dtype=float32)
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype or data.dtype)


def _example(
    data: Data,
    tokens: int,
    heads: int = 2,
    key_heads: int = 1,
    head_size: int = 64,
    rotated: int = 0,
    is_neox: bool = True,
    batch: int = 0,
    rows: int = 100,
    cache_type: torch.dtype | None = None,
    interleaved: bool = False,
) -> Arguments:
    """Query and key are slices of one tensor. In a batch, their heads are flat."""
    outer = (batch, tokens) if batch else (tokens,)
    qkv = data.normal(*outer, heads + 2 * key_heads, head_size)
    query, key, _ = (
        part.flatten(-2) if batch else part for part in qkv.split([heads, key_heads, key_heads], -2)
    )
    pairs = (rotated or head_size) // 2
    cache = example_cache(data, rows, 2 * pairs, cache_type)
    tensors = dict(
        query=query, key=key, cos_sin_cache=cache, positions=data.integers(0, rows, *outer)
    )
    sections = dict(
        time_pairs=pairs - pairs // 3 - pairs // 5, height_pairs=pairs // 3, width_pairs=pairs // 5
    )
    options = dict(head_size=head_size, is_neox=is_neox, offset=0, inverse=False)
    return tensors | sections | options | dict(interleaved=interleaved)


@wraps(_example)
def _mrope_example(data: Data, tokens: int, **options: Any) -> Arguments:
    call = _example(data, tokens, **options)
    positions = data.integers(0, len(call["cos_sin_cache"]), 3, *call["positions"].shape)
    return call | dict(positions=positions)


def _bytes(call: Arguments) -> int:
    return sum(2 * call[name].nbytes for name in ("query", "key") if call[name] is not None)


_rotary = partial(
    op,
    flops="3 * query.numel() // head_size * rotated",
    tolerance={"query": Close(), "key": Close()},
    bytes=_bytes,
    public_name="rotary_embedding",
)
_GPTJ = {"gptj": dict(is_neox=False, batch=2, cache_type=float32)}

Query = Annotated[Tensor, InOut("..., heads * head_size | ..., heads, head_size")]
Key = Annotated[Tensor, InOut("..., key_heads * head_size | ..., key_heads, head_size", "query")]
HeadSize = Annotated[int, within(1, INT32_MAX)]
Cache = Annotated[
    Tensor,
    In("rows, rotated"),
    Must(
        "(rotated % 2 == 0) & (rotated <= head_size)",
        "have an even width of at most head_size ({head_size})",
    ),
]
Offset = Annotated[int, within(0, "head_size - cos_sin_cache.size(1)")]
Section = Annotated[int, within(0, INT32_MAX, name="mrope_section")]


@_rotary(
    args="RotaryArgs",
    examples=Examples(
        _example, {"Llama-3-8B": dict(heads=32, key_heads=8, head_size=128, rows=8192)}, _GPTJ
    ),
)
def _rotary_embedding(
    positions: Annotated[Tensor, In("...", INDICES, "any", dims=(1, 2)), entries(0, "rows")],
    query: Query,
    key: Key | None,
    head_size: HeadSize,
    cos_sin_cache: Cache,
    is_neox: bool,
    offset: Offset,
    inverse: bool,
) -> None:
    if cos_sin_cache.numel() == 0:
        return
    rows = positions.long().clamp(0, len(cos_sin_cache) - 1)
    known = (rows == positions)[..., None, None]
    cos, sin = cos_sin_cache[rows].float().unsqueeze(-2).chunk(2, dim=-1)
    if inverse:
        sin = -sin
    for heads in (query, key):
        if heads is None or heads.numel() == 0:
            continue
        window = heads.view(*positions.shape, -1, head_size).narrow(-1, offset, 2 * cos.shape[-1])
        first, second = window.chunk(2, -1) if is_neox else (window[..., ::2], window[..., 1::2])
        x, y = first.float(), second.float()
        for half, turned in ((first, x * cos - y * sin), (second, y * cos + x * sin)):
            half.copy_(torch.where(known, turned.to(half.dtype), half))


@_rotary(
    args="MropeArgs",
    examples=Examples(
        _mrope_example,
        {"Qwen2.5-VL-7B": dict(heads=28, key_heads=4, head_size=128, rows=8192)},
        _GPTJ | {"interleaved": dict(interleaved=True)},
    ),
)
def _mrope(
    positions: Annotated[Tensor, In("3, ...", INDICES, "any", dims=(2, 3)), entries(0, "rows")],
    query: Query,
    key: Key | None,
    head_size: HeadSize,
    cos_sin_cache: Cache,
    is_neox: bool,
    offset: Offset,
    inverse: bool,
    time_pairs: Section,
    height_pairs: Section,
    width_pairs: Annotated[
        Section,
        Must(
            "2 * (time_pairs + height_pairs + it) == rotated",
            "add up to half the width of cos_sin_cache ({rotated // 2})",
            got="[{time_pairs}, {height_pairs}, {it}]",
            name="mrope_section",
        ),
    ],
    interleaved: bool,
) -> None:
    if cos_sin_cache.numel() == 0:
        return
    pair = torch.arange(cos_sin_cache.shape[1] // 2, device=positions.device)
    if interleaved:
        height = (pair % 3 == 1) & (pair // 3 < height_pairs)
        width = (pair % 3 == 2) & (pair // 3 < width_pairs)
    else:
        height, width = pair >= time_pairs, pair >= time_pairs + height_pairs
    # Each token gets a row of a cache of its own.
    rows = positions.long().clamp(0, len(cos_sin_cache) - 1)
    by_time, by_height, by_width = cos_sin_cache[rows].flatten(1, -2)
    own = torch.where(width.repeat(2), by_width, torch.where(height.repeat(2), by_height, by_time))
    token = torch.arange(len(own), device=rows.device).view(rows.shape[1:])
    token = token.masked_fill((rows != positions).any(0), -1)
    _rotary_embedding.reference(token, query, key, head_size, own, is_neox, offset, inverse)
