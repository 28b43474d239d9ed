"""The new keys and values of `flash_attn_with_kvcache`, and their rotary embedding."""

import torch
from torch import Tensor

from kernels_common._checks import FLOATS, refuse, refuse_shape
from kernels_common._ops.rotary import rotary_embedding

from ._attention import FP8, expect_dims, expect_indices
from ._flash_options import as_data
from ._flash_pages import even_starts
from ._shared import expect

_OP = "flash_attn_with_kvcache"


def new_tokens(
    k: Tensor | None, v: Tensor | None, starts: Tensor | None, sequences: int, q: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values as `[tokens, kv_heads, size]`, and their cumulative lengths."""
    dims = "batch, length, kv_heads, size" if starts is None else "tokens, kv_heads, size"
    k, v = expect_dims(_OP, "k", k, dims), expect_dims(_OP, "v", v, dims)
    outer = k.shape[:-1] if starts is not None else (sequences, *k.shape[1:-1])
    expect(_OP, "k", k, [*outer, k.shape[-1]], [q.dtype], q)
    expect(_OP, "v", v, [*outer, v.shape[-1]], [q.dtype], q)
    if starts is not None:
        expect_indices(_OP, "cu_seqlens_k_new", starts, sequences + 1, q)
        return as_data(k), as_data(v), starts
    starts = even_starts(sequences, k.shape[1], q.device)
    return as_data(k.flatten(0, 1)), as_data(v.flatten(0, 1)), starts


def expect_angles(cos: Tensor | None, sin: Tensor | None, q: Tensor) -> tuple[Tensor, Tensor]:
    cos = expect_dims(_OP, "rotary_cos", cos, "positions, rotated / 2")
    sin = expect_dims(_OP, "rotary_sin", sin, "positions, rotated / 2")
    if len(cos) == 0 or 2 * cos.shape[1] > q.shape[-1]:
        refuse_shape(_OP, "rotary_cos", f"[1 or more, at most {q.shape[-1] // 2}]", cos)
    expect(_OP, "rotary_cos", cos, cos.shape, FLOATS, q)
    expect(_OP, "rotary_sin", sin, cos.shape, [cos.dtype], q)
    if q.dtype in FP8:
        refuse(_OP, "q", "not be fp8 with rotary_cos", q.dtype)
    return cos, sin


def rotated(
    heads: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Tensor:
    """A rotated copy. The tables are long, so only these positions' rows are joined."""
    rows = positions.clamp(0, len(cos) - 1)
    cache = torch.cat([cos[rows], sin[rows]], dim=1)
    own_row = torch.arange(len(rows), device=rows.device).masked_fill(rows != positions, -1)
    heads = heads.clone(memory_format=torch.contiguous_format)
    rotary_embedding(own_row, heads, None, heads.shape[-1], cache, not interleaved)
    return heads
