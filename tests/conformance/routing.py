"""Top-k routing in float64, with what an fp32 implementation may differ by."""

import math

import pytest
import torch

from .cases import INF
from .compare import FP32_EPS, assert_all, assert_rounded_once, bits

UNDERFLOW = torch.finfo(torch.float32).tiny

# One count for each likely kernel: part of a warp, a warp, several per lane, a whole block.
each_expert_count = pytest.mark.parametrize(
    "experts",
    [8, 60, 128, 384, *(pytest.param(n, marks=pytest.mark.large) for n in (600, 1030, 4096))],
)


def softmax(logits, soft_cap=0.0, logit_bias=None):
    """The float64 softmax, and a bound on the relative error of an fp32 one."""
    z = logits.double()
    z = soft_cap * torch.tanh(z / soft_cap) if soft_cap else z
    shift = torch.zeros_like(z) if logit_bias is None else logit_bias.double().expand_as(z)
    # An exponential turns the absolute error of its argument into a relative one.
    argument = (z + shift - (z + shift).amax(1, keepdim=True)).abs()
    if soft_cap or logit_bias is not None:
        argument += 2 * (z.abs() + shift.abs()).nan_to_num(0, 0).amax(1, keepdim=True)
    roundings = 16 + 4 * argument.nan_to_num(0, 0) + math.sqrt(z.shape[1])
    return (z + shift).softmax(1).nan_to_num(0), roundings * FP32_EPS


def sigmoid(logits):
    z = logits.double()
    return z.sigmoid().nan_to_num(0), (16 - 4 * z.nan_to_num(0, 0, 0).clamp(-200, 0)) * FP32_EPS


def given(logits):
    p = logits.double().nan_to_num(0, 0, 0)
    return p, torch.full_like(p, 8 * FP32_EPS)  # for renormalising and scaling


SCORERS = {"softmax": softmax, "sigmoid": sigmoid, "none": given}


def ranks(p, relative, bias):
    """What the experts are ranked by, and how far from that an fp32 rank may be."""
    score = p if bias is None else (p + bias).nan_to_num(-1e300, 1e300, -1e300)
    return score, p.abs() * relative + score.abs() * FP32_EPS + UNDERFLOW


def assert_routed(weights, ids, p, relative, renormalize=False, bias=None, scale=1.0, barred=None):
    """`p` and `relative` come from a scorer. `barred` marks experts that may not be chosen."""
    (tokens, k), experts = ids.shape, p.shape[1]
    ids = bits(ids).long()
    assert_all((ids >= 0) & (ids < experts), "id out of range", id=ids)
    slots = torch.arange(k, device=ids.device).expand(tokens, k)
    rank = ids.new_full((tokens, experts), k).scatter_(1, ids, slots)
    assert_all(rank.gather(1, ids) == slots, "repeated id", id=ids)

    score, slack = ranks(p, relative, bias)
    if barred is not None:
        assert_all(~barred.gather(1, ids), "chosen from a dropped group", id=ids)
        score = score.masked_fill(barred, -INF)
    # Only scores that fp32 cannot tell apart may come in the wrong order.
    least = score - slack
    best_left_out = least.masked_fill(rank < k, -INF).amax(1, keepdim=True)
    rivals = torch.cat([least.gather(1, ids), best_left_out], 1).flip(1).cummax(1).values.flip(1)
    assert_all((score + slack).gather(1, ids) >= rivals[:, 1:], "not best first", id=ids)

    ordered, order = score.sort(dim=1, stable=True)
    tied, in_order = ordered.diff() == 0, rank.gather(1, order).diff() >= 0
    assert_all(~tied | in_order, "a tie went to the higher index", expert=order)

    exact, relative = p.gather(1, ids), relative.gather(1, ids)
    if renormalize:
        exact = (exact / exact.sum(1, keepdim=True)).nan_to_num(0)
        relative = relative + (exact * relative).sum(1, keepdim=True)
    error = exact.abs() * relative + UNDERFLOW * (exact != 0)
    assert_rounded_once(weights, exact * scale, error * abs(scale))


def outputs(rig, tokens, k, id_type=torch.int32):
    ids = rig.output(tokens, k, dtype=id_type, strides="any")
    return rig.output(tokens, k, dtype=torch.float32), ids
