"""Top-k routing: score the experts, keep the best groups of them, and choose among those."""

import math
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, float32, int32

from .._checks import EXPERT_IDS, INDICES, INT32_MAX, refuse, refuse_shape, signed
from .._examples import Arguments, Data, Examples
from .._op import Op, Run, fusion, op
from .._signature import In, Must, Out, Scale, Size, entries, finite, limit, within
from .._tolerance import Close
from . import moe_align
from .moe_align import MAX_EXPERTS

__all__ = ["grouped_topk", "moe_route", "topk_sigmoid", "topk_softmax"]

Scoring = Literal["softmax", "sigmoid", "none"]
# The values of an op's `scoring` argument, by their public names.
SCORINGS = {"softmax": 0, "sigmoid": 1, "none": 2}
MAX_GROUPS = 32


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
    _topk_softmax.call(weights, ids, logits, renormalize, bias, None, None, None, 0.0)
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
    _topk_sigmoid.call(weights, ids, logits, renormalize, bias, scale, None, None)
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
    _grouped_topk.call(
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
        slots, blocks = moe_align.list_lengths(ids.numel(), logits.shape[1], block_size)
        sorted_ids, block_experts = ids.new_empty(slots), ids.new_empty(blocks)
        padded_count = ids.new_empty(1)
    else:
        weights, ids, sorted_ids, block_experts, padded_count = out
        choice_outputs("moe_route", logits, k, (weights, ids))
    out = weights, ids, sorted_ids, block_experts, padded_count
    options = renormalize, bias, scale, code, num_groups, kept_groups, block_size, expert_map
    _moe_route.call(*out, logits, *options)
    return out


def _example(
    data: Data,
    tokens: int,
    experts: int = 64,
    k: int = 8,
    num_groups: int = 8,
    kept_groups: int = 4,
    scoring: Scoring = "sigmoid",
    biased: bool = True,
    extras: bool = True,
    block_size: int = 16,
) -> Arguments:
    """Logits are equal, or too far apart for a rounding to tie their scores."""

    def spaced(*shape: int) -> Tensor:
        return (data.normal(*shape, dtype=float32) * 2**14).round() / 2**14

    call = moe_align.list_outputs(data, tokens * k, experts, block_size, mapped=extras)
    call["weights"] = data.output(tokens, k, dtype=float32)
    call["ids"] = data.output(tokens, k, dtype=data.index_type)
    call["logits"] = spaced(tokens, experts).to(data.dtype)
    call["bias"] = spaced(experts) / 16 if biased else None
    if extras:
        call["source_rows"] = data.output(tokens, k, dtype=int32)
        call["is_padding"] = data.integers(0, 4, tokens) == 0
        call["logit_bias"], call["soft_cap"] = spaced(experts), 4.0
    groups = dict(num_groups=num_groups, kept_groups=kept_groups, scoring=SCORINGS[scoring])
    return call | groups | dict(renormalize=True, scale=2.5)


def _settle(routing: Op, got: Arguments, want: Arguments) -> None:
    """Takes the kernel's choice for a token whose scores lie too near to be ranked reliably."""
    ids = signed(want["ids"])
    if want["bias"] is None or torch.equal(signed(got["ids"]).to(ids.device), ids):
        return
    noise, choices = Data(want["bias"].device).normal(8, len(want["bias"]), dtype=float32), []
    for nudge in 1e-5 * noise:
        call = {
            key: value.clone() if torch.is_tensor(value) else value for key, value in want.items()
        }
        routing.reference(*(call | dict(bias=want["bias"] + nudge)).values())
        choices.append(signed(call["ids"]))
    near = (torch.stack(choices) != ids).any(2).any(0)
    ids[near], want["weights"][near] = (
        signed(got[key]).to(ids.device)[near] for key in ("ids", "weights")
    )
    if "sorted_ids" in want:
        lists = (want[key] for key in ("sorted_ids", "block_experts", "padded_count"))
        options = want["logits"].shape[1], want["block_size"], want["expert_map"]
        moe_align._moe_align_block_size.reference(*lists, ids, *options)


_ROUTING: Any = dict(
    args="TopkArgs", flops="4 * logits.numel()", tolerance={"weights": Close()}, settle=_settle
)
_PLAIN = {"plain": dict(biased=False, extras=False)}
_DEEPSEEK = Examples(_example, {"DeepSeek-V3": dict(experts=256, extras=False)}, _PLAIN)

Logits = Annotated[Tensor, In("tokens, experts"), limit("experts", 1, MAX_EXPERTS)]
Weights = Annotated[Tensor, Out("tokens, k", float32), within(1, "experts", "k", name="k")]
Ids = Annotated[Tensor, Out("tokens, k", EXPERT_IDS, "any")]
Bias = Annotated[Tensor, In("experts", float32, "any")]
SourceRows = Annotated[
    Tensor, Out("tokens, k", int32), Size("elements", "it.numel()"), limit("elements", 0, INT32_MAX)
]
Padding = Annotated[Tensor, In("tokens", torch.bool, "any")]
ScoringCode = Annotated[int, within(0, len(SCORINGS) - 1)]
Groups = Annotated[
    int,
    within(1, MAX_GROUPS),
    Must("experts % it == 0", "divide the {experts} experts"),
    Must("(it == 1) | (experts // it > 1)", "leave two experts in a group with a bias", "bias"),
]
KeptGroups = Annotated[
    int, within(1, "num_groups"), within(1, "experts // num_groups * it", "k", name="k")
]


def _scores(logits: Tensor, scoring: int) -> Tensor:
    scores = logits.float()
    if scoring == SCORINGS["softmax"]:
        scores = scores.softmax(1)  # one that is not finite is NaN throughout its row
    elif scoring == SCORINGS["sigmoid"]:
        # torch's sigmoid rounds the end of a run its own way, which would break ties.
        scores = scores.neg().exp_().add_(1).reciprocal_()
    return scores.nan_to_num(0.0, 0.0, 0.0)


def _best(ranks: Tensor, count: int) -> Tensor:
    # topk breaks ties at will.
    return ranks.argsort(dim=1, descending=True, stable=True)[:, :count]


def _nan_last(ranks: Tensor) -> Tensor:
    return ranks.nan_to_num_(nan=-math.inf, posinf=math.inf, neginf=-math.inf)


def _candidates(ranks: Tensor, biased: bool, groups: int, kept: int) -> Tensor:
    """The experts of each token's best groups, ascending."""
    size = ranks.shape[1] // groups
    grouped = ranks.unflatten(1, (groups, size))
    merits = _nan_last(grouped.topk(2).values.sum(2)) if biased else grouped.amax(2)
    firsts = _best(merits, kept).sort().values * size
    return (firsts[..., None] + torch.arange(size, device=ranks.device)).flatten(1)


def _ranks(logits: Tensor, scores: Tensor, bias: Tensor | None, scoring: int) -> Tensor:
    if bias is not None:
        return _nan_last(scores + bias)
    if scoring == SCORINGS["sigmoid"]:  # one that is about to underflow ranks by its logit
        return _nan_last(torch.where(logits >= -80, scores, logits.float()))
    return scores


def _renormalised(logits: Tensor, scores: Tensor, best: Tensor, scoring: int) -> Tensor:
    """The chosen scores over their sum. Those out of range are rescaled, as in launch/routing.h."""
    chosen = scores.gather(1, best)
    total = chosen.sum(1, keepdim=True)
    if scoring == SCORINGS["none"]:
        shares = torch.where(total.isfinite(), chosen, chosen * (0.5 / MAX_EXPERTS))
    else:
        z = _nan_last(logits.gather(1, best).float())
        ratios = (z - z.amax(1, keepdim=True)).exp_().nan_to_num_(0.0)
        lost = (total < 2.0**-16) & (chosen.amin(1, keepdim=True) < torch.finfo(float32).tiny)
        if scoring == SCORINGS["sigmoid"]:
            ratios /= z.exp_().add_(1)
        else:
            lost &= scores.amax(1, keepdim=True) > 0  # the row is finite
        shares = torch.where(lost, ratios, chosen)
    total = shares.sum(1, keepdim=True)
    return torch.where(total > 0, shares / total, chosen)


@op(**_ROUTING, examples=_DEEPSEEK)
def _grouped_topk(
    weights: Weights,
    ids: Ids,
    logits: Logits,
    renormalize: bool,
    bias: Bias | None,
    scale: Scale,
    scoring: ScoringCode,
    num_groups: Groups,
    kept_groups: KeptGroups,
    is_padding: Padding | None = None,
) -> None:
    scores = _scores(logits, scoring)
    ranks = _ranks(logits, scores, bias, scoring)
    if kept_groups == num_groups:
        best = _best(ranks, ids.shape[1])
    else:
        candidates = _candidates(ranks, bias is not None, num_groups, kept_groups)
        best = candidates.gather(1, _best(ranks.gather(1, candidates), ids.shape[1]))
    chosen = _renormalised(logits, scores, best, scoring) if renormalize else scores.gather(1, best)
    weights.copy_(chosen if scale == 1 else chosen.mul_(scale))
    signed(ids).copy_(best if is_padding is None else best.masked_fill(is_padding[:, None], -1))


def _number_rows(source_rows: Tensor | None) -> None:
    if source_rows is not None:
        tokens, k = source_rows.shape
        source_rows.copy_(torch.arange(k * tokens, device=source_rows.device).view(k, tokens).T)


@op(
    **_ROUTING,
    examples=Examples(_example, {"Qwen3-30B-A3B": _PLAIN["plain"] | dict(experts=128)}, _PLAIN),
)
def _topk_softmax(
    weights: Weights,
    ids: Ids,
    logits: Logits,
    renormalize: bool,
    bias: Bias | None,
    source_rows: SourceRows | None = None,
    is_padding: Padding | None = None,
    logit_bias: Bias | None = None,
    soft_cap: Annotated[float, finite(0)] = 0.0,
) -> None:
    logits = logits.float()
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    if logit_bias is not None:
        logits = logits + logit_bias
    options = renormalize, bias, 1.0, SCORINGS["softmax"], 1, 1, is_padding
    _grouped_topk.reference(weights, ids, logits, *options)
    _number_rows(source_rows)


@op(**_ROUTING, examples=Examples(_example, {"MiniMax-M2": dict(experts=256, extras=False)}))
def _topk_sigmoid(
    weights: Weights,
    ids: Ids,
    logits: Logits,
    renormalize: bool,
    bias: Bias | None,
    scale: Scale,
    source_rows: SourceRows | None = None,
    is_padding: Padding | None = None,
) -> None:
    options = renormalize, bias, scale, SCORINGS["sigmoid"], 1, 1, is_padding
    _grouped_topk.reference(weights, ids, logits, *options)
    _number_rows(source_rows)


@fusion(**_ROUTING | dict(args="MoeRouteArgs"), examples=_DEEPSEEK)
def _moe_route(
    run: Run,
    weights: Weights,
    ids: Ids,
    sorted_ids: moe_align.SortedIds,
    block_experts: moe_align.BlockExperts,
    padded_count: moe_align.PaddedCount,
    logits: Logits,
    renormalize: bool,
    bias: Bias | None,
    scale: Scale,
    scoring: ScoringCode,
    num_groups: Groups,
    kept_groups: KeptGroups,
    block_size: Annotated[moe_align.BlockSize, moe_align.room_for("ids", "experts")],
    expert_map: Annotated[Tensor, In("experts", INDICES, "any"), entries(-1, "experts")] | None,
) -> None:
    options = renormalize, bias, scale, scoring, num_groups, kept_groups
    run(_grouped_topk, weights, ids, logits, *options)
    lists = sorted_ids, block_experts, padded_count
    run(moe_align._moe_align_block_size, *lists, ids, logits.shape[1], block_size, expert_map)
