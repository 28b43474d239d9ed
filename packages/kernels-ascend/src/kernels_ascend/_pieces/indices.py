"""Reads and writes index tensors as 32-bit words.

One compiled kernel so serves int32, uint32 and int64, and no vector holds int64, which the vector
unit cannot compare. A kernel takes the words, each stride in words, and `wide`: 1 for int64, whose
high word follows its low word, else 0.
"""

import torch
import triton.language as tl

from .._launch import piece, unused
from .tiles import load_row, load_strided, store_strided


def as_words(
    indices: torch.Tensor | None, like: torch.Tensor, dims: int = 1
) -> tuple[torch.Tensor | int, ...]:
    """A kernel's arguments for `indices`, which has `dims` dimensions if it is given."""
    if indices is None or indices.numel() == 0:
        return unused(like, torch.int32), *[0] * dims, 0
    words = indices.element_size() // 4
    strides = [stride * words for stride in indices.stride()]
    if indices.dtype != torch.int32:
        span = 1 + sum((n - 1) * s for n, s in zip(indices.shape, indices.stride(), strict=True))
        indices = indices.as_strided((span,), (1,)).view(torch.int32)
    return indices, *strides, words - 1


@piece
def load_index(word: tl.tensor, wide: tl.tensor) -> tl.tensor:
    """One index, as int64."""
    index = tl.load(word).to(tl.int64)
    if wide:
        index = (tl.load(word + 1).to(tl.int64) << 32) | (index & 0xFFFFFFFF)
    return index


@piece
def is_within(index: tl.tensor, count: tl.tensor) -> tl.tensor:
    return (index >= 0) & (index < count)


@piece
def _as_float(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Exact below 2^24 in magnitude, and no smaller than that otherwise."""
    return tl.where((high ^ (low >> 31)).to(tl.float32) == 0, low.to(tl.float32), float("inf"))


@piece
def load_indices(
    words: tl.tensor, wide: tl.tensor, count: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """`count` adjacent indices, then zeros, as fp32: for comparing with a limit below 2^24."""
    if wide:
        low, high = tl.split(tl.reshape(load_row(words, 2 * count, 2 * COUNT), (COUNT, 2)))
        indices = _as_float(low, high)
    else:
        indices = load_row(words, count, COUNT).to(tl.float32)
    return indices


@piece
def load_strided_indices(
    words: tl.tensor, stride: tl.tensor, wide: tl.tensor, count: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """As `load_indices`, with any stride."""
    low = load_strided(words, stride, count, COUNT)
    indices = low.to(tl.float32)
    if wide:
        indices = _as_float(low, load_strided(words + 1, stride, count, COUNT))
    return indices


@piece
def gather_indices(
    words: tl.tensor, stride: tl.tensor, wide: tl.tensor, places: tl.tensor
) -> tl.tensor:
    """As `load_indices`, one at a time from `places`, which must all be valid."""
    offsets = places * stride
    low = tl.load(words + offsets)
    indices = low.to(tl.float32)
    if wide:
        indices = _as_float(low, tl.load(words + 1 + offsets))
    return indices


@piece
def store_indices(
    words: tl.tensor, stride: tl.tensor, wide: tl.tensor, count: tl.tensor, indices: tl.tensor
) -> None:
    """Writes the first `count` of the int32 `indices`."""
    store_strided(words, stride, count, indices)
    if wide:
        store_strided(words + 1, stride, count, indices >> 31)
