"""The sum of each token's results from its experts."""

from functools import partial
from typing import Annotated

import torch
from torch import Tensor, float32

from .._checks import EXPERT_IDS, INDICES, refuse_shape
from .._examples import Arguments, Data, Examples
from .._op import op
from .._signature import In, Must, Out, Scale, entries, limit
from .._tolerance import Close
from .moe_align import MAX_EXPERTS, local_ids

__all__ = ["moe_sum"]


def moe_sum(
    input: Tensor,
    *,
    scale: float = 1.0,
    topk_weights: Tensor | None = None,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `scale` times the sum of each token's `k` slots, `[tokens, hidden]`.

    The sum is in fp32 and in slot order.

    Args:
        input: `[tokens, k, hidden]`, with any strides.
        scale: Multiplies the sum.
        topk_weights: `[tokens, k]` of any float type: the router's weight for each slot.
        topk_ids: `[tokens, k]`. A slot with a negative id is not read.
        expert_map: `[experts]`; needs `topk_ids`. A slot whose id lies past the map, or is mapped
            below 0, is not read either.
        out: Where to write the sum.

    >>> slots = torch.tensor([[[1.0], [2.0], [float("nan")]]])
    >>> moe_sum(slots, scale=0.5, topk_ids=torch.tensor([[4, 0, -1]]))
    tensor([[1.5000]])
    """
    if out is None:
        if input.dim() != 3:
            refuse_shape("moe_sum", "input", "[tokens, k, hidden]", input)
        tokens, _, hidden = input.shape
        out = input.new_empty(tokens, hidden)
    if topk_weights is None:
        _moe_sum.call(out, input, scale, topk_ids, expert_map)
    else:
        _moe_weighted_sum.call(out, input, scale, topk_ids, expert_map, topk_weights)
    return out


def _example(
    data: Data,
    tokens: int,
    k: int = 8,
    hidden: int = 128,
    experts: int = 64,
    weight_type: torch.dtype = float32,
) -> Arguments:
    """With no experts, every slot is read."""
    ids = data.integers(-1, experts, tokens, k) if experts else None
    expert_map = data.integers(-1, 4, experts) if experts else None
    weights = data.normal(tokens, k, std=0.5, dtype=weight_type)
    routing = dict(topk_ids=ids, expert_map=expert_map, topk_weights=weights, scale=0.75)
    return routing | dict(out=data.output(tokens, hidden), input=data.normal(tokens, k, hidden))


_sum = partial(op, tolerance={"out": Close()}, public_name="moe_sum")
_MODELS, _ALL = {"DeepSeek-V3": dict(hidden=7168, experts=0)}, {"all": dict(experts=0)}

Sum = Annotated[Tensor, Out("tokens, hidden", "input")]
Slots = Annotated[Tensor, In("tokens, k, hidden", strides="any"), limit("k", 0, MAX_EXPERTS)]
Ids = Annotated[Tensor, In("tokens, k", EXPERT_IDS, "any"), entries(-1, "experts", "expert_map")]
Map = Annotated[
    Tensor,
    In("experts", INDICES, "any"),
    Must("topk_ids", "come with topk_ids", got="topk_ids=None"),
    entries(-1),
]


@_sum(args="MoeSumArgs", examples=Examples(_example, _MODELS, _ALL), flops="input.numel()")
def _moe_sum(
    out: Sum, input: Slots, scale: Scale, topk_ids: Ids | None, expert_map: Map | None
) -> None:
    if topk_ids is not None:
        input = input.masked_fill(local_ids(topk_ids, expert_map)[..., None] < 0, 0)
    total = out.new_zeros(out.shape, dtype=torch.float32)
    for slot in input.unbind(1):  # torch.sum would choose its own order
        total += slot
    out.copy_(total if scale == 1 else total.mul_(scale))


@_sum(
    args="WeightedSumArgs",
    examples=Examples(_example, _MODELS, _ALL | {"narrow": dict(weight_type=torch.bfloat16)}),
    flops="2 * input.numel()",
)
def _moe_weighted_sum(
    out: Sum,
    input: Slots,
    scale: Scale,
    topk_ids: Ids | None,
    expert_map: Map | None,
    topk_weights: Annotated[Tensor, In("tokens, k", strides="any")],
) -> None:
    _moe_sum.reference(out, input * topk_weights.float()[..., None], scale, topk_ids, expert_map)
