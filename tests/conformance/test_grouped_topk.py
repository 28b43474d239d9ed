"""topk_sigmoid and grouped_topk, against float64."""

import pytest
import torch

import llm_kernels as K

from .calls import Call, free
from .cases import FLOATS, INDEX_TYPES, INF, NAN, each_float, ladder, sweep
from .compare import assert_all_same_bits, bits
from .routing import SCORERS, assert_routed, each_expert_count, outputs, ranks, sigmoid

each_scoring = pytest.mark.parametrize("scoring", SCORERS)


def by_sigmoid(rig, logits, k, bias=None, **options):
    out = outputs(rig, len(logits), k, rig.random.choice(INDEX_TYPES))
    weights, ids = rig.run(Call(K.topk_sigmoid, logits, k, bias=free(bias), **options, out=out))
    assert_routed(weights, ids, *sigmoid(logits), bias=bias, **options)
    return weights, bits(ids)


def grouped_call(rig, logits, k, groups, kept, scoring="none", bias=None, **options):
    out = outputs(rig, len(logits), k, rig.random.choice(INDEX_TYPES))
    options |= {"num_groups": groups, "kept_groups": kept, "scoring": scoring, "bias": free(bias)}
    return Call(K.grouped_topk, logits, k, **options, out=out)


def dropped_experts(p, relative, bias, groups, kept):
    """Marks those of the worst groups, and the rows where fp32 must find the same groups."""
    score, slack = (each.unflatten(1, (groups, -1)) for each in ranks(p, relative, bias))
    best, places = score.topk(1 if bias is None or groups == 1 else 2)
    merits, order = best.sum(2).sort(descending=True, stable=True)
    doubt = 2 * slack.gather(2, places).sum(2).gather(1, order)
    gaps = merits[:, :kept, None] - merits[:, None, kept:]
    clear = (gaps == 0) | (gaps > doubt[:, :kept, None] + doubt[:, None, kept:])
    return (order.argsort() >= kept).repeat_interleave(score.shape[2], 1), clear.flatten(1).all(1)


def check_groups(rig, logits, groups, kept, k, scoring):
    """Returns the number of rows whose choice could be judged."""
    size = logits.shape[1] // groups
    logits = logits.abs() if scoring == "none" else logits  # so that sums do not cancel
    spread = 1 / (groups * size) if scoring == "softmax" else 0.3
    bias = rig.normal(groups * size, std=spread) if size > 1 and rig.random.random() < 0.6 else None
    options = {"renormalize": rig.random.random() < 0.5, "scale": rig.random.choice((1.0, 2.5))}
    weights, ids = rig.run(grouped_call(rig, logits, k, groups, kept, scoring, bias, **options))

    p, relative = SCORERS[scoring](logits)
    barred, clear = dropped_experts(p, relative, bias, groups, kept)
    *results, barred = (each[clear] for each in (weights, ids, p, relative, barred))
    assert_routed(*results, bias=bias, barred=barred, **options)
    return clear.sum()


def by_groups(rig, tokens, groups, size, kept, k, scoring):
    logits = rig.normal(tokens, groups * size, dtype=rig.random.choice(FLOATS))
    assert 2 * check_groups(rig, logits, groups, kept, k, scoring) >= tokens


def test_literal_sigmoid(rig):
    logits = rig.tensor([[1, 3, 1 / 3, 1]]).log()
    weights, ids = by_sigmoid(rig, logits, 2)
    assert ids.tolist() == [[1, 0]]
    torch.testing.assert_close(weights, rig.tensor([[3 / 4, 1 / 2]]))
    weights, ids = by_sigmoid(rig, logits, 2, rig.tensor([0, 0, 1, 0]), renormalize=True, scale=4.0)
    assert ids.tolist() == [[2, 1]]
    torch.testing.assert_close(weights, rig.tensor([[1, 3]]))


@sweep("counts", sorted({*ladder(4096, steps=(1, 8)), 160, 320}), large_above=33)
def test_sigmoid_expert_counts(rig, counts):
    for experts in counts:
        logits = rig.normal(5, experts, dtype=rig.random.choice(FLOATS), std=2.0)
        bias = rig.random.choice((None, rig.normal(experts, std=0.3)))
        k = min(experts, rig.random.choice((1, 2, 8, 70)))
        by_sigmoid(rig, logits, k, bias, renormalize=rig.random.random() < 0.5, scale=2.5)


@each_float
@each_expert_count
def test_sigmoid_of_extreme_logits(rig, dtype, experts):
    logits = rig.normal(4, experts, dtype=dtype)
    logits[0] -= 60  # small scores keep their relative accuracy
    logits[1], logits[2], logits[3, 0], logits[3, 2], logits[3, 5] = NAN, -INF, NAN, 50, INF
    weights, ids = by_sigmoid(rig, logits[:3], 2, renormalize=True)
    assert (weights[1:].tolist(), ids[1:].tolist()) == ([[0, 0]] * 2, [[0, 1]] * 2)

    # A NaN spoils no other expert, and scores that round to 1 are tied.
    weights, ids = by_sigmoid(rig, logits[3:], experts)
    assert (weights[0, [0, 1, -1]].tolist(), ids[0, [0, 1, -1]].tolist()) == ([1, 1, 0], [2, 5, 0])


def test_literal_groups(rig):
    scores, zeros = rig.tensor([[8, 0, 0, 5, 6, 0, 1, 7, 1]]), rig.tensor([0] * 9)
    for bias, options, want in [
        (None, {}, ([8, 7, 1], [0, 7, 6])),  # a group is as good as its best
        (zeros, {}, ([8, 6, 5], [0, 4, 3])),  # or its best two, and the tie goes to the first
        (rig.tensor([0] * 8 + [9]), {}, ([1, 7, 6], [8, 7, 4])),
        (None, {"renormalize": True, "scale": 4.0}, ([2, 1.75, 0.25], [0, 7, 6])),
    ]:
        weights, ids = rig.run_exact(grouped_call(rig, scores, 3, 3, 2, bias=bias, **options))
        assert (weights[0].tolist(), ids[0].tolist()) == want


@each_scoring
@sweep("counts", [*ladder(1100), 9001], large_above=4)
def test_deepseek_v3_at_any_token_count(rig, scoring, counts):
    for tokens in counts:
        by_groups(rig, tokens, 8, 32, 4, 8, scoring)


@each_scoring
@sweep("sizes", [*ladder(130), 20, 500, 2048], large_above=5)
def test_group_sizes_and_counts(rig, scoring, sizes):
    for size in sizes:
        counts = [count for count in (1, 2, 3, 4, 7, 8, 16, 31, 32) if count * size <= 4096]
        for groups in {counts[-1], *rig.random.choices(counts, k=3)}:
            kept = rig.random.randint(1, groups)
            k = min(kept * size, rig.random.choice((1, 6, 8, 70)))
            by_groups(rig, 4, groups, size, kept, k, scoring)


@pytest.mark.parametrize(
    ("groups", "size"),
    [(4, 2), (3, 20), (8, 32), *(pytest.param(n, 128, marks=pytest.mark.large) for n in (5, 32))],
)
def test_ties_and_values_that_are_not_finite(rig, groups, size):
    """Whole numbers leave no doubt, so the ids must be the reference's."""
    scores = rig.integers(-3, 3, 6, groups * size).float()
    scores[0], scores[1], scores[2] = 1.0, NAN, 0.0
    scores[2, ::2], scores[3, ::3], scores[3, 1::3] = -0.0, INF, -INF
    whole = rig.integers(-2, 2, groups * size).float()
    odd = whole.clone()
    odd[0], odd[1:size], odd[size : 2 * size], odd[-1] = INF, -INF, NAN, INF
    for bias in (None, whole, odd, torch.full_like(whole, NAN)):
        call = grouped_call(rig, scores, min(2 * size, 70), groups, 2, bias=bias)
        (weights, ids), (want_weights, want_ids) = rig.run(call), rig.reference(call)
        assert (weights.tolist(), ids.tolist()) == (want_weights.tolist(), want_ids.tolist())


def test_a_dropped_group_loses_to_any_rank(rig):
    scores, bias = rig.tensor([[1, 1, 1, 2, 2, 2]]), rig.tensor([0, 0, 0, -INF, 0, 0])
    assert rig.run_exact(grouped_call(rig, scores, 3, 2, 1, bias=bias))[1].tolist() == [[4, 5, 3]]


def test_a_sum_that_is_not_positive_is_not_renormalised(rig):
    scores = rig.tensor([[-1, -2, -3, -4], [1, -1, -3, -4]])
    weights, _ = rig.run_exact(grouped_call(rig, scores, 2, 2, 1, renormalize=True, scale=2.0))
    assert weights.tolist() == [[-2, -4], [2, -2]]


@pytest.mark.parametrize("experts", [4, 64])
def test_a_sum_with_no_finite_reciprocal_is_renormalised(rig, experts):
    scores = rig.tensor([[3 * 2.0**-140, 2.0**-140] + [0] * (experts - 2)])
    weights, _ = rig.run_exact(grouped_call(rig, scores, 2, 2, 1, renormalize=True))
    assert weights.tolist() == [[0.75, 0.25]]


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_keeping_every_group_is_plain_topk(rig, tokens, scoring):
    logits, options = rig.normal(tokens, 64), {"bias": rig.normal(64) / 50, "renormalize": True}
    want = rig.run(Call(getattr(K, f"topk_{scoring}"), logits, 6, **options))
    call = Call(K.grouped_topk, logits, 6, num_groups=4, kept_groups=4, scoring=scoring, **options)
    assert_all_same_bits(rig.run(call), want)
