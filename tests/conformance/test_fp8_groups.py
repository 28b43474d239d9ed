"""per_group_fp8_quant: the reference's bits, and literal codes that pin the reference."""

import pytest
import torch

import llm_kernels as K

from .calls import Arg, Call
from .cases import FLOATS, INF, NAN, each, each_float, every_bit_pattern, ladder, sweep
from .compare import assert_same_bits, bits
from .layouts import LARGE_BYTE
from .test_fp8 import BOTTOM, FMAX, FN, FNUZ, TOP, each_format


def quantise(rig, x, group_size, fp8=FN, **options):
    """Returns the codes as bytes, and the scales."""
    x, out = Arg(x, around=LARGE_BYTE), rig.output(*x.shape, dtype=fp8)
    codes, scales = rig.run_exact(Call(K.per_group_fp8_quant, x, group_size, **options, out=out))
    return bits(codes), scales


def quantise_random(rig, rows, groups, size):
    """Groups differ in size, and some have their amax at an edge."""
    x = rig.normal(rows, groups, size)
    x[:, ::3, 0], x[:, 1::3, -1] = 7.5, -9.0
    x = (x * rig.normal(rows, groups, 1).exp()).flatten(1).to(rig.random.choice(FLOATS))
    flags = {
        f"{name}_scales": rig.random.random() < 0.4 for name in ("column_major", "power_of_two")
    }
    quantise(rig, x, size, rig.random.choice((FN, FN, FNUZ)), **flags)


@each_float
@each_format
def test_literal_values(rig, dtype, fp8):
    top = FMAX[fp8]
    x = rig.tensor([[top, -top / 448, 0, 0], [NAN, -top / 4, INF, 1]], dtype)
    codes, scales = quantise(rig, x, 2, fp8, eps=top / 1024)
    assert scales.tolist() == [[1, 1 / 1024], [0.25, INF]]
    assert codes.tolist() == [[TOP, 0xB8, 0, 0], [TOP, BOTTOM, TOP, 0]]


def test_it_multiplies_by_the_reciprocal(rig):
    # 9.75 / (13 / 448) is the tie 336, which the rounded reciprocal overshoots.
    assert quantise(rig, rig.tensor([[13.0, 9.75]]), 2)[0].tolist() == [[TOP, 0x7B]]


@each_format
def test_power_of_two_scales_round_up_unless_exact(rig, fp8):
    powers = rig.tensor([2.0**exponent for exponent in range(-100, 119, 3)])
    amax = torch.stack(
        [(bits(powers * FMAX[fp8]) + step).view(torch.float32) for step in (-1, 0, 1)]
    )
    _, scales = quantise(rig, amax, 1, fp8, eps=1e-30, power_of_two_scales=True)
    assert_same_bits(scales, torch.stack([powers, powers, 2 * powers]))


@each_float
@pytest.mark.parametrize("power_of_two", [False, True])
def test_a_group_of_zeros(rig, dtype, power_of_two):
    x = torch.zeros(2, 256, dtype=dtype, device=rig.home)
    for eps in (1e-10, 1e-30):
        codes, scales = quantise(rig, x, 128, eps=eps, power_of_two_scales=power_of_two)
        assert not codes.any()
        assert ((scales > 0.99 * eps / 448) & (scales < 2 * eps / 448)).all()


@each_format
@each("dtype", FLOATS[:2])
def test_every_bit_pattern(rig, dtype, fp8):
    x = every_bit_pattern(dtype).to(rig.home)
    quantise(rig, x.view(8, -1), 128, fp8, eps=1e-30)
    quantise(rig, x.view(-1, 64).t(), 512, fp8, power_of_two_scales=True)


@sweep("sizes", [*ladder(8200, steps=(1, 8)), 70_001], large_above=72)
def test_group_sizes(rig, sizes):
    for size in sizes:
        quantise_random(rig, 3, rig.random.choice((1, 3, 5)), size)


@sweep("counts", ladder(4100), large_above=9)
def test_group_and_row_counts(rig, counts):
    for count in counts:
        quantise_random(rig, 2, count, rig.random.choice((1, 32, 64, 128)))
        quantise_random(rig, count, rig.random.choice((1, 7)), 128)


@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (3, 256)], ids=str)
def test_allocated_results(rig, shape):
    x = rig.normal(*shape, dtype=torch.bfloat16).to(rig.device)
    codes, by_row = K.per_group_fp8_quant(x)
    _, by_column = K.per_group_fp8_quant(x, column_major_scales=True)
    assert (codes.shape, codes.dtype) == (shape, K.scaled_fp8_quant(x)[0].dtype)
    assert by_row.shape == (shape[0], shape[1] // 128)
    assert by_row.is_contiguous()
    assert by_column.stride() == (1, shape[0])
    assert_same_bits(by_column, by_row)
