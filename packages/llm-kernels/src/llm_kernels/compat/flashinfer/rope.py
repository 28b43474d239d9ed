"""Stands in for `flashinfer.rope`.

The functions that take no cache first build one with torch's ops, with a row for each token.
"""

from torch import Tensor, contiguous_format

from ... import _ops
from ._angles import Llama31, rotate, rotate_ragged

__all__ = [
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
]


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    """As `llm_kernels.rotary_embedding`."""
    _ops.rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox, 0, False)


def apply_rope_with_cos_sin_cache(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns rotated copies of `query` and `key`."""
    query, key = _copies(query, key)
    apply_rope_with_cos_sin_cache_inplace(positions, query, key, head_size, cos_sin_cache, is_neox)
    return query, key


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """Rotates `[tokens, heads, head_size]` in place. `rope_scale` divides the positions."""
    rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta)


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """`apply_rope_pos_ids_inplace` on copies, which it returns."""
    q, k = _copies(q, k)
    rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta)
    return q, k


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """Likewise for sequences: number `i` starts at row `indptr[i]` and position `offsets[i]`."""
    rotate_ragged(q, k, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta)


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """`apply_rope_inplace` on copies, which it returns."""
    q, k = _copies(q, k)
    rotate_ragged(q, k, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta)
    return q, k


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_rope_pos_ids_inplace` with Llama 3.1's scaling, which spares the high frequencies."""
    llama31 = Llama31(low_freq_factor, high_freq_factor, old_context_len)
    rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, llama31)


def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_llama31_rope_pos_ids_inplace` on copies, which it returns."""
    q, k = _copies(q, k)
    llama31 = Llama31(low_freq_factor, high_freq_factor, old_context_len)
    rotate(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, llama31)
    return q, k


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_rope_inplace` with Llama 3.1's scaling, which spares the high frequencies."""
    llama31 = Llama31(low_freq_factor, high_freq_factor, old_context_len)
    rotate_ragged(q, k, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta, llama31)


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """`apply_llama31_rope_inplace` on copies, which it returns."""
    q, k = _copies(q, k)
    llama31 = Llama31(low_freq_factor, high_freq_factor, old_context_len)
    rotate_ragged(q, k, indptr, offsets, rotary_dim, interleave, rope_scale, rope_theta, llama31)
    return q, k


def _copies(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return q.clone(memory_format=contiguous_format), k.clone(memory_format=contiguous_format)
