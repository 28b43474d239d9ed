"""moe_sum: exactly an fp32 sum in slot order, scaled, then rounded once."""

import pytest
import torch

import llm_kernels as K

from .calls import Call, free
from .cases import FLOATS, INDEX_TYPES, INF, NAN, each_float, each_index_type, ladder, sweep
from .compare import FP32_EPS, assert_rounded_once, assert_same_values


def total(rig, x, scale=1.0, ids=None, expert_map=None):
    out = rig.output(x.shape[0], x.shape[2], dtype=x.dtype)
    options = {"scale": scale, "topk_ids": free(ids), "expert_map": free(expert_map)}
    return rig.run_exact(Call(K.moe_sum, free(x), **options, out=out), assert_same_values)[0]


def total_random(rig, tokens, k, hidden, dtype):
    x, scale = rig.normal(tokens, k, hidden, dtype=dtype), rig.random.choice((1.0, 2.5, -0.3))
    ids = rig.random.choice((None, None, rig.integers(-1, 3, tokens, k)))
    total(rig, x, scale, ids)


@each_float
@pytest.mark.parametrize("hidden", [1, 64])
def test_literal_values(rig, dtype, hidden):
    half_ulp = torch.finfo(dtype).eps / 2
    table = [
        ([1, 2, 3, 4], 10),
        ([2**15, 2**-10, -(2**15), 2**-12], 2**-12),  # any other order gives another sum
        ([2**-10, 2**15, 0, -(2**15)], 0),
        ([1, half_ulp, half_ulp, 0], 1 if dtype == torch.float32 else 1 + 2 * half_ulp),
        ([2**15, 2**15, 2**15, -(2**15)], 2**16),  # past fp16 until it is scaled
        ([INF, 1, 1, 1], INF),
        ([INF, -INF, 1, 1], NAN),
    ]
    x = rig.tensor([slots for slots, _ in table], dtype)[..., None].expand(-1, -1, hidden)
    want = rig.tensor([[value / 2] * hidden for _, value in table], dtype)
    assert_same_values(total(rig, x, 0.5), want)


@each_index_type
def test_literal_skipped_slots(rig, index_type):
    x = rig.tensor([[[1], [2], [4], [8]]])
    ids, expert_map = rig.tensor([[0, -1, 1, 7]], index_type), rig.tensor([-1, 0], index_type)
    assert total(rig, x, ids=ids).tolist() == [[13]]
    assert total(rig, x, ids=ids, expert_map=expert_map).tolist() == [[4]]
    assert total(rig, x, ids=ids, expert_map=expert_map[:0]).tolist() == [[0]]


@each_float
def test_slot_counts(rig, dtype):
    for k in [*range(21), 33, 65]:
        for hidden in (13, 264):
            x = rig.normal(3, k, hidden, dtype=dtype)
            total(rig, x)
            total(rig, x, 0.7, rig.integers(-1, 3, 3, k))


@each_float
@sweep("widths", [0, *ladder(18_944, steps=(1, 8))], large_above=264)
def test_widths(rig, dtype, widths):
    for hidden in widths:
        total_random(rig, 3, rig.random.choice((2, 6, 8)), hidden, dtype)


@sweep("counts", [*ladder(4100), 70_001], large_above=33)
def test_token_counts(rig, counts):
    for tokens in counts:
        for hidden in [8] if tokens > 4100 else [rig.random.choice((5, 24)), 520]:
            total_random(rig, tokens, rig.random.choice((2, 4)), hidden, rig.random.choice(FLOATS))


@pytest.mark.large
def test_model_shape(rig):
    total(rig, rig.normal(257, 8, 7168, dtype=torch.bfloat16), 2.5)


@each_float
@each_index_type
@pytest.mark.parametrize("hidden", [7, 256])
def test_skipped_slots_are_not_read(rig, dtype, index_type, hidden):
    experts = 12
    ids = rig.spoil(rig.integers(0, experts, 11, 7, dtype=index_type), experts)
    x = rig.normal(11, 7, hidden, dtype=dtype)
    x[ids < 0] = NAN
    assert total(rig, x, ids=ids).isfinite().all()

    x[(ids >= experts) | (ids % 2 == 1)] = NAN
    for map_type in INDEX_TYPES:
        remote = rig.tensor([-1, -2, torch.iinfo(map_type).min] * 2, map_type)
        expert_map = torch.stack([rig.integers(0, 6, 6, dtype=map_type), remote], 1).flatten()
        assert total(rig, x, ids=ids, expert_map=expert_map).isfinite().all()


@each_float
def test_subnormals(rig, dtype):
    x = rig.normal(2, 4, 64, dtype=dtype, std=torch.finfo(dtype).tiny / 8)
    assert total(rig, x).count_nonzero() > 64


@each_float
@pytest.mark.parametrize("hidden", [5, 264])
def test_router_weights(rig, dtype, hidden):
    """No product is rounded to 16 bits, and the weight of a skipped slot does not count."""
    for k in (0, 1, 2, 4, 6, 8, 19):
        x, out = rig.normal(3, k, hidden, dtype=dtype), rig.output(3, hidden, dtype=dtype)
        weights = rig.normal(3, k, dtype=rig.random.choice(FLOATS))
        for ids in (None, rig.integers(-1, 2, 3, k)):
            terms = 2.5 * x.double() * weights[..., None]
            if ids is not None:
                terms[ids < 0], weights[ids < 0] = 0, NAN
            options = {"topk_weights": free(weights), "topk_ids": free(ids), "out": out}
            (got,) = rig.run(Call(K.moe_sum, free(x), scale=2.5, **options))
            assert_rounded_once(got, terms.sum(1), terms.abs().sum(1) * (k + 2) * FP32_EPS)
