"""A paged cache as a kernel's arguments."""

import torch
from torch import Tensor

from .._launch import optional
from .fp8_codec import TOPS


def as_pages(cache: Tensor, scale: Tensor | None) -> tuple[Tensor | int, ...]:
    """The cache, its strides by page, row and head, its width, and its heads' `optional` scales."""
    stored = cache.view(torch.int8) if cache.dtype in TOPS else cache
    return stored, *cache.stride()[:3], cache.shape[3], *optional(scale, cache)


def top_of(cache: Tensor) -> float:
    """The `top` of its codes. A kernel ignores that unless it gets the cache as int8."""
    return TOPS.get(cache.dtype, 0.0)
