"""rms_norm and fused_add_rms_norm, against float64."""

import math

import pytest
import torch

import llm_kernels as K

from .calls import Call, in_place
from .cases import FLOATS, INF, NAN, each_float, ladder, sweep
from .compare import FP32_EPS, assert_all_same_bits, assert_rounded_once, assert_same_bits
from .layouts import outer_views

each_form = pytest.mark.parametrize("form", ["plain", "in_place", "residual"])


def assert_normalised(got, x, weight, eps, weight_offset=0.0):
    x = x.double()
    exact = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    exact = exact if weight is None else exact * (weight.double() + weight_offset)
    assert_rounded_once(got, exact, exact.abs() * (8 + math.sqrt(x.shape[-1]) / 2) * FP32_EPS)


def norm_in_place(x, weight, eps, **options):
    assert K.rms_norm(x, weight, eps, **options, out=x) is x


def normalise(rig, form, x, weight, eps=1e-6, residual=None, **options):
    if form == "plain":
        out = rig.output(*x.shape, dtype=x.dtype)
        (got,) = rig.run(Call(K.rms_norm, x, weight, eps, **options, out=out))
    elif form == "in_place":
        (got,) = rig.run(Call(norm_in_place, in_place(x), weight, eps, **options))
    elif form == "no_residual":
        (got,) = rig.run(Call(K.fused_add_rms_norm, in_place(x), None, weight, eps, **options))
    else:
        residual = torch.zeros_like(x) if residual is None else residual
        call = Call(K.fused_add_rms_norm, in_place(x), in_place(residual), weight, eps, **options)
        (got, total), x = rig.run(call), x + residual
        assert_same_bits(total.nan_to_num(), x.nan_to_num())
    assert_normalised(got, x, weight, eps, **options)
    return got


def normalise_random(rig, form, dtype, *shape):
    """Rows differ in size, and peak at their ends, where a loop may stop short."""
    x = rig.normal(*shape) * rig.normal(*shape[:-1], 1).exp()
    x[..., 0], x[..., -1] = 9.0, -11.0
    weight = rig.normal(shape[-1], dtype=dtype) if rig.random.random() < 0.75 else None
    normalise(rig, form, x.to(dtype), weight, residual=rig.normal(*shape, dtype=dtype))


@each_form
@each_float
def test_literal_values(rig, form, dtype):
    x, weight = rig.tensor([[1, -1, 3, 5], [0, 0, 0, 0]], dtype), rig.tensor([1, 2, -4, 0], dtype)
    got = normalise(rig, form, x, weight, eps=7.0)
    torch.testing.assert_close(got, rig.tensor([[0.25, -0.5, -3, 0], [0, 0, 0, 0]], dtype))


@each_form
@sweep("widths", [*ladder(33_000, steps=(1, 8)), 5120, 7168, 70_001, 2**17 + 8], large_above=72)
def test_widths(rig, form, widths):
    for hidden in widths:
        for dtype in FLOATS if hidden > 72 else [rig.random.choice(FLOATS)]:
            normalise_random(rig, form, dtype, 3, hidden)


@pytest.mark.parametrize("form", ["plain", "in_place", "residual", "no_residual"])
@each_float
@sweep("widths", [1, 7, 64, 100, 2048, 3584, 5377, 33_000, 70_000], large_above=100)
def test_a_weight_with_an_offset_or_in_fp32(rig, form, dtype, widths):
    """Gemma's small weights would be lost in a sum with 1 that is rounded to 16 bits."""
    for hidden in widths:
        x, residual = (rig.normal(3, hidden, dtype=dtype) for _ in range(2))
        for weight_type, offset in [(dtype, 1.0), (torch.float32, 0.0), (torch.float32, -0.5)]:
            weight = rig.normal(hidden, dtype=weight_type, std=0.01)
            normalise(rig, form, x, weight, residual=residual, weight_offset=offset)


@each_form
@sweep("counts", [*ladder(1100), 70_001], large_above=9)
def test_row_counts(rig, form, counts):
    for rows in counts:
        for hidden in [8] if rows > 1100 else [rig.random.choice((8, 64, 100, 128)), 2048]:
            normalise_random(rig, form, rig.random.choice(FLOATS), rows, hidden)


@each_form
@pytest.mark.parametrize("shape", [(40,), (3, 2, 40), (2, 3, 2, 64)], ids=str)
def test_ranks(rig, form, shape):
    normalise_random(rig, form, torch.bfloat16, *shape)


@pytest.mark.parametrize("hidden", [20, 64])
def test_outer_dimensions_that_do_not_merge(rig, hidden):
    x, residual = (rig.normal(2, 3, 4, hidden, dtype=torch.bfloat16) for _ in range(2))
    weight = rig.normal(hidden, dtype=x.dtype)
    for first, second in outer_views(rig, x, residual):
        K.fused_add_rms_norm(first, second, weight.to(rig.device), 1e-6)
        assert_normalised(first.to(rig.home), x + residual, weight, 1e-6)
        assert_same_bits(second.to(rig.home), x + residual)
        K.rms_norm(second, None, 1e-6, out=first)
        assert_normalised(first.to(rig.home), x + residual, None, 1e-6)


def test_the_heads_of_a_fused_qkv_in_place(rig):
    def norm_keys(qkv, weight):
        keys = qkv[:, 256:384].unflatten(1, (2, 64))
        K.rms_norm(keys, weight, 1e-6, out=keys)

    qkv, weight = rig.normal(5, 512, dtype=torch.float16), rig.normal(64, dtype=torch.float16)
    (got,) = rig.run(Call(norm_keys, in_place(qkv), weight))
    before, after = (each.unflatten(1, (8, 64)) for each in (qkv, got))
    assert_normalised(after[:, 4:6], before[:, 4:6], weight, 1e-6)
    assert_all_same_bits([after[:, :4], after[:, 6:]], [before[:, :4], before[:, 6:]])


@each_form
@each_float
def test_extreme_rows_leave_the_others_alone(rig, form, dtype):
    x = rig.normal(7, 72, dtype=dtype)
    x[0] = 6e4  # whose square is past fp16
    x[1] *= 2.0**-12  # where eps matters
    x[2], x[3, -1], x[5, 0] = 0.0, NAN, INF
    got = normalise(rig, form, x, rig.normal(72, dtype=dtype))
    assert got[3].isnan().all()
    assert got[2].count_nonzero() == got[5, 1:].count_nonzero() == 0


def test_the_sum_is_rounded_before_it_is_normalised(rig):
    x = rig.tensor([[256.0, 256.0]], torch.bfloat16)
    got = normalise(rig, "residual", x, None, residual=rig.tensor([[-0.5, 1.0]], x.dtype))
    assert got.tolist() == [[1.0, 1.0]]


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 8), (3, 2, 8)], ids=str)
def test_allocated_results(rig, shape):
    x = rig.normal(*shape, dtype=torch.float16)
    (got,) = rig.run(Call(K.rms_norm, x, None, 1e-6))
    assert got.dtype == x.dtype
    assert_normalised(got, x, None, 1e-6)
