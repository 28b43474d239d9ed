"""Answers that are representable, although a plain formula's intermediates are not."""

import pytest
import torch

import llm_kernels as K

from .calls import Call, free, in_place
from .cases import INF, NAN, each
from .compare import FP32_EPS, assert_all_same_bits, assert_rounded_once, assert_same_bits

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
each_wide_float = each("dtype", (torch.bfloat16, torch.float32))
# Part of a warp, a warp with one score a lane or several, and a block.
each_expert_count = pytest.mark.parametrize("experts", [8, 32, 60, 256, 520])


@pytest.fixture(params=["backend", "reference"])
def run(request, rig):
    """A reference also serves as a composite, so it is held to the same values."""
    return rig.run if request.param == "backend" else rig.reference


def quantise(rig, run, x, scale=None, fp8=FN, **options):
    out = rig.output(*x.shape, dtype=fp8)
    codes, *scale = run(Call(K.scaled_fp8_quant, x, free(scale), out=out, **options))
    return codes.float(), *scale


@each_wide_float
@pytest.mark.parametrize("repeats", [1, 8, 4096, 48_000])  # to a block, a cluster and a grid
def test_per_tensor_fp8_of_tiny_values(rig, run, dtype, repeats):
    x = rig.tensor([[1e-36, 0, -5e-37]], dtype).repeat(1, repeats)
    for fp8, top in [(FN, 448), (FNUZ, 224)]:
        codes, scale = quantise(rig, run, x / (448 / top), fp8=fp8)
        assert torch.equal(codes, rig.tensor([[top, 0, -top / 2]]).repeat(1, repeats))
        assert scale.item() == pytest.approx(x.max().item() / 448, rel=1e-5, abs=0)


@each_wide_float
@pytest.mark.parametrize("repeats", [1, 8])
def test_static_fp8_scales_with_no_normal_reciprocal(rig, run, dtype, repeats):
    table = [
        (0.0, [0, 2.0**-133, -1, 3e38, 0], [0, 448, -448, 448, 0]),
        (2.0**-130, [0, 3 * 2.0**-130, -(2.0**-133), 1, -3e38], [0, 3, -0.125, 448, -448]),
        (-(2.0**-128), [0, 5 * 2.0**-128, -(2.0**-120), 1, 0], [0, -5, 256, -448, 0]),
        (3 * 2.0**126, [0, 3 * 2.0**126, -9 * 2.0**122, 1, -INF], [0, 1, -0.1875, 0, -448]),
        (NAN, [0, 1, -1, 0, 0], [0, 448, 448, 0, 0]),
        (0.5, [0, 1, -3, 1e30, 0], [0, 2, -6, 448, 0]),
    ]
    scales, x, want = (rig.tensor(column) for column in zip(*table, strict=True))
    x, want = x.to(dtype).repeat(1, repeats), want.repeat(1, repeats)
    for row, scale in enumerate(scales):
        assert torch.equal(quantise(rig, run, x[row, None], scale[None])[0], want[row, None])
    assert torch.equal(quantise(rig, run, x, scales[:, None])[0], want)
    assert torch.equal(quantise(rig, run, x.view(1, -1), scales[None])[0], want.view(1, -1))


@each_wide_float
def test_dynamic_fp8_at_both_ends_of_the_range(rig, run, dtype):
    x = rig.tensor([[7 * 2.0**125, 0, -7 * 2.0**124, 1] * 4, [0, 1e-38, 0, 0] * 4], dtype)
    want = [[448, 0, -224, 0] * 4, [0] * 16]
    for per_token in (False, True):
        assert quantise(rig, run, x, per_token=per_token)[0].tolist() == want
    for power_of_two in (False, True):
        call = Call(K.per_group_fp8_quant, x, 8, eps=1e-30, power_of_two_scales=power_of_two)
        codes, scales = run(call)
        assert (codes.float() * scales.repeat_interleave(8, 1))[0].tolist() == (
            x[0].where(x[0] != 1, 0).tolist()
        )
        assert not codes.float()[1].any()


def rows_of_every_size(rig, hidden, dtype):
    """Ordinary rows lie between the others, with which they may share a warp."""
    sizes = [1e30, 1, 3e38, 1e-30, 1, 1e19, 1e-20, 1e-23, 1e-39, 2e-40, 1e-15, 1]
    x = rig.normal(len(sizes), hidden).clamp(-2, 2).double() / 2
    x[:, 0] = 1
    x[0, 1:3] = 1e-33  # its result is normal, and so small that scaling it down first loses it
    return (x * rig.tensor(sizes, torch.float64)[:, None]).to(dtype) + 0.0  # no -0


def assert_normalised(got, x, weight, eps):
    x, eps = x.double(), torch.tensor(eps).item()
    exact = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.double()
    assert_rounded_once(got, exact, exact.abs() * 16 * FP32_EPS + 2.0**-147)


@each_wide_float
@pytest.mark.parametrize("hidden", [5, 64, 200, 1032, 33_000])
@pytest.mark.parametrize("eps", [0.0, 1e-44, 1e-6, 3e38])
def test_norms_of_rows_whose_squares_leave_the_range(rig, run, dtype, hidden, eps):
    x = rows_of_every_size(rig, hidden, dtype)
    for offset, weight_type in [(0.0, dtype), (1.0, torch.float32)]:
        weight = (1 + rig.normal(hidden, std=0.1)).to(weight_type)
        (got,) = run(Call(K.rms_norm, x, weight, eps, weight_offset=offset))
        assert_normalised(got, x, weight.float() + offset, eps)

        halves = x / 2, x - x / 2
        call = Call(K.fused_add_rms_norm, *map(in_place, halves), weight, eps, weight_offset=offset)
        assert_all_same_bits(run(call), [got, halves[0] + halves[1]])

        fusion, residual = K.fused_add_rms_norm_fp8_quant, in_place(halves[1])
        _, *fused = run(Call(fusion, halves[0], residual, weight, eps, weight_offset=offset))
        assert_all_same_bits(fused, run(Call(K.scaled_fp8_quant, got, per_token=True)))


@each_wide_float
@pytest.mark.parametrize(("copies", "hidden"), [(1, 64), (24, 200), (3, 2056)])
def test_a_rescaled_row_and_its_neighbours_do_not_depend_on_the_batch(rig, dtype, copies, hidden):
    x = rows_of_every_size(rig, hidden, dtype)
    alone = torch.cat([rig.run(Call(K.rms_norm, row[None], None, 0.0))[0] for row in x])
    (together,) = rig.run(Call(K.rms_norm, x.repeat(copies, 1), None, 0.0))
    assert_same_bits(together, alone.repeat(copies, 1))


@each_wide_float
def test_norms_of_rows_that_are_not_finite(rig, run, dtype):
    x = rig.tensor([[INF, 1e30, -1, 0], [NAN, 1e30, 1e-30, 0], [0, 0, 0, 0]], dtype)
    (got,) = run(Call(K.rms_norm, x, None, 1e-40))
    want = rig.tensor([[NAN, 0, 0, 0], [NAN] * 4, [0] * 4], dtype)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def assert_weights(weights, want):
    torch.testing.assert_close(weights.double(), want.double(), rtol=2e-5, atol=1e-37)


def descending(rig, experts, tops):
    """Rows that fall by 1/2 from each of `tops`, and the experts in that order."""
    order = rig.tensor(rig.random.sample(range(experts), experts), torch.int64)
    return rig.tensor(tops)[:, None] - order.argsort() / 2, order


@each_expert_count
@pytest.mark.parametrize("k", [1, 3, 8, 20])
def test_tiny_sigmoids_keep_their_order_and_ratios(rig, run, experts, k):
    k = min(k, experts)
    logits, order = descending(rig, experts, [-85, 1, -100, -200, -79, 0, -87, -103, -3000])
    logits[0, order[0]], logits[2, order[0]] = -60, -12  # only the others underflow
    want = torch.nn.functional.logsigmoid(logits.double())[:, order[:k]].softmax(1) * 2.5
    options = dict(scoring="sigmoid", renormalize=True, scale=2.5)
    for call in [
        Call(K.topk_sigmoid, logits, k, renormalize=True, scale=2.5),
        Call(K.topk_sigmoid, logits, k, renormalize=True, scale=2.5, bias=-order.argsort().float()),
        Call(K.moe_route, logits, k, block_size=4, **options),
    ]:
        weights, ids, *_ = run(call)
        assert ids.tolist() == [order[:k].tolist()] * len(logits)
        assert_weights(weights, want)
    assert run(Call(K.topk_sigmoid, logits, k))[1].tolist() == ids.tolist()


@each_expert_count
def test_tiny_sigmoids_choose_their_group(rig, run, experts):
    logits = rig.tensor([[-300.0] * experts] * 2, torch.bfloat16)
    logits[:, -2:], logits[:, 0], logits[1, 1] = rig.tensor([-201, -200]), -202, NAN
    call = Call(K.grouped_topk, logits, 2, num_groups=4, kept_groups=1, renormalize=True)
    weights, ids = run(call)
    assert ids.tolist() == [[experts - 1, experts - 2]] * 2
    assert_weights(weights, rig.tensor([[1, 0]] * 2).softmax(1))


@each_expert_count
def test_a_bias_chooses_softmaxes_that_underflow(rig, run, experts):
    logits, bias = rig.tensor([[0.0] * experts] * 8), rig.tensor([0.0] * experts)
    bias[-3:] = rig.tensor([4, 3, 2])
    logits[:, -3:] = rig.tensor([-1, 0, -2.5]) - rig.tensor([[95], [1], [200], [3000]] * 2)
    logits[4, 0], logits[5, -3:], logits[6, 0], logits[7, -1] = NAN, -INF, INF, -INF
    want = logits[:, -3:].double().softmax(1)
    want[4:7] = 0
    for call in [
        Call(K.topk_softmax, logits, 3, renormalize=True, bias=bias),
        Call(K.moe_route, logits, 3, block_size=4, renormalize=True, bias=bias),
        Call(K.grouped_topk, logits, 3, num_groups=2, kept_groups=1, scoring="softmax",
             renormalize=True, bias=bias),
    ]:  # fmt: skip
        weights, ids, *_ = run(call)
        assert ids.tolist() == [[experts - 3, experts - 2, experts - 1]] * 8
        assert_weights(weights, want)


@each_expert_count
def test_given_scores_whose_sum_overflows(rig, run, experts):
    scores = rig.tensor([[-3.3e38] * experts] * 4)
    scores[:, :4] = rig.tensor(
        [[3e38, 3e38, 2e38, 1e38], [4, 3, 2, 1], [3e38, 2e38, -1e38, -3e38], [-2e38] * 4]
    )
    options = dict(num_groups=1, kept_groups=1, scoring="none", renormalize=True)
    weights, ids = run(Call(K.grouped_topk, scores, 4, **options))
    chosen = scores[:, :4].double()
    assert ids.tolist() == [[0, 1, 2, 3]] * 4
    assert_weights(weights[:3], chosen[:3] / chosen[:3].sum(1, keepdim=True))
    assert_weights(weights[3], chosen[3])  # its sum is not positive


# The low-rank values are 81,920, which fp16 cannot hold, and 2^-28, which it would round to 0.
@pytest.mark.parametrize(
    ("x", "a", "b", "want"), [(40, 0.5, 2**-12, 320), (2**-20, 2**-20, 2**15, 2**-9)]
)
@pytest.mark.parametrize("tokens", [1, 256])
def test_fp16_lora_with_low_rank_values_outside_fp16(rig, run, tokens, x, a, b, want):
    hidden, rank, width = 4096, 16, 64

    def full(value, *shape, dtype=torch.float16):
        return rig.tensor(value, dtype).expand(shape).clone()

    input, down, up = full(x, tokens, hidden), full(a, 1, rank, hidden), full(b, 1, width, rank)
    low_rank = full(x * a * hidden, tokens, rank, dtype=torch.float32)
    out = in_place(full(want, tokens, width))
    indices, lengths = full(0, tokens, dtype=torch.int32), full(tokens, 1, dtype=torch.int32)
    for call in [
        Call(K.add_lora, out, input, down, up, indices),
        Call(K.add_lora, out, input, down, up, indices[:1], seq_lens=lengths),
        Call(K.bgmv_expand, low_rank, up, out, indices),
        Call(K.sgmv_expand, low_rank, up, out, lengths, indices[:1]),
    ]:
        assert_same_bits(run(call)[0], full(2 * want, tokens, width))
    shrunk = rig.output(tokens, rank, dtype=torch.float32)
    assert_same_bits(run(Call(K.bgmv_shrink, input, down, shrunk, indices))[0], low_rank)
