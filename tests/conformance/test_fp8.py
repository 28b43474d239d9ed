"""scaled_fp8_quant: the reference's bits, and literal codes that pin the reference."""

import pytest
import torch

import llm_kernels as K

from .calls import Arg, Call, free
from .cases import INF, NAN, each, each_float, every_bit_pattern, ladder, sweep
from .compare import assert_same_bits, bits
from .drop_in import assert_refused
from .layouts import LARGE_BYTE

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
FMAX = {FN: 448.0, FNUZ: 224.0}
TOP, BOTTOM = 0x7E, 0xFE  # the codes of +FMAX and -FMAX, in both formats

each_format = each("fp8", (FN, FNUZ))
each_mode = pytest.mark.parametrize("mode", ["static", "per_tensor", "per_token"])


def quantise(rig, x, fp8, scale=None, **options):
    """Returns the codes as bytes, and the scale if it is dynamic."""
    # An amax skips NaN, so only a large neighbour shows that it read too far.
    x = Arg(x, around=LARGE_BYTE)
    out = rig.output(*x.values.shape, dtype=fp8)
    codes, *scale = rig.run_exact(Call(K.scaled_fp8_quant, x, free(scale), out=out, **options))
    return bits(codes), *scale


def quantise_in(mode, rig, x, fp8=None):
    scale = rig.tensor([0.0071]) if mode == "static" else None
    fp8 = fp8 or rig.random.choice((FN, FN, FNUZ))
    return quantise(rig, x, fp8, scale, per_token=mode == "per_token")


def with_peaks(rig, rows, columns, dtype):
    """Data whose amax sits at an edge of a row, where a loop that stops short would miss it."""
    x = rig.normal(rows, columns, dtype=dtype)
    x[0, 0], x[rows // 2, columns // 2], x[-1, -1] = rig.random.sample((7.5, -9.0, 11.0), 3)
    return x


@each_float
@each_format
def test_literal_codes(rig, dtype, fp8):
    unit = FMAX[fp8] / 448  # e4m3fnuz holds half the value in the same bits
    table = [
        (0.0, 0x00), (1.0, 0x38), (-1.0, 0xB8), (1.125, 0x39), (448.0, TOP), (-448.0, BOTTOM),
        # Ties go to the even code.
        (1.0625, 0x38), (1.1875, 0x3A), (1.9375, 0x40), (432.0, TOP), (400.0, 0x7C),
        # Subnormal codes, and their ties.
        (2**-9, 0x01), (2**-10, 0x00), (1.5 * 2**-10, 0x01), (3 * 2**-10, 0x02),
        (7 * 2**-9, 0x07), (15 * 2**-10, 0x08), (-(2**-9), 0x81),
        # The clamp.
        (480.0, TOP), (6e4, TOP), (INF, TOP), (-480.0, BOTTOM), (-INF, BOTTOM), (NAN, TOP),
    ]  # fmt: skip
    negative_zero = 0x80 if fp8 == FN else 0x00  # 0x80 is e4m3fnuz's NaN
    table += [(-0.0, negative_zero), (-(2**-11), negative_zero)]
    x = rig.tensor([[value * unit for value, _ in table]], dtype)
    (codes,) = quantise(rig, x, fp8, rig.tensor([1.0]))
    assert codes[0].tolist() == [code for _, code in table]


@each_float
@each_format
def test_literal_dynamic_scales(rig, dtype, fp8):
    top = FMAX[fp8]
    x = rig.tensor([[top, -top / 448, NAN], [0, 0, 0], [top / 8, 0, -top / 4]], dtype)
    codes, scale = quantise(rig, x, fp8)
    assert scale.tolist() == [1.0]
    assert codes.tolist() == [[TOP, 0xB8, TOP], [0, 0, 0], [0x66, 0, 0xEE]]

    codes, scale = quantise(rig, x, fp8, per_token=True)
    assert_same_bits(scale, rig.tensor([[1.0], [1 / (top * 512)], [0.25]]))
    assert codes.tolist() == [[TOP, 0xB8, TOP], [0, 0, 0], [0x76, 0, BOTTOM]]

    codes, scale = quantise(rig, x, fp8, per_token=True, scale_ub=rig.tensor([top / 2]))
    assert_same_bits(scale, rig.tensor([[0.5], [1 / (top * 512)], [0.25]]))
    assert codes.tolist() == [[TOP, 0xC0, TOP], [0, 0, 0], [0x76, 0, BOTTOM]]


def test_per_token_divides_and_the_other_modes_multiply(rig):
    # 9.75 / (13 / 448) is the tie 336, which the rounded reciprocal overshoots.
    x = rig.tensor([[13.0, 9.75]])
    divided, scale = quantise(rig, x, FN, per_token=True)
    assert divided.tolist() == [[TOP, 0x7A]]
    assert quantise(rig, x, FN)[0].tolist() == [[TOP, 0x7B]]
    assert quantise(rig, x, FN, scale[0])[0].tolist() == [[TOP, 0x7B]]


@pytest.mark.large
@each_mode
@each("dtype", (torch.float16, torch.bfloat16))
def test_enough_data_to_tell_division_from_a_reciprocal(rig, mode, dtype):
    x = rig.normal(512, 4096, dtype=dtype)
    codes, *scale = quantise_in(mode, rig, x, FN)
    if mode == "per_token":
        multiplied = (x.float() * scale[0].reciprocal()).clamp(-448, 448).to(FN)
        assert (bits(multiplied) != codes).sum() > 20


@each_format
@each("dtype", (torch.float16, torch.bfloat16))
def test_every_bit_pattern(rig, dtype, fp8):
    x = every_bit_pattern(dtype).to(rig.home)
    for scale in (1.0, 0.37, 2.0**-20, 3e30):
        quantise(rig, x.view(8, -1), fp8, rig.tensor([scale]))
    quantise(rig, x.view(8, -1), fp8)
    quantise(rig, x.nan_to_num(NAN, 1.0, -1.0).view(8, -1), fp8)
    # Rows of neighbouring values have scales of every magnitude, and ratios near every tie.
    quantise(rig, x.view(64, -1), fp8, per_token=True)
    quantise(rig, x.view(-1, 64).t(), fp8, per_token=True, scale_ub=rig.tensor([3.0]))


@each_format
def test_fp32_values_at_and_beside_every_tie(rig, fp8):
    values = torch.arange(TOP + 1, dtype=torch.uint8).view(fp8).float().to(rig.home)
    ties = (values[:-1] + values[1:]) / 2
    x = torch.stack([(bits(ties) + step).view(torch.float32) for step in (-1, 0, 1)])
    (codes,) = quantise(rig, x, fp8, rig.tensor([1.0]))
    below = range(TOP)
    assert codes.tolist() == [[*below], [c + c % 2 for c in below], [c + 1 for c in below]]

    # A division that is off by one ulp moves some of these across their tie.
    peaks = rig.normal(24, 1).abs() + 0.1
    scaled = torch.cat([x, -x]).view(1, -1) * (peaks / FMAX[fp8])
    rows = torch.cat([peaks.expand(-1, 12), scaled], dim=1)
    quantise(rig, rows, fp8, per_token=True)
    for row in rows[:4]:
        quantise(rig, row[None], fp8)


@each_float
@each_format
@pytest.mark.parametrize("columns", [5, 1024])
def test_zeros_nan_and_inf(rig, dtype, fp8, columns):
    zeros = rig.normal(3, columns, dtype=dtype).zero_()
    codes, scale = quantise(rig, zeros, fp8)
    assert scale.tolist() == [0.0]
    assert not codes.any()

    x = rig.normal(6, columns, dtype=dtype)
    x[0], x[1], x[2, -1], x[3, 0], x[4] = 0.0, NAN, NAN, -INF, torch.finfo(dtype).tiny / 4
    codes, scale = quantise(rig, x, fp8, per_token=True)
    assert not codes[0].any()
    assert (codes[1] == TOP).all()
    assert scale.isfinite().flatten().tolist() == [True, True, True, False, True, True]
    for bound in (0.0, 1e-9, 1.5, INF):
        quantise(rig, x, fp8, per_token=True, scale_ub=rig.tensor([bound]))
    for rows in (x, x[:2], x[:3], x[4:5]):
        quantise(rig, rows, fp8)
    for static in (0.0, -0.5, INF, NAN, 1e-40):
        quantise(rig, x, fp8, rig.tensor([static]))


@each_mode
@each_float
@sweep("widths", ladder(70_000, steps=(1, 8)), large_above=264)
def test_row_widths(rig, mode, dtype, widths):
    for width in widths:
        quantise_in(mode, rig, with_peaks(rig, rig.random.choice((1, 3, 5)), width, dtype))


@each_mode
@each_float
@sweep("row_counts", ladder(4100), large_above=33)
def test_row_counts(rig, mode, dtype, row_counts):
    for rows in row_counts:
        for width in (rig.random.choice((1, 7, 40, 100)), 1024):
            quantise_in(mode, rig, with_peaks(rig, rows, width, dtype))


@pytest.mark.large
@each_mode
def test_many_rows_and_wide_rows(rig, mode):
    for shape in [(70_001, 8), (66_000, 3), (1100, 7168), (140, 18_944), (67, 32_776)]:
        quantise_in(mode, rig, with_peaks(rig, *shape, torch.bfloat16))


@each_float
@sweep("row_counts", [1, 6, 128, 1030], large_above=6)
def test_block_scales(rig, dtype, row_counts):
    for rows in row_counts:
        for width, block_widths in [(384, (1, 3, 4, 8, 12, 16, 128, 384)), (35, (1, 7, 35))]:
            x = rig.normal(rows, width, dtype=dtype)
            for block_width in block_widths:
                for down in {1, min(rows, 2), rows}:
                    scale = rig.normal(down, width // block_width).abs() / 100 + 1e-3
                    quantise(rig, x, rig.random.choice((FN, FNUZ)), scale)


def test_literal_block_scales(rig):
    x = rig.tensor([[1.0] * 4] * 4)
    (codes,) = quantise(rig, x, FN, rig.tensor([[1.0, 2.0], [0.5, 0.25]]))
    assert codes.tolist() == [[0x38, 0x38, 0x30, 0x30]] * 2 + [[0x40, 0x40, 0x48, 0x48]] * 2


@pytest.mark.parametrize("columns", [130, 132, 136, 256])
def test_the_last_block_of_each_side_may_be_partial(rig, columns):
    """Without `block`, these scales would change at row 96."""
    x = rig.tensor([[1.0] * columns] * 192, torch.bfloat16)
    (codes,) = quantise(rig, x, FN, rig.tensor([[1.0, 2.0], [0.5, 0.25]]), block=(128, 128))
    top, bottom = ([a] * 128 + [b] * (columns - 128) for a, b in ((0x38, 0x30), (0x40, 0x48)))
    assert codes.tolist() == [top] * 128 + [bottom] * 64


def test_bad_blocks(device):
    x, scale = torch.ones(192, 128, device=device), torch.ones(2, 1, device=device)
    for changes, message in [
        (dict(scale=None), "block must be None without scale"),
        (dict(block=128), "block must be a tuple of 2 integers or None, got int"),
        (dict(block=(128, 128, 1)), "block must be a tuple of 2 integers or None, got tuple"),
        (dict(block=(0, 128)), "block_rows must be from 1 to 2147483647, got 0"),
        (dict(block=(128, 2**31)), "block_columns must be from 1 to 2147483647"),
        (dict(block=(64, 128)), r"scale must have shape \[3, 1\], got shape \[2, 1\]"),
        (dict(per_token=True), "scale must be None with per_token"),
    ]:
        call = dict(input=x, scale=scale, block=(128, 128)) | changes
        assert_refused(f"^scaled_fp8_quant: {message}", K.scaled_fp8_quant, **call)


@each_mode
@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (0, 0)], ids=str)
def test_no_elements(rig, mode, shape):
    _, *scale = quantise_in(mode, rig, rig.normal(*shape), FN)
    if mode == "per_tensor":
        assert scale[0].tolist() == [0.0]
    if mode == "per_token":
        assert_same_bits(scale[0], rig.tensor(1 / (448 * 512)).expand(shape[0], 1))


@each_mode
def test_allocated_results(rig, mode):
    x = rig.normal(2, 32, dtype=torch.bfloat16).to(rig.device)[:, :16]
    static = torch.full((1,), 0.0071, device=rig.device) if mode == "static" else None
    codes, scale = K.scaled_fp8_quant(x, static, per_token=mode == "per_token")

    properties = torch.cuda.get_device_properties(x.device) if x.is_cuda else None
    fnuz = getattr(properties, "gcnArchName", "").startswith("gfx94")
    assert codes.dtype == (FNUZ if fnuz else FN)
    assert codes.is_contiguous()
    want_codes, *want_scale = quantise_in(mode, rig, x.to(rig.home), codes.dtype)
    assert_same_bits(bits(codes).to(rig.home), want_codes)
    if mode == "static":
        assert scale is static
    else:
        assert_same_bits(scale.to(rig.home), want_scale[0])
