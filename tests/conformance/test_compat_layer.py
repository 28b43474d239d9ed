"""The drop-ins' norms, activations, group scales and sigmoid routing, by position and keyword."""

import pytest
import torch

import llm_kernels as K
from llm_kernels.compat import sglang as sgl_kernel
from llm_kernels.compat import vllm as ops

from .compare import assert_all_same_bits, assert_same_bits
from .drop_in import assert_one_graph_serves, fp8_like
from .drop_in import data as data

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@pytest.fixture(params=["by position", "by keyword"])
def call(request):
    """Calls a function with arguments that are given by name, in upstream's order."""
    if request.param == "by keyword":
        return lambda function, /, **named: function(**named)
    return lambda function, /, **named: function(*named.values())


def test_norms(data, call):
    x, residual, weight = data.normal(3, 2, 16), data.normal(3, 2, 16), data.normal(16)
    want, out = K.rms_norm(x, weight, 0.5), torch.empty_like(x)
    assert call(ops.rms_norm, out=out, input=x, weight=weight, epsilon=0.5) is None
    assert_same_bits(out, want)
    named = {"input": x, "weight": weight, "eps": 0.5, "out": out.zero_(), "enable_pdl": True}
    assert call(sgl_kernel.rmsnorm, **named) is out
    assert_same_bits(out, want)
    assert_same_bits(sgl_kernel.rmsnorm(x / 1000, weight), K.rms_norm(x / 1000, weight, 1e-6))

    want = x.clone(), residual.clone()
    K.fused_add_rms_norm(*want, weight, 0.5)
    for function, eps in (ops.fused_add_rms_norm, "epsilon"), (sgl_kernel.fused_add_rmsnorm, "eps"):
        got = x.clone(), residual.clone()
        call(function, input=got[0], residual=got[1], weight=weight, **{eps: 0.5})
        assert_all_same_bits(got, want)


@pytest.mark.parametrize("name", ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"])
def test_activations(data, call, name):
    x, outs = data.normal(3, 2, 10), data.normal(2, 3, 2, 5).unbind()
    approximate = "tanh" if "tanh" in name else "none"
    want = K.silu_and_mul(x) if "silu" in name else K.gelu_and_mul(x, approximate=approximate)
    call(getattr(ops, name), out=outs[0], x=x)
    assert call(getattr(sgl_kernel, name), input=x, out=outs[1]) is outs[1]
    assert_all_same_bits([*outs, getattr(sgl_kernel, name)(x)], [want] * 3)


@pytest.mark.parametrize(
    ("shape", "column_major", "aligned", "strides"),
    [
        ((6, 16), False, False, (2, 1)),
        ((6, 16), True, False, (1, 6)),
        ((6, 16), True, True, (1, 8)),
        ((2, 3, 16), False, True, (6, 2, 1)),
        ((2, 3, 16), True, True, (8, 1, 4)),
    ],
)
def test_vllm_group_scales(data, call, shape, column_major, aligned, strides):
    x = data.normal(6, 16)
    named = {"x": x.view(shape), "group_size": 8, "eps": 1.5, "dtype": FNUZ}
    named |= {"column_major_scales": column_major, "tma_aligned_scales": aligned}
    for out, ue8m0 in ((None, None), (fp8_like(x, FNUZ).view(shape), True)):
        codes, scales = call(ops.per_token_group_quant_fp8, **named, out_q=out, use_ue8m0=ue8m0)
        assert out is None or codes is out
        assert (codes.shape, scales.stride()) == (shape, strides)
        options = {"eps": 1.5, "power_of_two_scales": bool(ue8m0), "out": fp8_like(x, FNUZ)}
        want = K.per_group_fp8_quant(x, 8, **options)
        assert_all_same_bits((codes.view(6, 16), scales.reshape(6, 2)), want)


@pytest.mark.parametrize("fused", [False, True])
def test_sglang_group_scales(data, call, fused):
    x, scales = data.normal(2, 3, 32 if fused else 16), data.normal(2, 2, 3).mT
    codes = fp8_like(x[..., :16])
    named = {"input": x, "output_q": codes, "output_s": scales, "group_size": 8, "eps": 1e-10}
    named |= {"fp8_min": -448.0, "fp8_max": 448.0, "scale_ue8m0": True, "fuse_silu_and_mul": fused}
    call(sgl_kernel.sgl_per_token_group_quant_8bit, **named, masked_m=None, enable_v2=True)
    function = K.silu_and_mul_fp8_quant if fused else K.per_group_fp8_quant
    want = function(x.flatten(0, 1), 8, power_of_two_scales=True, out=fp8_like(codes.view(6, 16)))
    assert_all_same_bits((codes.view(6, 16), scales.reshape(6, 2)), want)

    with pytest.raises(RuntimeError, match=r"the scales must have shape \[2, 3\] but for the last"):
        sgl_kernel.sgl_per_token_group_quant_8bit(**named | {"output_s": scales.reshape(3, 2, 2)})


def test_vllm_fusions(data, call):
    x, weight, cap = data.normal(2, 3, 16), data.normal(16), data.normal(1).abs()
    rows, residual = x.view(6, 16), data.normal(2, 3, 16)
    total = residual.view(6, 16).clone()
    out = fp8_like(rows, FNUZ)
    want = K.fused_add_rms_norm_fp8_quant(rows, total, weight, 0.5, scale_ub=cap, out=out)
    named = {"input": x, "weight": weight, "epsilon": 0.5, "quant_dtype": FNUZ, "scale_ub": cap}
    codes, scales = call(ops.rms_norm_dynamic_per_token_quant, **named, residual=residual)
    assert codes.shape == x.shape
    assert_all_same_bits((codes.view(6, 16), scales, residual.view(6, 16)), (*want, total))

    rows[0] = 0
    named = {"input": rows, "group_size": 4, "quant_dtype": FN, "scale_ub": None}
    got = call(ops.silu_and_mul_per_block_quant, **named, is_scale_transposed=True)
    want = K.silu_and_mul_fp8_quant(rows, 4, eps=2**-9, out=fp8_like(rows[:, :8]))
    assert_all_same_bits(got, want)
    assert got[1].stride() == (1, 6)
    assert got[1][0].tolist() == pytest.approx([1 / (448 * 512)] * 2)


@pytest.mark.parametrize("bias_type", [torch.float32, torch.bfloat16])
def test_sigmoid_routing(data, call, bias_type):
    logits, bias = data.normal(3, 16), data.normal(16, dtype=bias_type)
    padding = data.tensor([0, 1, 0], torch.bool)
    options = {"renormalize": True, "bias": bias.float()}

    out, rows = (data.normal(3, 2), data.stale(3, 2)), data.stale(3, 2)
    named = {"topk_weights": out[0], "topk_ids": out[1]}
    rest = {"gating_output": logits, "renormalize": True}
    call(sgl_kernel.topk_sigmoid, **named, **rest, correction_bias=bias)
    assert_all_same_bits(out, K.topk_sigmoid(logits, 2, **options))
    rest |= {"e_score_correction_bias": bias, "routed_scaling_factor": 2.5, "is_padding": padding}
    call(ops.topk_sigmoid, **named, token_expert_indices=rows, **rest)
    weights, ids = K.topk_sigmoid(logits, 2, **options, scale=2.5)
    assert_all_same_bits(out, (weights, ids.masked_fill(padding[:, None], -1)))
    assert rows.tolist() == [[0, 3], [1, 4], [2, 5]]

    options |= {"num_groups": 4, "kept_groups": 2}
    sizes = {"num_expert_group": 4, "topk_group": 2, "topk": 3}
    for code, scoring in enumerate(("none", "sigmoid")):
        want = K.grouped_topk(logits, 3, **options, scoring=scoring, scale=2.5)
        named = {"scores": logits, **sizes, "renormalize": True, "routed_scaling_factor": 2.5}
        named |= {"bias": bias, "scoring_func": code}
        assert_all_same_bits(call(ops.grouped_topk, **named), want)
        want[0][1], want[1][1] = 0, -1
        assert_all_same_bits(call(ops.grouped_topk, **named, is_padding=padding), want)
    with pytest.raises(RuntimeError, match="scoring_func must be 0 or 1, got 2"):
        ops.grouped_topk(**named | {"scoring_func": 2})

    named = {"input_tensor": logits, "bias": bias, **sizes, "num_fused_shared_experts": 0}
    for applied, scale in ((False, 1.0), (True, 2.5)):
        factor = {"routed_scaling_factor": 2.5, "apply_routed_scaling_factor_on_output": applied}
        got = call(sgl_kernel.moe_fused_gate, **named, **factor)
        assert_all_same_bits(got, K.grouped_topk(logits, 3, **options, scale=scale))


@pytest.mark.compile
def test_everything_traces(data):
    def layer(x, residual, weight):
        tokens = x.shape[0]
        ops.fused_add_rms_norm(x, residual, weight, 1e-6)
        sgl_kernel.fused_add_rmsnorm(x, residual, weight)
        ops.rms_norm(x, x, None, 1e-6)
        gated = x.new_empty(tokens, 8)
        ops.gelu_tanh_and_mul(gated, sgl_kernel.rmsnorm(x, weight))
        codes, scales = fp8_like(gated), x.new_empty(tokens, 2)
        sgl_kernel.sgl_per_token_group_quant_fp8(x, codes, scales, 4, 1e-10, -448, 448, True, True)
        return [
            *(residual, gated, codes, scales, sgl_kernel.silu_and_mul(x)),
            *ops.per_token_group_quant_fp8(x, 8, column_major_scales=True, tma_aligned_scales=True),
            *ops.per_token_group_quant_fp8(x.view(tokens, 2, 8), 4),
            *ops.rms_norm_dynamic_per_token_quant(x, weight, 1e-6, FN, None, residual),
            *ops.silu_and_mul_per_block_quant(x, 4, FN, None, True),
            *ops.grouped_topk(x, 4, 2, 3, True, 2.5, weight, 1, x[:, 0] > 0),
            *sgl_kernel.moe_fused_gate(x, weight.bfloat16(), 4, 2, 3),
        ]

    def arguments(tokens):
        return data.normal(tokens, 16), data.normal(tokens, 16), data.normal(16)

    assert_one_graph_serves(layer, arguments)
