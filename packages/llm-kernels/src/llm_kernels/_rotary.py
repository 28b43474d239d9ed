"""Rotary position embedding."""

from torch import Tensor

from . import _ops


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

    >>> quarter_turn = torch.tensor([[0.0, 1.0]])
    >>> query = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
    >>> rotary_embedding(torch.tensor([0]), query, None, 4, quarter_turn)
    >>> query
    tensor([[-2.,  1.,  3.,  4.]])
    """
    _ops.rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox, offset, inverse)
