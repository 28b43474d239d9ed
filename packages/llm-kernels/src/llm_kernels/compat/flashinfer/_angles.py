"""Rotary embedding with no cache given: each call computes its tokens' angles, in fp32."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, float32

from kernels_common._checks import INDICES, refuse, refuse_shape
from kernels_common._ops.rotary_cache import _scale

from ... import _ops
from .._shared import expect

_OP = "apply_rope"


class Llama31(NamedTuple):
    low_freq_factor: float
    high_freq_factor: float
    old_context_len: int


def rotate(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    rotary_dim: int | None,
    interleave: bool,
    scale: float,
    theta: float,
    llama31: Llama31 | None = None,
) -> None:
    tokens, size = _tokens_in(q), q.shape[2]
    expect(_OP, "pos_ids", positions, [tokens], INDICES, q)
    width = size if rotary_dim is None else rotary_dim
    if width % 2 or not 0 < width <= size:
        refuse(_OP, "rotary_dim", f"be even and from 2 to the head's size ({size})", width)
    angles = positions[:, None] * _frequencies(width, scale, theta, llama31, q.device)
    cache, rows = torch.cat([angles.cos(), angles.sin()], 1), torch.arange(tokens, device=q.device)
    _ops.rotary_embedding(rows, q, k, size, cache, not interleave, 0, False)


def rotate_ragged(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None,
    interleave: bool,
    scale: float,
    theta: float,
    llama31: Llama31 | None = None,
) -> None:
    """A row in no sequence gets position 0, and so does not turn."""
    rows = torch.arange(_tokens_in(q), device=q.device)
    sequences = offsets.numel() if isinstance(offsets, Tensor) else 0
    expect(_OP, "offsets", offsets, [sequences], INDICES, q)
    expect(_OP, "indptr", indptr, [sequences + 1], INDICES, q)
    starts = indptr.long().contiguous()
    started = torch.searchsorted(starts, rows, right=True)
    shifts = torch.nn.functional.pad(offsets - starts[:-1], (1, 1))
    positions = torch.where((started > 0) & (started <= sequences), rows + shifts[started], 0)
    rotate(q, k, positions, rotary_dim, interleave, scale, theta, llama31)


def _tokens_in(q: Tensor) -> int:
    if q.dim() != 3:
        refuse_shape(_OP, "q", "[tokens, heads, head_size]", q)
    return q.shape[0]


def _frequencies(
    width: int, scale: float, theta: float, llama31: Llama31 | None, device: torch.device
) -> Tensor:
    for name, value in (("rope_scale", scale), ("rope_theta", theta)):
        if not 0 < value < math.inf:
            refuse(_OP, name, "be positive and finite", value)
    pairs = torch.arange(width // 2, dtype=float32, device=device)
    frequencies: Tensor = theta ** (pairs * (-2 / width))
    if llama31 is None:
        return frequencies / scale
    scaling = dict(
        rope_type="llama3",
        factor=scale,
        low_freq_factor=llama31.low_freq_factor,
        high_freq_factor=llama31.high_freq_factor,
        original_max_position_embeddings=llama31.old_context_len,
    )
    return frequencies * _scale(scaling, theta, pairs, 0)[0]
