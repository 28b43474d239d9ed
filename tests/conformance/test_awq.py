"""awq_dequantize: the reference's bits, and literal values that pin the reference."""

import pytest
import torch

import llm_kernels as K

from .calls import Call
from .cases import each, each_float, every_bit_pattern, ladder, sweep
from .compare import assert_same_bits


def same_bits_or_both_nan(got, want):
    both_nan = got.isnan() & want.isnan()
    assert_same_bits(got.masked_fill(both_nan, 0), want.masked_fill(both_nan, 0))


def dequantise(rig, qweight, scales, zeros):
    out = rig.output(len(qweight), scales.shape[1], dtype=scales.dtype)
    call = Call(K.awq_dequantize, qweight, scales, zeros, out=out)
    return rig.run_exact(call, same_bits_or_both_nan)[0]


def dequantise_random(rig, rows, group_size, scales):
    groups, words = rows // group_size, scales.shape[1] // 8
    qweight, zeros = (rig.integers(-(2**31), 2**31, count, words) for count in (rows, groups))
    return dequantise(rig, qweight, scales, zeros)


def check_shape(rig, dtype, rows, words, group_size):
    scales = rig.normal(rows // group_size, 8 * words, dtype=dtype, std=0.02)
    dequantise_random(rig, rows, group_size, scales)


@each_float
def test_literal_values(rig, dtype):
    qweight = rig.tensor([[0x76543210], [-1], [0x76543210], [0]], torch.int32)
    zeros = rig.tensor([[0], [0x000000F1]], torch.int32)
    scales = rig.tensor([[1] * 8, [1, 2, 0.5, 1, 1, 1, 1, -1]], dtype)
    want = [
        [0, 4, 1, 5, 2, 6, 3, 7],
        [15] * 8,
        [-1, 8, -7, 5, 2, 6, 3, -7],
        [-1, 0, -7.5, 0, 0, 0, 0, 0],  # +0 under a negative scale too
    ]
    assert_same_bits(dequantise(rig, qweight, scales, zeros), rig.tensor(want, dtype))


@each_float
@sweep("widths", sorted({*ladder(1100), 9, 72, 2368}), large_above=72)
def test_packed_widths(rig, dtype, widths):
    for words in widths:
        check_shape(rig, dtype, 12, words, rig.random.choice((1, 3, 4, 12)))


@each_float
@sweep("group_sizes", [1, 2, 3, 4, 5, 8, 12, 32, 64, 100, 128, 129], large_above=12)
def test_group_sizes(rig, dtype, group_sizes):
    for group_size in group_sizes:
        for groups, words in [(1, 9), (3, 16), (7, 72)]:
            check_shape(rig, dtype, groups * group_size, words, group_size)


@each_float
@sweep("row_counts", ladder(4100), large_above=33)
def test_row_counts(rig, dtype, row_counts):
    for rows in row_counts:
        group_size = rig.random.choice([g for g in (1, 3, 4, 8, 128, rows) if rows % g == 0])
        check_shape(rig, dtype, rows, rig.random.choice((3, 32, 33)), group_size)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(3584, 576, 128), (1536, 521, 3), (70_001, 2, 1)], ids=str)
def test_large_weights(rig, shape):
    check_shape(rig, torch.float16, *shape)


@pytest.mark.large
@each("dtype", (torch.float16, torch.bfloat16))
def test_every_bit_pattern_of_the_scale(rig, dtype):
    dequantise_random(rig, 64, 16, every_bit_pattern(dtype).to(rig.home).view(4, -1))


def test_no_columns(rig):
    assert dequantise_random(rig, 4, 2, rig.normal(2, 0)).shape == (4, 0)
