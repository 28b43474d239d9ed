"""Top-k routing: score the experts, keep the best groups of them, and choose among those."""

import math
from typing import Any

import torch
from torch import Tensor

from ._checks import EXPERT_IDS, FLOATS, INT32_MAX, Arg, expect_finite, expect_range, holds, signed
from ._moe import MAX_EXPERTS
from ._op import Op

# The values of an op's `scoring` argument, by their public names.
SCORINGS = {"softmax": 0, "sigmoid": 1, "none": 2}

MAX_GROUPS = 32


def _check_choice(weights: Arg, ids: Arg, logits: Arg, bias: Arg | None) -> None:
    logits.expect_dtype(*FLOATS)
    logits.expect_dims(2, 2, "[tokens, experts]")
    tokens, experts = logits.shape
    logits.expect_count(experts, 1, MAX_EXPERTS, "experts")
    logits.expect_rows()
    weights.expect_dtype(torch.float32)
    weights.expect_dims(2, 2, "[tokens, k]")
    k = weights.shape[1]
    expect_range(logits.op, "k", k, 1, experts)
    weights.expect_matrix(tokens, k)
    ids.expect_dtype(*EXPERT_IDS)
    ids.expect_shape(tokens, k)
    _check_bias(bias, logits)


def _check_bias(bias: Arg | None, logits: Arg) -> None:
    if bias:
        bias.expect_dtype(torch.float32)
        bias.expect_shape(logits.shape[1])


def _check_extras(ids: Arg, source_rows: Arg | None, is_padding: Arg | None) -> None:
    tokens, k = ids.shape
    if source_rows:
        source_rows.expect_dtype(torch.int32)
        source_rows.expect_matrix(tokens, k)
        source_rows.expect_count(tokens * k, 0, INT32_MAX, "elements")
    if is_padding:
        is_padding.expect_dtype(torch.bool)
        is_padding.expect_shape(tokens)


def _check_softmax(weights: Arg, ids: Arg, logits: Arg, *options: Any) -> None:
    _, bias, source_rows, is_padding, logit_bias, soft_cap = options
    _check_choice(weights, ids, logits, bias)
    _check_bias(logit_bias, logits)
    _check_extras(ids, source_rows, is_padding)
    expect_finite(logits.op, "soft_cap", soft_cap, 0)


def _check_sigmoid(weights: Arg, ids: Arg, logits: Arg, *options: Any) -> None:
    _, bias, scale, source_rows, is_padding = options
    _check_choice(weights, ids, logits, bias)
    _check_extras(ids, source_rows, is_padding)
    expect_finite(logits.op, "scale", scale)


def check_grouped(weights: Arg, ids: Arg, logits: Arg, *options: Any) -> None:
    _, bias, scale, scoring, groups, kept, is_padding = options
    _check_choice(weights, ids, logits, bias)
    op, experts = logits.op, logits.shape[1]
    expect_range(op, "scoring", scoring, 0, len(SCORINGS) - 1)
    expect_range(op, "num_groups", groups, 1, MAX_GROUPS)
    least = 2 if bias and groups > 1 else 1
    if not holds((experts % groups == 0) & (experts // groups >= least)):
        logits.refuse_shape(f"split into num_groups ({groups}) equal groups of {least} or more")
    expect_range(op, "kept_groups", kept, 1, groups)
    expect_range(op, "k", ids.shape[1], 1, experts // groups * kept)
    expect_finite(op, "scale", scale)
    _check_extras(ids, None, is_padding)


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


def _grouped(
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    renormalize: bool,
    bias: Tensor | None,
    scale: float,
    scoring: int,
    groups: int,
    kept: int,
    is_padding: Tensor | None,
) -> None:
    scores = _scores(logits, scoring)
    ranks = scores if bias is None else _nan_last(scores + bias)
    if kept == groups:
        best = _best(ranks, ids.shape[1])
    else:
        candidates = _candidates(ranks, bias is not None, groups, kept)
        best = candidates.gather(1, _best(ranks.gather(1, candidates), ids.shape[1]))
    chosen = scores.gather(1, best)
    if renormalize:
        total = chosen.sum(1, keepdim=True)
        chosen /= torch.where(total > 0, total, 1.0)
    weights.copy_(chosen if scale == 1 else chosen.mul_(scale))
    signed(ids).copy_(best if is_padding is None else best.masked_fill(is_padding[:, None], -1))


def _number_rows(source_rows: Tensor | None) -> None:
    if source_rows is not None:
        tokens, k = source_rows.shape
        source_rows.copy_(torch.arange(k * tokens, device=source_rows.device).view(k, tokens).T)


def _softmax(weights: Tensor, ids: Tensor, logits: Tensor, *options: Any) -> None:
    renormalize, bias, source_rows, is_padding, logit_bias, soft_cap = options
    logits = logits.float()
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    if logit_bias is not None:
        logits = logits + logit_bias
    _grouped(weights, ids, logits, renormalize, bias, 1.0, SCORINGS["softmax"], 1, 1, is_padding)
    _number_rows(source_rows)


def _sigmoid(weights: Tensor, ids: Tensor, logits: Tensor, *options: Any) -> None:
    renormalize, bias, scale, source_rows, is_padding = options
    _grouped(weights, ids, logits, renormalize, bias, scale, SCORINGS["sigmoid"], 1, 1, is_padding)
    _number_rows(source_rows)


_CHOICE = "Tensor(a!) weights, Tensor(b!) ids, Tensor logits, bool renormalize, Tensor? bias"
_EXTRAS = "Tensor(c!)? source_rows=None, Tensor? is_padding=None"

Op(
    "topk_softmax",
    f"{_CHOICE}, {_EXTRAS}, Tensor? logit_bias=None, float soft_cap=0.0",
    check=_check_softmax,
    reference=_softmax,
)
Op("topk_sigmoid", f"{_CHOICE}, float scale, {_EXTRAS}", check=_check_sigmoid, reference=_sigmoid)
GROUPED_TOPK = Op(
    "grouped_topk",
    f"{_CHOICE}, float scale, int scoring, int num_groups, int kept_groups, "
    "Tensor? is_padding=None",
    check=check_grouped,
    reference=_grouped,
)
