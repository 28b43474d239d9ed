"""The drop-ins' quantisation beyond our ops: other codes, limits and scales, and more fusions."""

import pytest
import torch

import llm_kernels as K
from llm_kernels.compat import sglang as sgl_kernel
from llm_kernels.compat import vllm as ops

from .compare import assert_all_same_bits, assert_same_bits
from .drop_in import assert_one_graph_serves, assert_refused, fp8_like, swapped
from .drop_in import data as data

FN, FNUZ, INT8 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8
group_quant = sgl_kernel.sgl_per_token_group_quant_8bit


@pytest.mark.parametrize("shape", [(6, 16), (2, 3, 16)])
def test_static_fusions(data, shape):
    x, residual = data.normal(2, *shape, dtype=torch.half).unbind()
    weight, scale = data.normal(16, dtype=torch.half), data.tensor([0.004], torch.float32)
    before, total, out = x.clone(), x + residual, swapped(fp8_like(x))

    def assert_codes_of(codes, values):
        rows = values.flatten(0, -2)
        want, _ = K.scaled_fp8_quant(rows, scale, out=fp8_like(rows))
        assert_same_bits(codes, want.view(codes.shape))

    ops.rms_norm_static_fp8_quant(out, x, weight, scale, 0.5)
    assert_codes_of(out, K.rms_norm(x, weight, 0.5))
    ops.silu_and_mul_quant(out[..., :8], x, scale)
    assert_codes_of(out[..., :8], K.silu_and_mul(x))
    adding = ops.fused_add_rms_norm_static_fp8_quant
    assert_refused("scale must", adding, out, x, residual, weight, scale.half(), 0.5)
    assert_refused("result must", adding, out[1:], x, residual, weight, scale, 0.5)
    assert_refused("residual must", adding, out, x, residual[:1], weight, scale, 0.5)
    adding(out, x, residual, weight, scale, 0.5)
    assert_codes_of(out, K.rms_norm(total, weight, 0.5))
    assert_all_same_bits((x, residual), (before, total))


def test_vllm_fusions_round_int8_to_nearest(data):
    ones, weight = data.normal(2, 4).fill_(0.5), data.tensor([254, -5.4, 5, 0], torch.float32)
    residual = ones.clone()
    residual[1] = -0.5
    codes, scales = ops.rms_norm_dynamic_per_token_quant(ones, weight, 1e-20, INT8, None, residual)
    assert codes[:, :2].tolist() == [[127, -3], [0, 0]]
    assert scales.flatten().tolist() == pytest.approx([2, 2**-23], rel=1e-5)
    assert residual.tolist() == [[1] * 4, [0] * 4]
    refused = ones, weight, 0.0, INT8, scales[0], residual
    assert_refused("scale_ub must be None", ops.rms_norm_dynamic_per_token_quant, *refused)

    x = data.tensor([[32] * 4 + [127, -2.75, 0, 0]], torch.half)
    codes, scales = ops.silu_and_mul_per_block_quant(x, 2, INT8)
    assert (codes.tolist(), scales.tolist()) == ([[127, -3, 0, 0]], [[32, 2**-23]])


def test_the_bound_of_the_silu_fusion_caps_the_scale(data):
    x = data.tensor([[32] * 4 + [56, -1, 7, 1]] * 2, torch.half)
    codes, scales = ops.silu_and_mul_per_block_quant(x, 2, FN, x[0, :1].float() / 16, True)
    assert codes.cpu().float().tolist() == [[448, -16, 448, 64]] * 2
    assert (scales.tolist(), scales.stride()) == ([[2, 0.5]] * 2, (1, 2))


def test_norm_fusion_with_an_fp32_weight_and_a_strided_residual(data):
    x, residual = data.normal(2, 2, 3, 16, dtype=torch.half).unbind()
    weight, total, residual = data.normal(16), residual.view(6, 16).clone(), swapped(residual)
    want = K.fused_add_rms_norm_fp8_quant(x.view(6, 16), total, weight, 0.5, out=fp8_like(total))
    codes, scales = ops.rms_norm_dynamic_per_token_quant(x, weight, 0.5, FN, None, residual)
    assert_all_same_bits((codes.view(6, 16), scales, residual.reshape(6, 16)), (*want, total))


@pytest.mark.parametrize(
    ("transposed", "alignment", "strides"),
    [(False, 0, (2, 1)), (True, 0, (1, 6)), (True, 4, (8, 1, 4))],
)
def test_norm_with_a_scale_for_each_block(data, transposed, alignment, strides):
    x, residual, weight = data.normal(2, 3, 16), data.normal(2, 3, 16), data.normal(16)
    total, cap = x + residual, data.tensor([1.5], torch.float32)
    blocks = K.rms_norm(total, weight, 0.5).view(12, 8)
    want = K.scaled_fp8_quant(blocks, per_token=True, scale_ub=cap, out=fp8_like(blocks))
    options = cap, residual, transposed, alignment
    assert_refused("group_size", ops.rms_norm_per_block_quant, x, weight, 0.5, FN, [1, 5], *options)
    codes, scales = ops.rms_norm_per_block_quant(x, weight, 0.5, FN, [1, 8], *options)
    assert_all_same_bits((codes.view(12, 8), scales.reshape(12, 1), residual), (*want, total))
    assert scales.stride() == strides


@pytest.mark.parametrize(
    ("dtype", "low", "high", "ue8m0", "want_codes", "want_scales"),
    [
        (INT8, -128, 127, False, [127, -1, -127, 0], [120 / 127, 2**-7]),
        (INT8, -128, 127, True, [120, -1, -127, 0], [1, 2**-7]),
        (INT8, -64, 127, True, [120, -1, -64, 0], [1, 2**-7]),
        (FN, -240, 240, False, [240, -3.5, -240, 0], [0.5, 127 / 128 / 240]),
        (FNUZ, -240, 240, False, [240, -3.5, -240, 0], [0.5, 127 / 128 / 240]),
    ],
)
def test_other_codes_and_limits(data, dtype, low, high, ue8m0, want_codes, want_scales):
    x = data.tensor([[120, -1.75, -127 / 128, 0]], torch.half)
    codes, scales = fp8_like(x, dtype), data.normal(1, 2)
    group_quant(x, codes, scales, 2, 1e-10, low, high, ue8m0)
    assert codes.cpu().float().tolist() == [want_codes]
    assert scales.tolist() == [pytest.approx(want_scales)]
    if low == -128:
        got = ops.per_token_group_quant_fp8(x, 2, dtype=INT8, use_ue8m0=ue8m0)
        assert_all_same_bits(got, (codes, scales))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_masked_rows_and_packed_scales(data, fused, packed, masked):
    x = data.normal(2, 3, 48 if fused else 24) * data.tensor([1e-2, 1, 1e3], torch.float32)[:, None]
    codes = fp8_like(x[..., :24])
    scales = (data.stale(2, 2, 4) if packed else data.normal(2, 6, 4)).mT[:, :3]
    want, counts = (codes.clone(), scales.clone()), [1, 2] if masked else [3, 3]
    for expert, count in enumerate(counts):
        function = K.silu_and_mul_fp8_quant if fused else K.per_group_fp8_quant
        _, found = function(
            x[expert, :count], 4, power_of_two_scales=True, out=want[0][expert, :count]
        )
        if packed:
            exponents = torch.nn.functional.pad(found.cpu().log2().round() + 127, (0, 2))
            found = exponents.to(torch.uint8).view(torch.int32)
        want[1][expert, :count] = found
    options = 4, 1e-10, -448.0, 448.0, True, fused, data.tensor(counts) if masked else None
    assert_refused("scales|output_s", group_quant, x, codes, scales[..., :1], *options)
    group_quant(x, codes, scales, *options)
    assert_all_same_bits((codes, scales), want)


def test_group_scales_of_a_vector_as_a_matrix_and_with_no_eps(data):
    x = data.normal(2, 3, 8)
    want = K.per_group_fp8_quant(x.view(6, 8), 4, out=fp8_like(x.view(6, 8)))
    codes, scales = fp8_like(x), data.normal(6, 2)
    group_quant(x, codes, scales, 4, 0.0, -448, 448)
    assert_all_same_bits((codes.view(6, 8), scales), want)
    got = ops.per_token_group_quant_fp8(x.view(48), 4, 0.0, FN)
    assert_all_same_bits(got, [part.flatten() for part in want])


def test_what_cannot_be_served_is_named(data):
    x, scales, e5m2 = data.normal(4, 16), data.normal(4, 2), torch.float8_e5m2
    for name, function, *args in [
        ("dtype", ops.per_token_group_quant_fp8, x, 8, 1e-10, e5m2),
        ("quant_dtype", ops.rms_norm_dynamic_per_token_quant, x, x[0], 1e-6, e5m2),
        ("quant_dtype", ops.silu_and_mul_per_block_quant, x, 8, e5m2),
        ("output_q", group_quant, x, fp8_like(x, e5m2), scales, 8, 1e-10, -448, 448),
    ]:
        assert_refused(name, function, *args, error=NotImplementedError)
    assert_refused("fp8_min", group_quant, x, fp8_like(x), scales, 8, 1e-10, -500, 500)
    options = 8, 1e-10, -448, 448, False, False, data.stale(4)
    assert_refused("masked_m", group_quant, x, fp8_like(x), scales, *options)


@pytest.mark.compile
def test_everything_traces(data):
    def layer(x, residual, weight, counts):
        tokens, scale = x.shape[1], weight[:1].abs()
        static = [fp8_like(x), fp8_like(x), fp8_like(x[..., :8])]
        ops.rms_norm_static_fp8_quant(static[0], x, weight, scale, 0.5)
        ops.fused_add_rms_norm_static_fp8_quant(static[1], x, residual, weight, scale, 0.5)
        ops.silu_and_mul_quant(static[2], x, scale)
        packed = fp8_like(x), counts.new_zeros(2, 1, tokens).mT
        group_quant(x, *packed, 8, 1e-10, -448.0, 448.0, True, False, counts)
        whole = fp8_like(x[..., :8], INT8), x.new_zeros(2, tokens, 2)
        group_quant(x, *whole, 4, 1e-10, -128.0, 127.0, False, True)
        return [
            *(residual, *static, *packed, *whole),
            *ops.per_token_group_quant_fp8(x, 8, column_major_scales=True, tma_aligned_scales=True),
            *ops.rms_norm_dynamic_per_token_quant(x, weight, 0.5, INT8, None, residual),
            *ops.rms_norm_per_block_quant(x, weight, 0.5, FN, [1, 8], scale, residual, True, 4),
            *ops.silu_and_mul_per_block_quant(x[0], 4, FN, scale, True),
        ]

    def arguments(tokens):
        rows = data.normal(2, tokens, 16), data.normal(2, tokens, 16)
        return *rows, data.normal(16), data.tensor([3, tokens - 1])

    assert_one_graph_serves(layer, arguments)
