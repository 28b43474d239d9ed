"""compat.vllm gives each of vLLM's parameters, old and new, its name, place and meaning."""

import pytest
import torch

import llm_kernels as K
from llm_kernels.compat import vllm as ops

from .compare import assert_agree, assert_all_same_bits, assert_same_bits, bits
from .drop_in import assert_one_graph_serves
from .drop_in import data as data


def test_fp8_modes_by_position_and_by_keyword(data):
    x, scale, cap = data.normal(4, 16), data.normal(1).abs(), data.normal(1).abs()
    capped = K.scaled_fp8_quant(x, per_token=True, scale_ub=cap)
    assert_all_same_bits(ops.scaled_fp8_quant(x, None, None, cap, True), capped)
    named = ops.scaled_fp8_quant(input=x, scale_ub=cap, use_per_token_if_dynamic=True)
    assert_all_same_bits(named, capped)
    assert_all_same_bits(ops.scaled_fp8_quant(x, scale_ub=cap), K.scaled_fp8_quant(x))
    codes, returned = ops.scaled_fp8_quant(x, scale, None, cap, True)
    assert returned is scale
    assert_same_bits(codes, K.scaled_fp8_quant(x, scale)[0])


def test_fp8_output(data):
    x = data.normal(4, 16)
    expected, _ = K.scaled_fp8_quant(x)
    output = torch.empty_like(expected)
    assert ops.scaled_fp8_quant(x, output=output)[0] is output
    assert_same_bits(output, expected)
    with pytest.raises(RuntimeError, match="num_token_padding must be None with output"):
        ops.scaled_fp8_quant(x, num_token_padding=8, output=output)


@pytest.mark.parametrize("padding", [2, 4, 17])
@pytest.mark.parametrize("mode", ["static", "blocks", "per tensor", "per token"])
def test_fp8_padding_rows_are_zeros(data, mode, padding):
    x = data.normal(4, 16)
    static = {"static": data.normal(1).abs(), "blocks": data.normal(2, 4).abs()}.get(mode)
    per_token = mode == "per token"
    want_codes, want_scale = K.scaled_fp8_quant(x, static, per_token=per_token)
    codes, scale = ops.scaled_fp8_quant(x, static, padding, use_per_token_if_dynamic=per_token)
    rows = (0, 0, 0, max(padding - 4, 0))
    assert_same_bits(bits(codes), torch.nn.functional.pad(bits(want_codes), rows))
    assert_same_bits(scale, torch.nn.functional.pad(want_scale, rows) if per_token else want_scale)


@pytest.mark.parametrize(
    ("shape", "group_shape", "grid"),
    [
        ((4,), (1, -1), (4, 1)),
        ((4,), (-1, 1), (1, 4)),
        ((2,), (2, 4), (2, 1)),
        ((2,), (4, 2), (1, 2)),
        ((2, 4), (2, 1), (2, 4)),
        ((1, 2), [-1, 2], (1, 2)),
        ((1,), (3, 3), (1, 1)),
    ],
)
def test_fp8_group_shape(data, shape, group_shape, grid):
    x, scale = data.normal(4, 4), data.normal(*shape).abs()
    codes, returned = ops.scaled_fp8_quant(x, scale, group_shape=group_shape)
    assert returned is scale
    assert_same_bits(codes, K.scaled_fp8_quant(x, scale.view(grid))[0])


@pytest.mark.parametrize(
    ("shape", "group_shape", "message"),
    [
        ((4,), None, "scale must"),
        ((4,), (2, 2), r"scale must have shape \[2, 2\] for group_shape"),
        ((2,), (1, -1), r"scale must have shape \[4, 1\] for group_shape"),
        ((2, 2), (1, 2), r"scale must have shape \[4, 2\] for group_shape"),
        ((4,), (3, -1), "group_shape must have -1 or a divisor of 4, got 3"),
        ((4,), (0, -1), "group_shape must have -1 or a divisor of 4, got 0"),
        ((4,), (1,), "group_shape must have two entries"),
    ],
)
def test_fp8_group_shape_must_fit(data, shape, group_shape, message):
    with pytest.raises(RuntimeError, match=message):
        ops.scaled_fp8_quant(data.normal(4, 4), data.normal(*shape), group_shape=group_shape)


def test_rotary_offset_and_inverse(data):
    positions, quarter_turn = data.tensor([0]), data.tensor([[0, 1]], torch.float32)
    query, key = (data.tensor([[1, 2, 3, 4]], torch.float32) for _ in range(2))
    ops.rotary_embedding(positions, query, None, 4, quarter_turn, True, 2, True)
    assert query.tolist() == [[1, 2, 4, -3]]
    ops.rotary_embedding(
        positions=positions,
        query=query,
        key=key,
        head_size=4,
        cos_sin_cache=quarter_turn,
        is_neox=False,
        rope_dim_offset=2,
        inverse=False,
    )
    assert (query.tolist(), key.tolist()) == ([[1, 2, 3, 4]], [[1, 2, -4, 3]])


@pytest.mark.parametrize("spelling", ["token_expert_indices", "token_expert_indicies"])
def test_topk_by_keyword(data, spelling):
    logits, rows = data.normal(3, 8), data.stale(3, 2)
    weights, ids = data.normal(3, 2), data.stale(3, 2)
    ops.topk_softmax(topk_weights=weights, topk_ids=ids, gating_output=logits, **{spelling: rows})
    assert_agree((weights, ids), (logits.softmax(1).topk(2).values, logits.topk(2).indices.int()))
    assert rows.tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(TypeError, match="token_expert_indices"):
        ops.topk_softmax(weights, ids, gating_output=logits)
    with pytest.raises(TypeError, match="gating_output"):
        ops.topk_softmax(weights, ids, rows)


def test_topk_bias_moves_the_choice_and_padding_rows_get_no_expert(data):
    logits = data.tensor([[1, 3, 12, 4]] * 2, torch.float32).log()
    bias, is_padding = data.tensor([2, 1, 0, 0], torch.float32), data.tensor([0, 1], torch.bool)
    weights, ids = data.normal(2, 2), data.stale(2, 2)
    ops.topk_softmax(weights, ids, data.stale(2, 2), logits, True, bias, is_padding)
    assert ids.tolist() == [[0, 1], [-1, -1]]
    assert_agree([weights], [torch.tensor([[0.25, 0.75]] * 2)])


def test_align_takes_experts_before_block_size(data):
    ids, outputs = data.tensor([[2, 0], [0, 1]]), (data.stale(7), data.stale(4), data.stale(1))
    ops.moe_align_block_size(ids, 3, 2, *outputs)
    assert [part.tolist() for part in outputs] == [[1, 2, 3, 4, 0, 4, 4], [0, 1, 2, -1], [6]]
    names = ("sorted_token_ids", "experts_ids", "num_tokens_post_pad")
    named = dict(zip(names, outputs, strict=True), expert_map=data.tensor([1, -1, 0]))
    ops.moe_align_block_size(topk_ids=ids, num_experts=3, block_size=2, **named)
    assert [part.tolist() for part in outputs] == [[0, 4, 1, 2, 4, 4, 4], [0, 1, -1, -1], [4]]


def test_sum_uses_the_expert_map_only_with_ids(data):
    slots, output = data.tensor([[[1], [2], [4]]], torch.half), data.whole(1, 1)
    expert_map = data.tensor([0, -1])
    ops.moe_sum(input=slots, output=output, expert_map=expert_map)
    assert output.item() == 7
    ops.moe_sum(slots, output, data.tensor([[-1, 0, 1]]), expert_map)
    assert output.item() == 2


def test_awq_launch_shapes_change_nothing(data):
    qweight, scales, zeros = data.tensor([[0x76543210]]), data.whole(1, 8), data.tensor([[0]])
    expected = [scales * data.tensor([0, 4, 1, 5, 2, 6, 3, 7])]
    named = {"qweight": qweight, "scales": scales, "zeros": zeros}
    assert_agree([ops.awq_dequantize(qweight, scales, zeros, 0, 0, 0)], expected)
    assert_agree([ops.awq_dequantize(**named, split_k_iters=8, thx=4, thy=2)], expected)
    assert_agree([ops.awq_dequantize_triton(**named, block_size_x=8, block_size_y=8)], expected)


@pytest.mark.compile
def test_everything_traces(data):
    def layer(x, row_scales, ids, cache, words):
        tokens = x.shape[0]
        ops.rotary_embedding(ids[:, 0], x, None, 8, cache, True)
        weights, chosen = x.new_empty(tokens, 2), ids.new_empty(tokens, 2, dtype=torch.int32)
        rows, total = torch.empty_like(chosen), x.new_empty(tokens, 8)
        ops.topk_softmax(weights, chosen, rows, x, True)
        aligned = [chosen.new_empty(length) for length in (tokens * 8, tokens * 2, 1)]
        ops.moe_align_block_size(chosen, 16, 4, *aligned)
        ops.moe_sum(x.view(tokens, 2, 8), total, chosen)
        return [
            *(weights, chosen, rows, total, *aligned),
            *ops.scaled_fp8_quant(x),
            *ops.scaled_fp8_quant(x, None, 17, None, True),
            *ops.scaled_fp8_quant(x, row_scales, group_shape=(1, -1)),
            ops.awq_dequantize(words, x, words + 1, 0, 0, 0),
        ]

    def arguments(tokens):
        x, row_scales, ids = data.normal(tokens, 16), data.normal(tokens), data.cyclic(5, tokens, 2)
        return x, row_scales, ids, data.normal(5, 8), data.cyclic(99, tokens, 2).int()

    assert_one_graph_serves(layer, arguments)
