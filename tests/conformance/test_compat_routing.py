"""The drop-ins' routing beyond our ops: SGLang's gate, shared experts and alignment's extras."""

import pytest
import torch

import llm_kernels as K
from llm_kernels.compat import sglang as sgl_kernel
from llm_kernels.compat import vllm as ops

from .compare import assert_agree, assert_all_same_bits
from .drop_in import assert_one_graph_serves, assert_refused
from .drop_in import data as data

gate = sgl_kernel.moe_fused_gate


def routed(logits, bias, k, scoring, groups=1, kept=1, cap=0.0):
    """The unnormalised weights and the ids, a token at a time, on the CPU."""
    weights, ids = [], []
    for row, row_bias in zip(
        logits.cpu().float(), bias.cpu().float().expand_as(logits), strict=True
    ):
        if scoring == "softmax":
            ranks = (cap * (row / cap).tanh() if cap else row) + row_bias
            scores = ranks.softmax(0)
        else:
            scores = row.sigmoid() if scoring == "sigmoid" else row.exp().log1p().sqrt()
            ranks = scores + row_bias
        best = sorted(
            torch.arange(len(row)).chunk(groups), key=lambda g: -ranks[g].topk(2)[0].sum()
        )
        ids.append(sorted(torch.cat(best[:kept]).tolist(), key=lambda e: -ranks[e])[:k])
        weights.append(scores[ids[-1]])
    return torch.stack(weights), torch.tensor(ids, dtype=torch.int32)


@pytest.mark.parametrize("scoring", ["sigmoid", "sqrtsoftplus", "softmax"])
@pytest.mark.parametrize("groups", [(1, 1), (4, 1), (40, 3)])
@pytest.mark.parametrize(
    ("renormalize", "applied", "epsilon"), [(True, True, 0), (False, False, 1), (True, False, 0.5)]
)
def test_gate(data, scoring, groups, renormalize, applied, epsilon):
    logits, bias = data.normal(80, 5).T, data.normal(80, dtype=torch.bfloat16)
    weights, ids = routed(logits, bias, 4, scoring, *groups, cap=-1.5)
    weights /= weights.sum(1, keepdim=True) + epsilon if renormalize else 1
    options = 0, renormalize, 2.5, applied, -1.5, *groups
    got = gate(logits, bias, 4, scoring.title(), *options, renormalize_epsilon=epsilon)
    assert_agree(got, (weights * (2.5 if applied else 1), ids))


def test_gate_tells_its_signatures_apart(data):
    x, bias = data.normal(3, 16), data.normal(16)
    options = dict(renormalize=True, bias=bias)
    sizes = dict(num_expert_group=4, topk_group=2, topk=3)
    want = K.grouped_topk(x, 3, num_groups=4, kept_groups=2, **options)
    for got in (
        gate(x, bias, 4, 2, topk=3),
        gate(x, bias, 4, topk_group=2, topk=3),
        gate(x, bias, **sizes),
        gate(x, bias, **sizes, routed_scaling_factor=None),
        gate(x, bias, 3, num_expert_group=4, topk_group=2),
        gate(scores=x, bias=bias, **sizes, apply_routed_scaling_factor_on_output=True),
    ):
        assert_all_same_bits(got, want)
    # The retired signature's factor is 0 by default.
    assert not gate(x, bias, **sizes, apply_routed_scaling_factor_on_output=True)[0].any()
    for got in (gate(x, bias, 3), gate(x, bias, topk=3), gate(x, bias, 3, topk_group=0)):
        assert_agree(got, K.topk_sigmoid(x, 3, **options))
    assert_agree(gate(x, None, 3, "softmax"), K.topk_softmax(x, 3, renormalize=True))
    assert_refused("scoring_func", gate, x, bias, 3, "tanh")


@pytest.mark.parametrize(("applied", "shared_weight"), [(False, 0.25), (True, 1)])
def test_gate_with_shared_experts(data, applied, shared_weight):
    x, bias = data.normal(3, 16), data.normal(16)
    weights, ids = gate(x, bias, 4, 2, 3, 0, 4.0, applied)
    want = (
        torch.cat([weights, data.tensor([[shared_weight] * 2] * 3, torch.float32)], 1),
        torch.cat([ids, data.tensor([[16, 17]] * 3)], 1),
    )
    assert_all_same_bits(gate(x, bias, 4, 2, 5, 2, 4.0, applied), want)
    assert_all_same_bits(gate(x, bias, 5, "sigmoid", 2, True, 4.0, applied, 0.0, 4, 2), want)
    assert_refused("num_fused_shared_experts", gate, x, bias, 4, 2, 2, 2, 4.0)


def test_gate_with_another_bias_padding_and_a_packed_result(data):
    x, biases, packed = data.normal(4, 16), data.normal(2, 16), data.stale(4, 3)
    weights, ids = routed(x, biases[[0, 1, 0, 1]], 3, "sqrtsoftplus")
    weights[3], ids[3] = 0, -1
    options = dict(bias_alt=biases[1], input_ids=data.tensor([5, 9, 0, 9]), bias_alt_token_id=9)
    options |= dict(num_token_non_padded=data.tensor(3), renormalize=False, packed_out=packed)
    assert_refused("bias_alt must", gate, x, biases[0], 3, **options | dict(bias_alt=None))
    assert_refused("packed_out must", gate, x, biases[0], 2, **options)
    got = gate(x, biases[0], 3, "sqrtsoftplus", **options, sqrtsoftplus_log1p=True)
    assert_agree(got, (weights, ids))
    halves = packed.cpu().view(torch.int16)
    assert_all_same_bits(
        (halves[:, ::2], halves[:, 1::2]), (got[0].cpu().bfloat16().view(torch.int16), ids.short())
    )


def test_gate_with_the_padding_of_each_rank(data):
    x, bias = data.normal(9, 16), data.normal(16)
    weights, ids = routed(x, bias, 3, "sigmoid")
    weights[[2, 3, 4, 5, 8]], ids[[2, 3, 4, 5, 8]] = 0, -1
    options = dict(renormalize=False, num_token_non_padded=data.tensor(8))
    assert_agree(gate(x, bias, 3, **options, dp_real_rows=data.tensor([2, 0, 3])), (weights, ids))
    for bad in (data.tensor([2, 0]), data.tensor([]), data.tensor([[3]]), data.normal(3)):
        assert_refused("dp_real_rows must", gate, x, bias, 3, dp_real_rows=bad)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("shared", [0, 1])
def test_sigmoid_with_a_factor_and_a_shared_expert(data, renormalize, shared):
    x, bias = data.normal(3, 8), data.normal(8)
    weights, ids = routed(x, bias, 2, "sigmoid")
    total = weights.sum(1, keepdim=True)
    want = [weights / total * 2.5 if renormalize else weights, ids]
    if shared:
        want[0] = torch.cat([want[0], torch.ones(3, 1) if renormalize else total / 2.5], 1)
        want[1] = torch.nn.functional.pad(ids, (0, 1), value=8)
    out = data.normal(3, 2 + shared), data.stale(3, 2 + shared)
    assert_refused("shared_experts", sgl_kernel.topk_sigmoid, *out, x, renormalize, bias, 2.5, 2)
    assert_refused("bias", sgl_kernel.topk_sigmoid, *out, x, renormalize, bias[1:], 2.5, shared)
    sgl_kernel.topk_sigmoid(*out, x, renormalize, bias, 2.5, shared)
    assert_agree(out, want)


def test_a_negative_soft_cap(data):
    x, out = data.normal(3, 8), (data.normal(3, 2), data.stale(3, 2))
    sgl_kernel.topk_softmax(*out, x, False, -1.5)
    assert_agree(out, routed(x, x * 0, 2, "softmax", cap=-1.5))


@pytest.mark.parametrize(
    ("expert_map", "want"), [(None, [0, -1, 2, 3, -1, 5]), ([1, -1, 0], [0, -1, 2, -1, -1, 5])]
)
def test_scatter_idx_marks_dropped_ids(data, expert_map, want):
    ids, scatter = data.tensor([[2, -1], [0, 1], [3, 0]]), data.stale(6, 1)
    lists, table = [data.stale(size) for size in (8, 4, 1)], expert_map and data.tensor(expert_map)
    for bad in (scatter[1:], scatter.long()):
        assert_refused("scatter_idx must", ops.moe_align_block_size, ids, 3, 2, *lists, table, bad)
    assert_refused("block_size", ops.moe_align_block_size, ids, 3, 0, *lists, table, scatter)
    ops.moe_align_block_size(ids, 3, 2, *lists, table, scatter)
    assert scatter.flatten().tolist() == want
    assert_all_same_bits(
        lists, K.moe_align_block_size(ids, num_experts=3, block_size=2, expert_map=table)
    )


@pytest.mark.parametrize(
    ("sentinel", "want"),
    [
        (False, [[1, 4, 0, 4, 4, 4, 4, 4], [-1, 2, -1, -1], [4, 1]]),
        (True, [[1, 2, 3, 4, 0, 4, 4, 4], [-1, -1, 2, -1], [6, 2]]),
    ],
)
def test_sglang_alignment_counts_its_leading_blocks(data, sentinel, want):
    ids, lists = data.tensor([[2, -1], [3, -5]]), [data.stale(size) for size in (8, 4, 2)]
    named = dict(expert_ids=lists[1], num_tokens_post_pad=lists[2], cumsum_buffer=data.stale(5))
    named |= dict(write_inactive_prefix_count=True, map_invalid_experts_to_sentinel=sentinel)
    sgl_kernel.moe_align_block_size(ids, 4, 2, lists[0], **named, pad_expert_ids=True)
    assert [part.tolist() for part in lists] == want


@pytest.mark.compile
def test_everything_traces(data):
    def layer(x, bias, tokens_ids):
        tokens = x.shape[0]
        weights, ids = x.new_empty(tokens, 3), tokens_ids.new_empty(tokens, 3)
        sgl_kernel.topk_sigmoid(weights, ids, x, False, bias, 2.5, 1)
        lists = [
            ids.new_empty(size) for size in (tokens * 6, tokens * 3, 1, tokens * 6, tokens * 3, 2)
        ]
        scatter, packed = ids.new_empty(tokens * 3, 1), torch.empty_like(ids)
        ops.moe_align_block_size(ids, 16, 2, *lists[:3], None, scatter)
        extras = dict(write_inactive_prefix_count=True, map_invalid_experts_to_sentinel=True)
        sgl_kernel.moe_align_block_size(ids, 17, 2, *lists[3:], None, **extras)
        options = dict(bias_alt=-bias, input_ids=tokens_ids, bias_alt_token_id=1, packed_out=packed)
        options |= dict(num_token_non_padded=tokens_ids[5], renormalize_epsilon=0.5)
        options |= dict(dp_real_rows=tokens_ids[4:5])
        return [
            *(weights, ids, scatter, packed, *lists),
            *gate(x, bias, 3, "sqrtsoftplus", 1, True, 2.5, False, 0.0, 4, 2, **options),
            *gate(x, bias, num_expert_group=4, topk_group=2, topk=3),
            *gate(x, None, 3, scoring_func="softmax", moe_softcapping=2.0),
        ]

    def arguments(tokens):
        return data.normal(tokens, 16), data.normal(16), data.cyclic(6, tokens).int()

    assert_one_graph_serves(layer, arguments)
