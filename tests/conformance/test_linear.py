"""`linear` against float64, on each path that its sizes, formats and layouts select."""

import pytest
import torch
from torch import bfloat16, float16, float32

import llm_kernels as K
from kernels_common import _weights

from . import checkpoints
from .calls import use_composite
from .cases import FLOATS, HALVES, INF, NAN, each, each_float, sweep
from .checkpoints import FORMATS, FP8, checkpoint, fit, moved
from .compare import FP32_EPS, assert_rounded_once, assert_same_bits, assert_same_values
from .layouts import AWKWARD
from .products import (
    ACTIVATIONS,
    aligned_layouts,
    assert_linear,
    check_linear,
    linear_call,
    quantised,
)

TOKENS = [1, 2, 5, 8, 16, 17, 33, 64, 100, 129, 200, 257, 600]
each_format = each("format", FORMATS)
each_fp8 = each("format", ("fp8", "fp8_blocks"))
each_half = each("dtype", HALVES)


def check_random(rig, format, tokens, rows, columns, dtype=None, extras=None):
    """The extras are a bias and a gate, which are each drawn by default."""
    dtype, columns = dtype or rig.random.choice(HALVES), fit(format, columns)
    weight = checkpoint(rig, format, (rows, columns), dtype)
    biased, gated = (rig.random.random() < 0.5 if extras is None else extras for _ in range(2))
    bias = rig.normal(rows, dtype=dtype) if biased else None
    activation = rig.random.choice(ACTIVATIONS) if gated and rows % 2 == 0 else None
    check_linear(rig, rig.normal(tokens, columns, dtype=dtype), weight, bias, activation)


def on_device(rig, x, weight, bias=None, **options):
    """The public function on plainly made tensors."""
    x, bias = moved(x, rig.device), moved(bias, rig.device)
    options = {k: moved(v, rig.device) if torch.is_tensor(v) else v for k, v in options.items()}
    return K.linear(x, weight.pack(rig.device), bias, **options).to(rig.home)


@each_format
@pytest.mark.parametrize("extras", [False, True], ids=["bare", "bias and gate"])
@sweep("token_counts", TOKENS, large_above=5)
def test_token_counts(rig, format, extras, token_counts):
    """Rows and columns are odd multiples of 8, after the gate too, so every last tile is ragged."""
    for tokens in token_counts:
        check_random(rig, format, tokens, 272 if extras else 264, 392, extras=extras)


@each_format
@sweep("token_counts", [3, 40, 130], large_above=3)
def test_whole_tiles(rig, format, token_counts):
    for tokens in token_counts:
        for dtype in FLOATS:
            check_random(rig, format, tokens, 256, 512, dtype)


@each_format
@sweep("token_counts", [2, 20, 70], large_above=2)
def test_small_sizes(rig, format, token_counts):
    for tokens in token_counts:
        for rows, columns in [(8, 8), (16, 24), (24, 40), (48, 64), (136, 120), (80, 136)]:
            check_random(rig, format, tokens, rows, columns)


@each_format
@pytest.mark.parametrize(("rows", "columns"), [(48, 520), (272, 136)])
def test_tall_tiles(rig, format, rows, columns):
    """Small enough for an emulated GPU. Blocks split the first's columns, and the second's rows."""
    check_random(rig, format, 35, rows, columns, extras=rows == 48)


def test_a_plain_weight_of_any_size(rig):
    for tokens, rows, columns in [(1, 1, 1), (3, 7, 13), (2, 10, 130), (5, 1, 64), (19, 66, 33)]:
        for dtype in FLOATS:
            check_random(rig, "plain", tokens, rows, columns, dtype)


@pytest.mark.large
@each_format
@pytest.mark.parametrize(
    ("rows", "columns"), [(48, 10944), (144, 2880), (16, 16392), (2880, 72), (10944, 40)]
)
def test_long_rows_and_many_rows(rig, format, rows, columns):
    """Few long rows are split among blocks. AWQ with 10944 inputs is vllm#9913."""
    for tokens in (1, 12, 70):
        check_random(rig, format, tokens, rows, columns)


@pytest.mark.accelerator
@pytest.mark.large
@each_format
@pytest.mark.parametrize(
    ("rows", "columns"), [(4096, 4096), (2048, 10944), (5760, 2880), (36880, 520), (512, 28672)]
)
def test_the_sizes_of_models(rig, format, rows, columns):
    """Some have more tiles than a GPU has SMs, and some far fewer."""
    dtype, columns = rig.random.choice(HALVES), fit(format, columns)
    weight, bias = checkpoint(rig, format, (rows, columns), dtype), rig.normal(rows, dtype=dtype)
    for tokens in (*TOKENS, 1100):
        x = rig.normal(tokens, columns, dtype=dtype)
        extras = rig.random.choice((bias, None)), rig.random.choice(("silu", None))
        rig.note(format, dtype, tokens, extras[0] is not None, extras[1])
        got = on_device(rig, x, weight, extras[0], activation=extras[1])
        assert_linear(rig, got, x, weight, *extras)


@pytest.mark.parametrize("group", [32, 64, 128, 256, -1])
@sweep("token_counts", [3, 24, 150], large_above=3)
def test_int4_groups_zero_points_and_act_order(rig, group, token_counts):
    for tokens in token_counts:
        for zero_points, act_order in [(True, False), (False, False), (True, True)]:
            dtype, columns = rig.random.choice(HALVES), rig.random.choice((512, 584))
            weight = checkpoints.int4(
                rig, (80, columns), dtype, "gptq", group, zero_points, act_order
            )
            activation = rig.random.choice(("silu", None))
            check_linear(rig, rig.normal(tokens, columns, dtype=dtype), weight, None, activation)


@each_half
@pytest.mark.parametrize("group", [64, 128, 256, -1])
def test_int4_in_whole_groups_at_few_tokens(rig, dtype, group):
    """A kernel may apply scales and zero points to its sums, which a large mean then strains."""
    for scales_dtype, zero_points, mean in zip(HALVES, (True, False), (0, 50), strict=True):
        weight = checkpoints.int4(rig, (80, 512), scales_dtype, "gptq", group, zero_points)
        for tokens, activation in (1, "silu"), (13, None):
            check_linear(rig, rig.normal(tokens, 512, dtype=dtype) + mean, weight, None, activation)


@each_float
@sweep("token_counts", [2, 140], large_above=2)
def test_int4_scales_of_another_dtype(rig, dtype, token_counts):
    for tokens in token_counts:
        for scales_dtype in (other for other in FLOATS if other != dtype):
            weight = checkpoints.int4(rig, (72, 264), scales_dtype)
            check_linear(rig, rig.normal(tokens, 264, dtype=dtype), weight)


@each_format
@sweep("sizes", [40, 128, 296], large_above=128)
def test_one_hot_tokens_give_the_weights_values(rig, format, sizes):
    """Every code must meet its own channel, scale and zero point. 448 is an fp8 code as it is."""
    for columns, dtype in ((fit(format, size), dtype) for size in sizes for dtype in HALVES):
        weight, peak = checkpoint(rig, format, (136, columns), dtype), 448 if "fp8" in format else 1
        x = (peak * torch.eye(columns, device=rig.home)).to(dtype)
        for tokens in (slice(None), slice(-3, None)):
            want = peak * weight.values(dtype).T[tokens]
            assert_rounded_once(on_device(rig, x[tokens], weight), want, 2 * FP32_EPS * want.abs())


@each_half
@sweep("token_counts", [1, 130], large_above=1)
def test_block_scales_that_differ_by_row_band(rig, dtype, token_counts):
    """On ones, as in cutlass#3596. With a gate, up starts in the middle of a block."""
    scales = rig.tensor([[1, 2, 4], [8, 16, 32], [64, 128, 256], [3, 5, 7]]) / 1024
    codes = torch.ones(400, 264, device=rig.home).to(FP8)
    weight = K.pack_fp8(moved(codes, rig.device), scales.to(rig.device), block=(128, 128))
    sums = (scales @ rig.tensor([128, 128, 8])).repeat_interleave(128)[:400].to(dtype)
    for tokens in token_counts:
        x, want = torch.ones(tokens, 264, dtype=dtype, device=rig.device), sums.expand(tokens, -1)
        assert_same_values(K.linear(x, weight).to(rig.home), want)
        gated = K.silu_and_mul(want.contiguous().to(rig.device))
        assert_same_values(K.linear(x, weight, activation="silu"), gated)


@each_format
@each_half
@sweep("token_counts", [2, 130], large_above=2)
def test_sums_are_fp32_and_are_rounded_once(rig, format, dtype, token_counts):
    """The sum is past fp16's range, and the bias leaves only what 16 bits would have lost of it."""
    ones = torch.ones(8, 1024, device=rig.device)
    codes = moved(ones.cpu().to(FP8), rig.device)
    weight = {
        "plain": ones.to(dtype),
        "fp8": K.pack_fp8(codes, ones[:, 0]),
        "fp8_blocks": K.pack_fp8(codes, ones[:1, :8], block=(128, 128)),
        "int4": K.pack_gptq(ones.T[:128].int() * -0x66666667, ones[:, :8].to(dtype)),
        "mxfp4": K.pack_mxfp4(
            0x22 * ones.byte().view(8, 64, 16)[:, :32], 127 * ones.byte()[:, :32]
        ),
    }[format]
    bias = torch.full((8,), -57344, dtype=dtype, device=rig.device)
    for tokens in token_counts:
        x = torch.zeros(tokens, 1024, dtype=dtype, device=rig.device)
        x[:, 0], x[:, 128], x[:, 512], x[:, 896] = 57344, 57344, -57344, 208
        assert K.linear(x, weight, bias).unique().tolist() == [208]


@each("activation", ACTIVATIONS)
@each_float
@sweep("token_counts", [4, 150], large_above=4)
def test_activations_over_a_wide_range(rig, activation, dtype, token_counts):
    """Sums of small integers are exact, so a gate must give the bits of the activation's own op."""
    for tokens in token_counts:
        x = rig.integers(-2, 3, tokens, 64).to(dtype).to(rig.device)
        weight = (rig.integers(-2, 3, 144, 64) / 2).to(dtype).to(rig.device)
        bias = (rig.integers(-16, 16, 144) / 8).to(dtype).to(rig.device)
        halves = (x.float() @ weight.float().T + bias).to(dtype)
        got = K.linear(x, weight, bias, activation=activation)
        if activation == "swigluoai":
            g, u = halves.to(rig.home).double().chunk(2, -1)
            assert min(g.max(), u.max(), -u.min()) > 7
            g, u = g.clamp(max=7), u.clamp(-7, 7)
            want = (g * torch.sigmoid(1.702 * g) * (u + 1)).to(dtype)
            rtol = max(torch.finfo(dtype).eps, 1e-5)
            torch.testing.assert_close(got.to(rig.home), want, rtol=rtol, atol=1e-7)
        elif activation == "silu":
            assert_same_values(got, K.silu_and_mul(halves))
        else:
            form = "tanh" if activation == "gelu_tanh" else "none"
            assert_same_values(got, K.gelu_and_mul(halves, approximate=form))


@each_fp8
@sweep("token_counts", [1, 3, 20, 140], large_above=3)
def test_an_fp8_input(rig, format, token_counts):
    for tokens, columns in ((tokens, columns) for tokens in token_counts for columns in (384, 264)):
        weight = checkpoint(rig, format, (144, columns))
        # Rows differ in size, so that a scale from another row shows.
        x = rig.normal(tokens, columns) * torch.exp2(rig.normal(tokens, 1) / 2)
        codes, scales = quantised(x, weight)
        for scale in (scales, scales[:, 0], scales[:, :1], scales[0, 0]):
            dtype, activation = rig.random.choice(FLOATS), rig.random.choice(("silu", None))
            bias = rig.random.choice((rig.normal(144, dtype=dtype), None))
            check_linear(rig, codes, weight, bias, activation, scale, dtype)


@sweep("token_counts", [3, 140], large_above=3)
def test_column_major_scales_from_the_quantising_op(rig, token_counts):
    weight = checkpoint(rig, "fp8_blocks", (136, 384))
    for tokens in token_counts:
        x, out = rig.normal(tokens, 384, dtype=bfloat16), torch.empty(tokens, 384, dtype=FP8)
        codes, scales = K.per_group_fp8_quant(
            x.to(rig.device), column_major_scales=True, out=moved(out, rig.device)
        )
        got = K.linear(codes, weight.pack(rig.device), input_scale=scales)
        assert_linear(rig, got.to(rig.home), x, weight)


@sweep("token_counts", [3, 140], large_above=3)
def test_a_static_input_scale_and_one_weight_scale(rig, token_counts):
    """The input's scale clamps values beyond 1.75."""
    weight = checkpoints.fp8(rig, (72, 264), "one")
    for tokens, dtype in ((tokens, dtype) for tokens in token_counts for dtype in FLOATS):
        x = rig.normal(tokens, 264, dtype=dtype)
        for scale in (rig.tensor(2.0**-8), (rig.normal(tokens, 1).abs() + 1) / 512):
            got = on_device(rig, x, weight, input_scale=scale)
            assert_linear(rig, got, x, weight, input_scale=scale)


@each_fp8
def test_codes_in_e4m3fnuz(rig, format):
    scales = "rows" if format == "fp8" else "blocks"
    weight = checkpoints.fp8(rig, (48, 136), scales, torch.float8_e4m3fnuz)
    x = rig.normal(5, 136, dtype=float16)
    check_linear(rig, x, weight, activation="silu")
    codes, scale = quantised(x, weight)
    check_linear(rig, codes, weight, input_scale=scale, dtype=float16)


@each_fp8
def test_tokens_of_any_magnitude_are_quantised_apart(rig, format):
    weight = checkpoint(rig, format, (512, 264))
    sizes = rig.tensor([1e-3, 1, 1e4, 1e30, 0])[:, None]
    x = (rig.normal(5, 264) * sizes).to(bfloat16)
    got = on_device(rig, x, weight)
    for token in range(5):
        assert_linear(rig, got[token, None], x[token, None], weight)


def test_the_dtype_of_the_result(rig):
    weight = checkpoint(rig, "fp8", (8, 16))
    codes, scale = quantised(rig.normal(2, 16), weight)
    for dtype, options in [
        (bfloat16, {}),
        (float16, dict(out_dtype=float16)),
        (float32, dict(bias=rig.normal(8))),
        (float16, dict(out=rig.normal(2, 8, dtype=float16))),
    ]:
        assert on_device(rig, codes, weight, input_scale=scale, **options).dtype == dtype
    assert on_device(rig, rig.normal(2, 16, dtype=float16), weight).dtype == float16


@each_format
@sweep("token_counts", [3, 140], large_above=3)
def test_unaligned_and_strided_tensors(rig, format, token_counts):
    """Each of out, input and bias in turn, and then a plain weight."""
    for tokens in token_counts:
        dtype, activation = rig.random.choice(HALVES), rig.random.choice(("silu", None))
        weight, bias = checkpoint(rig, format, (48, 160), dtype), rig.normal(48, dtype=dtype)
        x = rig.normal(tokens, 160, dtype=dtype)
        call = linear_call(rig, x, weight, bias, activation)
        for position in range(3 + (format == "plain")):
            for layout in AWKWARD[:3]:
                layouts = aligned_layouts(rig, call)
                layouts[position] = layout
                assert_linear(rig, *rig.run(call, layouts), x, weight, bias, activation)


@each("format", ("plain", "int4", "mxfp4"))
@sweep("token_counts", [4, 140], large_above=4)
def test_a_token_that_is_not_finite_spoils_no_other(rig, format, token_counts):
    """A kernel that reads on past a row's end, and multiplies by zeros, would fail."""
    columns = fit(format, 136)
    weight = checkpoint(rig, format, (48, columns), bfloat16)
    for tokens in token_counts:
        x = rig.normal(tokens, columns, dtype=bfloat16)
        clean = on_device(rig, x, weight, activation="swigluoai")
        x[1], x[3, 0] = NAN, INF
        got, others = on_device(rig, x, weight, activation="swigluoai"), [0, 2, *range(4, tokens)]
        assert got[1].isnan().all()
        assert_same_bits(got[others], clean[others])


@each_half
def test_every_fp8_code_and_mxfp4_exponent(rig, dtype):
    """bf16 holds nearly all exponents. NaN codes and exponents spoil only their own row."""
    every = torch.arange(256, dtype=torch.uint8, device=rig.home)
    x = torch.zeros(1, 32, dtype=dtype, device=rig.device)
    x[0, 5] = 448
    codes = moved(every[:, None].repeat(1, 32).view(FP8), rig.device)
    got = K.linear(x, K.pack_fp8(codes, x.new_full((), 0.125)))
    assert_same_values(got[0].to(rig.home), (every.view(FP8).float() * 56).to(dtype))

    low, high = (127 - 13, 127 + 13) if dtype == float16 else (2, 252)
    exponents = every.clamp(low, high).masked_fill(every == 255, 255)
    blocks = torch.full((256, 1, 16), 0xF3, dtype=torch.uint8, device=rig.device)
    got = K.linear(x / 448, K.pack_mxfp4(blocks, exponents[:, None].to(rig.device)))
    want = (-6 * torch.exp2(exponents.double() - 127)).masked_fill(every == 255, NAN)
    assert_same_values(got[0].to(rig.home), want.to(dtype))


@each_format
def test_no_tokens_rows_or_columns(rig, format):
    for tokens, rows, columns in [(0, 16, 32), (3, 0, 32), (3, 16, 0)]:
        weight = checkpoint(rig, format, (rows, columns), float16)
        x, bias = rig.normal(tokens, columns, dtype=float16), rig.normal(rows, dtype=float16)
        for extras in [(None, None), (bias, None), (bias, "silu")]:
            check_linear(rig, x, weight, *extras)
            got = on_device(rig, x, weight, extras[0], activation=extras[1])
            assert_linear(rig, got, x, weight, *extras)


@each("format", ("plain", "fp8_blocks"))
def test_outer_dimensions(rig, format):
    weight = checkpoint(rig, format, (16, 256), float16).pack(rig.device)
    x = rig.normal(6, 256, dtype=float16).to(rig.device)
    want = K.linear(x, weight)
    assert_same_bits(K.linear(x[0], weight), K.linear(x[:1], weight)[0])
    assert K.linear(x[:0].view(2, 0, 256), weight).shape == (2, 0, 16)
    assert_same_bits(K.linear(x.view(1, 2, 1, 3, 256), weight), want.view(1, 2, 1, 3, 16))
    crossed = x.view(2, 3, 256).transpose(0, 1).contiguous().transpose(0, 1)
    out = x.new_zeros(2, 3, 32)[..., 16:]
    assert K.linear(crossed, weight, out=out) is out
    assert_same_bits(out, want.view(2, 3, 16))
    if format != "plain":
        codes, scales = K.per_group_fp8_quant(
            x, out=moved(torch.empty(6, 256, dtype=FP8), x.device)
        )
        for scale in (scales, scales[:, :1], scales[:, 0]):
            got = K.linear(codes.view(2, 3, 256), weight, input_scale=scale.unflatten(0, (2, 3)))
            assert_same_bits(got.view(6, 16), K.linear(codes, weight, input_scale=scale))


@each_format
def test_the_composite(rig, format, monkeypatch):
    """It takes the weight in bands of rows."""
    monkeypatch.setattr(_weights, "AT_ONCE", 128 * 160)
    for dtype, activation in zip(FLOATS, ("gelu", None, "swigluoai"), strict=True):
        weight, bias = checkpoint(rig, format, (272, 160), dtype), rig.normal(272, dtype=dtype)
        x = rig.normal(5, 160, dtype=dtype)
        with use_composite():
            got = on_device(rig, x, weight, bias, activation=activation)
        assert_linear(rig, got, x, weight, bias, activation)


def test_autocast_changes_nothing(rig):
    x, weight = rig.normal(3, 64).to(rig.device), rig.normal(8, 64).to(rig.device)
    with torch.autocast(rig.device.type, bfloat16):
        got = K.linear(x, weight)
    assert_same_bits(got, K.linear(x, weight))


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        (dict(activation="relu"), "activation must be None, 'silu', .* got 'relu'"),
        (dict(input=(2, 32)), r"input must have shape \[..., 24\], got shape \[2, 32\]"),
        (dict(input=()), r"input must have shape \[..., 24\], got shape \[\]"),
        (dict(weight=(2, 8, 24)), r"weight must have shape \[out, in\], got shape \[2, 8, 24\]"),
        (dict(weight=(7, 24), activation="silu"), "weight must have an even number of rows"),
        (dict(weight="awq"), "weight must be a tensor or a PackedWeight, got str"),
        (dict(bias=(4,)), r"bias must have shape \[8\], got shape \[4\]"),
        (dict(input_scale=(1,)), "input_scale must be None unless the weight is fp8"),
        (dict(input_scale=(1,), weight=(8, 24)), "input_scale must be None unless the weight is"),
        (dict(input_scale=0.5), "input_scale must be a tensor or None, got float"),
        (dict(out_dtype=float16), r"out_dtype must be that of input \(float32\), got float16"),
        (dict(out_dtype=torch.int8), "out_dtype must be torch.float16, bfloat16 or float32"),
        (
            dict(input=(2, 3, 24), out=(6, 8)),
            r"out must have shape \[2, 3, 8\], got shape \[6, 8\]",
        ),
        (dict(input=(2, 3, 24), out="crossed"), "out must have evenly spaced rows"),
    ],
)
def test_errors(rig, changes, error):
    def made(value):
        if value == "crossed":
            return made((3, 2, 8)).transpose(0, 1)
        return torch.ones(value, device=rig.device) if type(value) is tuple else value

    call = dict(input=(2, 24), weight=checkpoint(rig, "int4", (8, 24)).pack(rig.device)) | changes
    with pytest.raises(RuntimeError, match=f"^linear: {error}"):
        K.linear(**{name: made(value) for name, value in call.items()})
