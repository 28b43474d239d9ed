"""Routing for mixtures of experts: each token's best experts, and their weights."""

from typing import Literal

from torch import Tensor, float32, int32

from kernels_common._moe import aligned_size_for
from kernels_common._routing import SCORINGS

from . import _ops
from ._errors import refuse, refuse_shape

Scoring = Literal["softmax", "sigmoid", "none"]


def choice_outputs(
    op: str, logits: Tensor, k: int, out: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    if out is None:
        if logits.dim() != 2:
            refuse_shape(op, "logits", "[tokens, experts]", logits)
        tokens, experts = logits.shape
        if not 1 <= k <= experts:
            refuse(op, "k", f"be from 1 to {experts}", k)
        return logits.new_empty(tokens, k, dtype=float32), logits.new_empty(tokens, k, dtype=int32)
    weights, ids = out
    if weights.dim() == 2 and weights.shape[1] != k:
        refuse(op, "k", f"be {weights.shape[1]}, as in out", k)
    return weights, ids


def _scoring_code(op: str, scoring: str) -> int:
    if scoring not in SCORINGS:
        refuse(op, "scoring", "be 'softmax', 'sigmoid' or 'none'", repr(scoring))
    return SCORINGS[scoring]


def topk_softmax(
    logits: Tensor,
    k: int,
    *,
    renormalize: bool = False,
    bias: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes a softmax over each row and returns its `k` best entries, best first.

    A tie goes to the lowest index. A row with NaN or +inf, or all -inf, gets `k` distinct ids with
    weight 0.

    Args:
        logits: `[tokens, experts]`, with up to 4,096 experts.
        k: From 1 to `experts`.
        renormalize: Scale each row's weights to sum to 1.
        bias: fp32 `[experts]`, added to the probabilities for the choice, not for the weights.
        out: Where to write `(weights, ids)`; these ids may also be int64 or uint32.

    Returns:
        fp32 weights and int32 expert ids, both `[tokens, k]`.

    >>> topk_softmax(torch.tensor([[0.0, 3.0, 1.0, 3.0]]), 2, renormalize=True)
    (tensor([[0.5000, 0.5000]]), tensor([[1, 3]], dtype=torch.int32))
    """
    weights, ids = choice_outputs("topk_softmax", logits, k, out)
    _ops.topk_softmax(weights, ids, logits, renormalize, bias, None, None, None, 0.0)
    return weights, ids


def topk_sigmoid(
    logits: Tensor,
    k: int,
    *,
    renormalize: bool = False,
    bias: Tensor | None = None,
    scale: float = 1.0,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """As `topk_softmax`, but each expert scores the sigmoid of its logit, and 0 for a NaN.

    The weights are multiplied by `scale`, after any renormalising.

    >>> topk_sigmoid(torch.tensor([[0.0, 9.0]]), 1, bias=torch.tensor([1.0, 0.0]), scale=3.0)
    (tensor([[1.5000]]), tensor([[0]], dtype=torch.int32))
    """
    weights, ids = choice_outputs("topk_sigmoid", logits, k, out)
    _ops.topk_sigmoid(weights, ids, logits, renormalize, bias, scale, None, None)
    return weights, ids


def grouped_topk(
    logits: Tensor,
    k: int,
    *,
    num_groups: int,
    kept_groups: int,
    scoring: Scoring = "sigmoid",
    renormalize: bool = False,
    bias: Tensor | None = None,
    scale: float = 1.0,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the `k` best experts within each token's best groups, best first, as DeepSeek routes.

    A group scores as its best expert does, or with a bias as the sum of its best two. A tie goes to
    the lowest group, and to the lowest expert.

    Args:
        logits: `[tokens, experts]`, with up to 4,096 experts.
        k: From 1 to the number of experts in the kept groups.
        num_groups: Up to 32 equal runs of experts. With a bias, each needs two experts or more.
        kept_groups: From 1 to `num_groups`.
        scoring: As in `topk_softmax` or `topk_sigmoid`. With "none" the logits are the scores, and
            one that is not finite counts as 0.
        renormalize: Divide each row's weights by their sum, if that is positive.
        bias: fp32 `[experts]`, added to the scores for the choice, not for the weights.
        scale: Multiplies the weights, after any renormalising.
        out: Where to write `(weights, ids)`; these ids may also be int64 or uint32.

    Returns:
        fp32 weights and int32 expert ids, both `[tokens, k]`.

    >>> scores = torch.tensor([[3.0, 2.0, 1.0, 4.0]])
    >>> grouped_topk(scores, 2, num_groups=2, kept_groups=1, scoring="none")
    (tensor([[4., 1.]]), tensor([[3, 2]], dtype=torch.int32))
    """
    code = _scoring_code("grouped_topk", scoring)
    weights, ids = choice_outputs("grouped_topk", logits, k, out)
    _ops.grouped_topk(
        weights, ids, logits, renormalize, bias, scale, code, num_groups, kept_groups, None
    )
    return weights, ids


def moe_route(
    logits: Tensor,
    k: int,
    *,
    block_size: int,
    scoring: Scoring = "softmax",
    num_groups: int = 1,
    kept_groups: int = 1,
    renormalize: bool = False,
    bias: Tensor | None = None,
    scale: float = 1.0,
    expert_map: Tensor | None = None,
    out: tuple[Tensor, Tensor, Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`grouped_topk`, then `moe_align_block_size` of its ids, with the same bits in one call.

    The defaults route as `topk_softmax` does. `expert_map` applies to the alignment alone.

    Returns:
        `(weights, ids, sorted_ids, block_experts, padded_count)`, which `out` may provide.

    >>> results = moe_route(torch.tensor([[0.0, 1.0], [1.0, 0.0]]), 1, block_size=2)
    >>> [part.tolist() for part in results[1:]]
    [[[1], [0]], [1, 2, 0, 2], [0, 1], [4]]
    """
    code = _scoring_code("moe_route", scoring)
    if out is None:
        weights, ids = choice_outputs("moe_route", logits, k, None)
        size = aligned_size_for("moe_route", "ids", ids.numel(), logits.shape[1], block_size)
        sorted_ids, block_experts = ids.new_empty(size), ids.new_empty(size // block_size)
        padded_count = ids.new_empty(1)
    else:
        weights, ids, sorted_ids, block_experts, padded_count = out
        choice_outputs("moe_route", logits, k, (weights, ids))
    out = weights, ids, sorted_ids, block_experts, padded_count
    _ops.moe_route(
        *out,
        logits,
        renormalize,
        bias,
        scale,
        code,
        num_groups,
        kept_groups,
        block_size,
        expert_map,
    )
    return out
