"""SGLang's moe_fused_gate, in its present signature and in that of the retired kernel."""

from typing import Any

import torch
from torch import Tensor, float32, int32

from kernels_common._checks import FLOATS, INDICES, refuse, refuse_shape
from kernels_common._ops.routing import MAX_GROUPS, SCORINGS, choice_outputs

from .. import _ops
from ._shared import expect, expect_output, fp32_bias, unit_stride

_OP = "moe_fused_gate"
_RETIRED_NEEDS = "num_expert_group", "topk_group", "topk"
_RETIRED_NAMES = (
    *_RETIRED_NEEDS,
    "bias",
    "num_fused_shared_experts",
    "routed_scaling_factor",
    "apply_routed_scaling_factor_on_output",
)
# Bounds the ranks, so that none is infinite, nor is the sum of two.
_FAR = 1e30


def moe_fused_gate(*args: Any, **named: Any) -> tuple[Tensor, Tensor]:
    """Scores the experts and returns the weights and ids of the best, in either of two signatures.

    SGLang's is `(scores, bias, topk, scoring_func="sigmoid", num_fused_shared_experts=0,
    renormalize=True, routed_scaling_factor=1.0, apply_routed_scaling_factor_on_output=False,
    moe_softcapping=0.0, num_expert_group=1, topk_group=1, *, bias_alt=None, input_ids=None,
    bias_alt_token_id=None, num_token_non_padded=None, dp_real_rows=None, renormalize_epsilon=0.0,
    packed_out=None, sqrtsoftplus_log1p=False)`.

    That of older `sgl_kernel`, for a renormalised sigmoid, is `(input_tensor, bias,
    num_expert_group, topk_group, topk, num_fused_shared_experts=0, routed_scaling_factor=0,
    apply_routed_scaling_factor_on_output=False)`. It takes a call that fits both.
    """
    if len(args) > 3:
        retired = not isinstance(args[3], str)
    elif len(args) == 3:
        retired = "topk" in named
    else:
        retired = "input_tensor" in named or (
            all(name in named for name in _RETIRED_NEEDS)
            and all(name in _RETIRED_NAMES for name in named)
        )
    return _retired_gate(*args, **named) if retired else _gate(*args, **named)


def _retired_gate(
    input_tensor: Tensor,
    bias: Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float | None = 0,
    apply_routed_scaling_factor_on_output: bool = False,
) -> tuple[Tensor, Tensor]:
    factor, applied = routed_scaling_factor, apply_routed_scaling_factor_on_output
    if num_fused_shared_experts or factor is None or not 1 < num_expert_group <= MAX_GROUPS:
        if num_fused_shared_experts and not factor:  # a shared expert weighs 1 / factor
            factor = 1.0
        options = num_fused_shared_experts, True, factor, applied, 0.0, num_expert_group, topk_group
        return _gate(input_tensor, bias, topk, "sigmoid", *options)
    weights, ids = choice_outputs(_OP, input_tensor, topk, None)
    scoring = factor if applied else 1.0, SCORINGS["sigmoid"], num_expert_group, topk_group
    _ops.grouped_topk(weights, ids, input_tensor, True, fp32_bias(bias), *scoring, None)
    return weights, ids


def _gate(
    scores: Tensor,
    bias: Tensor | None,
    topk: int,
    scoring_func: str = "sigmoid",
    num_fused_shared_experts: int = 0,
    renormalize: bool = True,
    routed_scaling_factor: float | None = 1.0,
    apply_routed_scaling_factor_on_output: bool = False,
    moe_softcapping: float = 0.0,
    num_expert_group: int = 1,
    topk_group: int = 1,
    *,
    bias_alt: Tensor | None = None,
    input_ids: Tensor | None = None,
    bias_alt_token_id: int | None = None,
    num_token_non_padded: Tensor | None = None,
    dp_real_rows: Tensor | None = None,
    renormalize_epsilon: float = 0.0,
    packed_out: Tensor | None = None,
    sqrtsoftplus_log1p: bool = False,
) -> tuple[Tensor, Tensor]:
    scoring, shared = scoring_func.lower(), num_fused_shared_experts
    if scoring not in ("sigmoid", "sqrtsoftplus", "softmax"):
        refuse(_OP, "scoring_func", "be 'sigmoid', 'sqrtsoftplus' or 'softmax'", repr(scoring_func))
    if shared and not 0 < shared < topk:
        refuse(_OP, "num_fused_shared_experts", f"be from 0 to {topk - 1}", shared)
    factor = 1.0 if routed_scaling_factor is None else routed_scaling_factor
    scale = factor if apply_routed_scaling_factor_on_output else 1.0
    groups = (num_expert_group, topk_group) if num_expert_group > 1 else (1, 1)
    scores, bias = unit_stride(scores), fp32_bias(bias)
    weights, ids = choice_outputs(_OP, scores, topk - shared, None)

    plain = input_ids is None and not (renormalize and renormalize_epsilon > 0)
    if plain and scoring != "softmax" and groups[0] <= MAX_GROUPS:
        logits = scores if scoring == "sigmoid" else _activate(scores, scoring)
        code = SCORINGS["sigmoid" if scoring == "sigmoid" else "none"]
        _ops.grouped_topk(weights, ids, logits, renormalize, bias, scale, code, *groups, None)
    elif plain and scoring == "softmax" and groups[0] == 1:
        cap = abs(moe_softcapping)
        _ops.topk_softmax(weights, ids, scores, renormalize, None, None, None, bias, cap)
        if apply_routed_scaling_factor_on_output:
            weights = weights * scale
    else:
        biases = _biases(scores, bias, bias_alt, input_ids, bias_alt_token_id)
        weights, ids = _choose(scores, biases, scoring, moe_softcapping, topk - shared, *groups)
        if renormalize:
            total = weights.sum(1, keepdim=True) + max(renormalize_epsilon, 0.0)
            weights = weights / torch.where(total > 0, total, 1.0)
        weights = weights * scale

    if shared:
        if not (factor or apply_routed_scaling_factor_on_output):
            refuse(_OP, "routed_scaling_factor", "not be 0 with shared experts", factor)
        tokens, experts = scores.shape
        weight = 1.0 if apply_routed_scaling_factor_on_output else 1 / factor
        extra = torch.arange(experts, experts + shared, dtype=int32, device=ids.device)
        weights = torch.cat([weights, weights.new_ones(tokens, shared) * weight], 1)
        ids = torch.cat([ids, extra.expand(tokens, shared)], 1)
    if num_token_non_padded is not None:
        expect(_OP, "num_token_non_padded", num_token_non_padded, None, INDICES, scores)
        weights, ids = _without_padding(weights, ids, num_token_non_padded)
    if dp_real_rows is not None:
        expect(_OP, "dp_real_rows", dp_real_rows, [dp_real_rows.numel()], INDICES, scores)
        if dp_real_rows.numel() == 0 or ids.shape[0] % dp_real_rows.numel():
            refuse_shape(_OP, "dp_real_rows", f"[a divisor of {ids.shape[0]}]", dp_real_rows)
        weights, ids = _without_padding(weights, ids, dp_real_rows)
    if packed_out is not None:
        expect_output(_OP, "packed_out", packed_out, ids.shape, [int32], scores)
        packed_out.copy_((ids << 16) | (weights.bfloat16().view(torch.int16).int() & 0xFFFF))
    return weights, ids


def _without_padding(weights: Tensor, ids: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The rows form an equal part for each count, and that many at its start are real."""
    row = torch.arange(ids.shape[0] // counts.numel(), device=ids.device)
    padding = (row >= counts.reshape(-1, 1)).view(ids.shape[0], 1)
    return weights.masked_fill(padding, 0.0), ids.masked_fill(padding, -1)


def _activate(scores: Tensor, scoring: str) -> Tensor:
    expect(_OP, "scores", scores, scores.shape, FLOATS, scores)
    logits = scores.float()
    return logits.sigmoid() if scoring == "sigmoid" else torch.nn.functional.softplus(logits).sqrt()


def _biases(
    scores: Tensor, bias: Tensor | None, other: Any, input_ids: Tensor | None, token_id: int | None
) -> Tensor:
    """The bias, or one for each token: `other` where its input id is `token_id`."""
    tokens, experts = scores.shape
    if bias is None:
        bias = scores.new_zeros(experts, dtype=float32)
    expect(_OP, "bias", bias, [experts], [float32], scores)
    if input_ids is None:
        return bias
    expect(_OP, "input_ids", input_ids, [tokens], INDICES, scores)
    expect(_OP, "bias_alt", other, [experts], FLOATS, scores)
    if token_id is None:
        refuse(_OP, "bias_alt_token_id", "come with input_ids", None)
    return torch.where((input_ids == token_id)[:, None], other.float(), bias)


def _choose(
    scores: Tensor, biases: Tensor, scoring: str, cap: float, k: int, groups: int, kept: int
) -> tuple[Tensor, Tensor]:
    """Routes in steps, for the options that no op has. A softmax is ranked by its logits."""
    if scoring == "softmax":
        expect(_OP, "scores", scores, scores.shape, FLOATS, scores)
        ranks = (cap * torch.tanh(scores.float() / cap) if cap else scores.float()) + biases
        activated = ranks.softmax(1).nan_to_num(0.0)
    else:
        activated = _activate(scores, scoring).nan_to_num(0.0, 0.0)
        ranks = activated + biases
    ranks = ranks.nan_to_num(-_FAR).clamp(-_FAR, _FAR)
    if groups > 1:
        size = scores.shape[1] // groups
        if size * groups != scores.shape[1]:
            refuse_shape(_OP, "scores", f"[tokens, a multiple of {groups} groups]", scores)
        if not (k <= kept * size and kept <= groups):
            refuse(_OP, "topk_group", f"keep {k} experts or more, in up to {groups} groups", kept)
        grouped = ranks.unflatten(1, (groups, size))
        best = _best(grouped.topk(min(size, 2)).values.sum(2), kept).long()
        dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
        ranks = grouped.masked_fill(dropped[..., None], -2 * _FAR).flatten(1)
    ids = _best(ranks, k)
    return activated.gather(1, ids.long()), ids


def _best(ranks: Tensor, k: int) -> Tensor:
    """By our op, since torch's breaks ties at will."""
    weights, ids = choice_outputs(_OP, ranks, k, None)
    _ops.grouped_topk(weights, ids, ranks, False, None, 1.0, SCORINGS["none"], 1, 1, None)
    return ids
