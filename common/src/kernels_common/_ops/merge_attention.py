"""Attention over two sets of keys, from the attention over each."""

import math
from typing import Annotated

import torch
from torch import Tensor, contiguous_format, empty_like, float32

from .._examples import Arguments, Data, Examples
from .._op import op
from .._signature import In, Out, Shares
from .._tolerance import Close

__all__ = ["merge_attention"]


def merge_attention(
    a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Merges the results of attention over two disjoint sets of keys.

    Args:
        a: `[tokens, heads, size]`.
        a_lse: `[tokens, heads]` in fp32, with any strides: the log of each softmax's sum. An
            infinity of either sign means that there were no keys, and that head of `a` is ignored.
        b: Like `a`.
        b_lse: Like `a_lse`.
        out: Where to write the result. It may be `a` itself.

    Returns:
        The result, and its lse. With no keys in either set they are 0 and -inf.

    >>> a, lse = torch.ones(1, 1, 1), torch.zeros(1, 1)
    >>> merge_attention(a, lse, 5 * a, torch.full_like(lse, 3).log())
    (tensor([[[4.]]]), tensor([[1.3863]]))
    """
    if out is None:
        out = empty_like(a, memory_format=contiguous_format)
    lse = a.new_empty(a.shape[:2], dtype=float32)
    _merge_attention.call(out, lse, a, a_lse, b, b_lse)
    return out, lse


def _example(data: Data, tokens: int, heads: int = 4, head_size: int = 32) -> Arguments:
    a, b = (data.normal(tokens, heads, head_size) for _ in range(2))
    a_lse, b_lse = (data.normal(tokens, heads, std=2.0, dtype=float32) for _ in range(2))
    a_lse[1::4] = b_lse[1::3] = -math.inf
    outputs = dict(out=data.output(*a.shape), lse=data.output(tokens, heads, dtype=float32))
    return outputs | dict(a=a, a_lse=a_lse, b=b, b_lse=b_lse)


Lse = Annotated[Tensor, In("tokens, heads", float32, "any")]


@op(
    args="MergeAttentionArgs",
    examples=Examples(_example, {"Llama-3-8B": dict(heads=32, head_size=128)}),
    flops="3 * a.numel()",
    tolerance={"out": Close(), "lse": Close()},
)
def _merge_attention(
    out: Annotated[Tensor, Out("tokens, heads, size", "a"), Shares("it.may_be(a)")],
    lse: Annotated[Tensor, Out("tokens, heads", float32, "any")],
    a: Annotated[Tensor, In("tokens, heads, size")],
    a_lse: Lse,
    b: Annotated[Tensor, In("tokens, heads, size", "a")],
    b_lse: Lse,
) -> None:
    logs = torch.stack([a_lse, b_lse])
    empty = logs.isinf()
    logs.masked_fill_(empty, -math.inf)
    terms = torch.stack([a, b]) * logs.softmax(0)[..., None]
    out.copy_(terms.masked_fill_(empty[..., None], 0).sum(0))
    lse.copy_(logs.logsumexp(0))
