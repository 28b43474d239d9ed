"""topk_softmax, against float64."""

import pytest
import torch

import llm_kernels as K
from llm_kernels.compat import sglang, vllm

from .calls import Call, free
from .cases import FLOATS, INDEX_TYPES, INF, NAN, each, each_float, ladder, sweep
from .compare import bits
from .routing import assert_routed, each_expert_count, outputs, softmax


def route(rig, logits, k, renormalize=False, bias=None, id_type=None):
    out = outputs(rig, len(logits), k, id_type or rig.random.choice(INDEX_TYPES))
    call = Call(K.topk_softmax, logits, k, renormalize=renormalize, bias=free(bias), out=out)
    weights, ids = rig.run(call)
    assert_routed(weights, ids, *softmax(logits), renormalize, bias)
    return weights, bits(ids)


def route_random(rig, tokens, experts, k, dtype):
    logits = rig.normal(tokens, experts, dtype=dtype, std=2.0)
    bias = rig.random.choice((None, rig.normal(experts, std=1 / experts)))
    route(rig, logits, k, rig.random.random() < 0.5, bias)


@each("id_type", (*INDEX_TYPES, torch.uint32))
def test_literal_values(rig, id_type):
    logits = rig.tensor([[1, 4, 2, 1], [1, 1, 1, 1]]).log()
    for renormalize, bias, want_weights, want_ids in [
        (False, None, [[1 / 2, 1 / 4], [1 / 4, 1 / 4]], [[1, 2], [0, 1]]),
        (True, None, [[2 / 3, 1 / 3], [1 / 2, 1 / 2]], [[1, 2], [0, 1]]),
        (False, rig.tensor([0, 0, 0, 0.5]), [[1 / 8, 1 / 2], [1 / 4, 1 / 4]], [[3, 1], [3, 0]]),
        (True, rig.tensor([-9, -7, -8, -6]), [[1 / 5, 4 / 5], [1 / 2, 1 / 2]], [[3, 1], [3, 1]]),
    ]:
        weights, ids = route(rig, logits, 2, renormalize, bias, id_type)
        assert ids.tolist() == want_ids
        torch.testing.assert_close(weights, rig.tensor(want_weights), rtol=1e-6, atol=0)


@each_float
@sweep("counts", sorted({*ladder(4096, steps=(1, 8)), 60, 160, 320, 576}), large_above=72)
def test_expert_counts(rig, dtype, counts):
    for experts in counts:
        route_random(rig, 5, experts, min(experts, rig.random.choice((1, 2, 6, 8))), dtype)


@pytest.mark.large
@each_float
def test_long_rows_at_each_way_to_choose(rig, dtype):
    for experts in (513, 768, 769, 1025, 2049):
        for k in (8, 16, 17, 33, 129):
            route_random(rig, 5, experts, k, dtype)


@each_expert_count
def test_k_up_to_the_expert_count(rig, experts):
    for k in {*ladder(min(experts, 130)), experts // 2, experts - 1, experts}:
        route_random(rig, 2, experts, k, rig.random.choice(FLOATS))


@sweep("counts", [*ladder(4100), 70_001], large_above=33)
def test_token_counts(rig, counts):
    for tokens in counts:
        for experts in [8] if tokens > 4100 else [rig.random.choice((3, 8, 16, 60)), 256]:
            route_random(rig, tokens, experts, min(experts // 2, 8), rig.random.choice(FLOATS))


@each_float
@each_expert_count
def test_ties_go_to_the_lowest_index(rig, dtype, experts):
    logits = rig.integers(-2, 2, 5, experts).to(dtype)
    logits[0], logits[1, ::2], logits[1, 1::2] = 3.0, -0.0, 0.0
    for k in (3, min(experts, 40)):
        _, ids = route(rig, logits, k)
        assert ids[:2].tolist() == [list(range(k))] * 2
        route(rig, logits, k, bias=rig.integers(-1, 1, experts).float())


@each_expert_count
def test_close_logits_are_not_tied(rig, experts):
    """Packing the index into a probability's low bits would lose these."""
    logits = torch.arange(experts, device=rig.home)[None] * 2.0**-20
    _, ids = route(rig, logits, 4)
    assert ids.tolist() == [[experts - 1, experts - 2, experts - 3, experts - 4]]


@each_float
@each_expert_count
def test_extreme_logits(rig, dtype, experts):
    logits = rig.normal(4, experts, dtype=dtype)
    logits[0] += 6e4
    logits[1] -= 6e4
    logits[2, ::2] = -INF
    logits[3] *= 8
    route(rig, logits, 6, renormalize=True)

    # The ranking is by probability, so logits that underflow are tied with -inf.
    logits = torch.linspace(-400, -200, experts, device=rig.home).to(dtype)[None]
    logits[0, 1], logits[0, 5] = -INF, 0.0
    weights, ids = route(rig, logits, 4, renormalize=True)
    assert (weights.tolist(), ids.tolist()) == ([[1, 0, 0, 0]], [[5, 0, 1, 2]])


@each_float
@each_expert_count
@pytest.mark.parametrize("renormalize", [False, True])
def test_rows_that_are_not_finite(rig, dtype, experts, renormalize):
    logits = rig.normal(11, experts, dtype=dtype)
    logits[1], logits[3, -1], logits[5, experts // 2], logits[7], logits[9] = (
        NAN, NAN, INF, -INF, INF,
    )  # fmt: skip
    weights, ids = route(rig, logits, 4, renormalize)
    assert weights[1::2].tolist() == [[0.0] * 4] * 5
    assert ids[1::2].tolist() == [[0, 1, 2, 3]] * 5
    route(rig, logits, 4, renormalize, bias=rig.normal(experts))


@each_expert_count
def test_a_bias_that_is_not_finite(rig, experts):
    logits, bias = rig.normal(3, experts), rig.normal(experts)
    bias[0], bias[1], bias[2], bias[4], bias[6] = -INF, NAN, -INF, INF, INF
    _, ids = route(rig, logits, experts, bias=bias)
    assert ids[:, [0, 1, -3, -2, -1]].tolist() == [[4, 6, 0, 1, 2]] * 3
    _, ids = route(rig, logits, 3, bias=torch.full_like(bias, NAN))
    assert ids.tolist() == [[0, 1, 2]] * 3


@each_expert_count
@each("id_type", INDEX_TYPES)
def test_vllm_source_rows_and_padding(rig, experts, id_type):
    tokens, k = 7, 3
    logits, padding = rig.normal(tokens, experts), rig.tensor([0, 1, 0, 0, 1, 1, 0], torch.bool)
    rows = rig.output(tokens, k, dtype=torch.int32)
    out = outputs(rig, tokens, k, id_type)
    weights, ids, rows = rig.run(Call(vllm.topk_softmax, *out, rows, logits, True, None, padding))
    _, unpadded = route(rig, logits, k, True, id_type=id_type)
    assert_routed(weights, unpadded, *softmax(logits), True)
    assert ids.tolist() == unpadded.masked_fill(padding[:, None], -1).tolist()
    assert rows.tolist() == [[slot * tokens + t for slot in range(k)] for t in range(tokens)]


@each_float
@each_expert_count
def test_sglang_soft_cap_and_logit_bias(rig, dtype, experts):
    logits = rig.normal(5, experts, dtype=dtype, std=2.0)
    for cap, bias in [(3.0, None), (0.0, rig.normal(experts)), (30.0, rig.normal(experts))]:
        call = Call(sglang.topk_softmax, *outputs(rig, 5, 4), logits, cap > 5, cap, free(bias))
        assert_routed(*rig.run(call), *softmax(logits, cap, bias), cap > 5)


@pytest.mark.parametrize("experts", [8, 60, 512])
@pytest.mark.parametrize("tokens", [0, 3])
def test_allocated_results(rig, tokens, experts):
    logits = rig.normal(tokens, experts, dtype=torch.bfloat16)
    weights, ids = rig.run(Call(K.topk_softmax, logits, 2))
    assert (weights.dtype, ids.dtype, ids.shape) == (torch.float32, torch.int32, (tokens, 2))
    assert_routed(weights, ids, *softmax(logits))
