"""compat.sglang gives each of SGLang's parameters its name, place and meaning."""

import pytest
import torch

import llm_kernels as K
from llm_kernels.compat import sglang as sgl_kernel

from .compare import assert_agree, assert_all_same_bits, assert_same_bits, bits
from .drop_in import assert_one_graph_serves
from .drop_in import data as data


def test_fp8_fourth_parameter_is_per_token(data):
    x = data.normal(3, 16)
    want_codes, want_scales = K.scaled_fp8_quant(x, per_token=True)
    codes, scales = sgl_kernel.scaled_fp8_quant(x, None, 5, True)
    assert_all_same_bits((codes[:3], scales[:3]), (want_codes, want_scales))
    assert bits(codes[3:]).tolist() == [[0] * 16] * 2
    named = sgl_kernel.scaled_fp8_quant(input=x, scale=want_scales[0], num_token_padding=None)
    assert_all_same_bits(named, K.scaled_fp8_quant(x, want_scales[0]))


def test_fp8_per_tensor_writes_or_reads_its_scale(data):
    x, scale = data.normal(3, 16), data.stale(1, dtype=torch.float32)
    static, dynamic = K.scaled_fp8_quant(x, scale.clone()), K.scaled_fp8_quant(x)
    codes = torch.empty_like(static[0])
    sgl_kernel.per_tensor_quant_fp8(input=x, output_q=codes, output_s=scale, is_static=True)
    assert_all_same_bits((codes, scale), static)
    sgl_kernel.per_tensor_quant_fp8(x, codes, scale)
    assert_all_same_bits((codes, scale), dynamic)


@pytest.mark.parametrize("name", ["per_token_quant_fp8", "sgl_per_token_quant_fp8"])
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_fp8_per_token(data, name, shape):
    x, scales = data.normal(3, 16), data.normal(*shape)
    expected = K.scaled_fp8_quant(x, per_token=True)
    codes = torch.empty_like(expected[0])
    getattr(sgl_kernel, name)(input=x, output_q=codes, output_s=scales)
    assert_all_same_bits((codes, scales.view(3, 1)), expected)


def test_rotary(data):
    positions, cache = data.tensor([0]), data.tensor([[0, 0, 1, 1]], torch.float32)
    q, k = (data.tensor([[[1, 2, 3, 4, 5]]], torch.half) for _ in range(2))
    sgl_kernel.rotary_embedding(positions, q, None, 5, cache)
    assert q.tolist() == [[[-3, -4, 1, 2, 5]]]
    apply = sgl_kernel.apply_rope_with_cos_sin_cache_inplace
    apply(q, k, cache, positions, is_neox=False, rope_dim=4)
    assert (q.tolist(), k.tolist()) == ([[[4, -3, -2, 1, 5]]], [[[-2, 1, -4, 3, 5]]])
    with pytest.raises(RuntimeError, match="rope_dim must be 0 or the width of cos_sin_cache"):
        apply(q, k, cache, positions, is_neox=True, rope_dim=2)
    with pytest.raises(RuntimeError, match=r"q must have shape \[tokens, heads, head_size\]"):
        apply(q[0], k[0], cache, positions, is_neox=True)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("cap", [0.0, 1.5])
def test_topk_caps_the_logits_and_then_adds_the_bias_to_them(data, renormalize, cap):
    logits, bias = data.normal(5, 12), data.normal(12)
    capped = cap * (logits / cap).tanh() if cap else logits
    best, experts = (capped + bias).softmax(1).topk(3)
    expected = (best / best.sum(1, keepdim=True) if renormalize else best, experts.int())
    named = {"gating_output": logits, "renormalize": renormalize}
    named |= {"moe_softcapping": cap, "correction_bias": bias}
    by_position, by_keyword = ((data.normal(5, 3), data.stale(5, 3)) for _ in range(2))
    sgl_kernel.topk_softmax(*by_position, *named.values())
    sgl_kernel.topk_softmax(topk_weights=by_keyword[0], topk_ids=by_keyword[1], **named)
    assert_agree(by_position, expected)
    assert_agree(by_keyword, expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 4, 2, 4, 0, 3, 4, 4], [-1, 0, 2, -1], [6]]),
        ({"pad_sorted_token_ids": True}, [[1, 4, 2, 4, 0, 3, 4, 4], [-1, 0, 2, -1], [6]]),
        ({"ignore_invalid_expert": True}, [[2, 4, 0, 3, 4, 4, 4, 4], [0, 2, -1, -1], [4]]),
    ],
)
def test_align_counts_a_bucket_for_unrouted_tokens(data, options, expected):
    ids, outputs = data.tensor([[2, -1], [0, 2]]), (data.stale(8), data.stale(4), data.stale(1))
    sgl_kernel.moe_align_block_size(ids, 3 + 1, 2, *outputs, data.stale(3 + 2), **options)
    assert [part.tolist() for part in outputs] == expected
    with pytest.raises(RuntimeError, match="num_experts must count the experts and one more"):
        sgl_kernel.moe_align_block_size(ids, 1, 2, *outputs, data.stale(2))


def test_sums(data):
    slots, output = data.tensor([[[1], [2], [4]]], torch.half), data.whole(1, 1)
    sgl_kernel.moe_sum(input_tensor=slots, output_tensor=output)
    assert output.item() == 7
    sgl_kernel.moe_sum_reduce(slots, output, routed_scaling_factor=2.5)
    assert output.item() == 17.5
    sgl_kernel.moe_sum_reduce(input_tensor=slots, output_tensor=output)
    assert output.item() == 0


def test_awq(data):
    qweight, qzeros = data.tensor([[0x76543210]]), data.tensor([[0x11111111]])
    scales = data.normal(1, 8, dtype=torch.bfloat16).abs()
    weight = sgl_kernel.awq_dequantize(qweight=qweight, scales=scales, qzeros=qzeros)
    assert_same_bits(weight, scales * data.tensor([-1, 3, 0, 4, 1, 5, 2, 6]))


@pytest.mark.compile
def test_everything_traces(data):
    def layer(x, positions, cache, bias, words):
        tokens = x.shape[0]
        q, k = x.view(tokens, 2, 8).split(1, dim=1)
        sgl_kernel.rotary_embedding(positions, x, None, 8, cache)
        sgl_kernel.apply_rope_with_cos_sin_cache_inplace(q, k, cache, positions, is_neox=False)
        weights, ids = x.new_empty(tokens, 2), words.new_empty(tokens, 2)
        sgl_kernel.topk_softmax(weights, ids, x, True, 2.0, bias)
        aligned = [ids.new_empty(length) for length in (tokens * 8, tokens * 2, 1)]
        sgl_kernel.moe_align_block_size(ids, 17, 4, *aligned, ids.new_empty(18), True)
        sums = x.new_empty(2, tokens, 8)
        sgl_kernel.moe_sum(x.view(tokens, 2, 8), sums[0])
        sgl_kernel.moe_sum_reduce(x.view(tokens, 2, 8), sums[1], 0.5)
        by_row, by_tensor = sgl_kernel.scaled_fp8_quant(x, None, None, True), K.scaled_fp8_quant(x)
        sgl_kernel.per_token_quant_fp8(-x, *by_row)
        sgl_kernel.per_tensor_quant_fp8(-x, *by_tensor)
        weight = sgl_kernel.awq_dequantize(words, x, words + 1)
        return weights, ids, *aligned, sums, *by_row, *by_tensor, weight

    def arguments(tokens):
        x, positions, cache = data.normal(tokens, 16), data.cyclic(5, tokens), data.normal(5, 8)
        return x, positions, cache, data.normal(16), data.cyclic(99, tokens, 2).int()

    assert_one_graph_serves(layer, arguments)
