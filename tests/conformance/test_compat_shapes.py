"""The drop-ins take the ranks, strides, dtypes and numbers that upstream does."""

from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch

import llm_kernels as K
from llm_kernels.compat import sglang as sgl_kernel
from llm_kernels.compat import vllm as ops

from .compare import assert_agree, assert_all_same_bits, assert_same_bits, bits
from .drop_in import assert_one_graph_serves, assert_refused, fp8_like, swapped
from .drop_in import data as data

FIVE = 2, 3, 1, 2, 16


@pytest.mark.parametrize("layout", [torch.clone, swapped])
def test_norms_and_activations_of_five_dimensions(data, layout):
    x, residual, weight = layout(data.normal(*FIVE)), layout(data.normal(*FIVE)), data.normal(16)
    rows, out = x.reshape(12, 16), layout(data.normal(*FIVE))
    ops.rms_norm(out, x, weight, 0.5)
    want = K.rms_norm(rows, weight, 0.5).view(FIVE)
    assert_all_same_bits([out, sgl_kernel.rmsnorm(x, weight, 0.5)], [want] * 2)
    for name, want in {
        "silu_and_mul": K.silu_and_mul(rows),
        "gelu_and_mul": K.gelu_and_mul(rows),
        "gelu_tanh_and_mul": K.gelu_and_mul(rows, approximate="tanh"),
    }.items():
        getattr(ops, name)(out[..., :8], x)
        got = out[..., :8], getattr(sgl_kernel, name)(x)
        assert_all_same_bits(got, [want.view(got[0].shape)] * 2)
    total = x + residual
    assert_refused("residual must have", ops.fused_add_rms_norm, x, out.mT, weight, 0.5)
    assert_refused("weight must have", ops.fused_add_rms_norm, x, residual, weight[1:], 0.5)
    ops.fused_add_rms_norm(x, residual, weight, 0.5)
    want = K.rms_norm(total.reshape(12, 16), weight, 0.5).view(FIVE)
    assert_all_same_bits((x, residual), (want, total))


def test_norm_of_a_transposed_input(data):
    x, weight, out = data.normal(16, 3).T, data.normal(16), data.normal(3, 16)
    ops.rms_norm(out, x, weight, 0.5)
    assert_same_bits(out, K.rms_norm(x.contiguous(), weight, 0.5))


@pytest.mark.parametrize("shape", [(3, 16), (3, 3, 16), (3, 2, 3, 16)])
def test_a_norm_weight_for_each_outermost_index(data, shape):
    x, weight = data.normal(*shape, dtype=torch.half), data.normal(3, 16, dtype=torch.half)
    out = torch.empty_like(x)
    ops.rms_norm(out, x, weight, 0.5)
    assert_agree(out, [K.rms_norm(x[i], weight[i], 0.5) for i in range(3)])
    assert_refused(r"weight must have shape \[3, 16\]", ops.rms_norm, out, x, weight[:1], 0.5)


@pytest.mark.parametrize("enable_pdl", [None, False, True])
@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("weight_type", [torch.half, torch.float32])
def test_gemma_norms_fp32_weights_and_plain_launches(data, enable_pdl, offset, weight_type):
    x, residual = data.normal(2, 3, 16, dtype=torch.half).unbind()
    weight, prefix = data.normal(16, dtype=weight_type), "gemma_" * int(offset)
    want = [K.rms_norm(rows, weight, 0.5, weight_offset=offset) for rows in (x, x + residual)]
    got = [None, x.clone(), residual.clone()]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got[0] = getattr(sgl_kernel, f"{prefix}rmsnorm")(x, weight, 0.5, None, enable_pdl)
        getattr(sgl_kernel, f"{prefix}fused_add_rmsnorm")(*got[1:], weight, 0.5, enable_pdl)
    assert_all_same_bits(got, [*want, x + residual])
    wide = offset or weight_type != x.dtype
    names = (
        ("offset_rms_norm", "offset_add_rms_norm") if wide else ("rms_norm", "fused_add_rms_norm")
    )
    called = {event.name for event in profile.events()}
    assert [f"llm_kernels::serial_{name}" in called for name in names] == [enable_pdl is False] * 2
    if not offset:
        ops.rms_norm(got[0].zero_(), x, weight, 0.5)
        ops.fused_add_rms_norm(x, residual, weight, 0.5)
        assert_all_same_bits((got[0], x, residual), (*want, got[2]))


def test_sglang_norm_in_its_other_order(data):
    x, weight, out = data.normal(3, 16), data.normal(16), data.normal(3, 16)
    want = K.rms_norm(x, weight, 0.5)
    sgl_kernel.rmsnorm(x, weight, out, 0.5)
    sgl_kernel.rmsnorm(x, weight, None, 0.5)
    assert_all_same_bits((out, x), (want, want))


def test_sglang_norm_rounds_before_the_weight_on_request(data):
    x, residual, (weight, *_) = data.normal(3, 8, 64, dtype=torch.bfloat16).unbind()
    total = x.float() + residual
    want = K.rms_norm(total, None, 0.5).bfloat16() * weight, total.bfloat16()
    sgl_kernel.fused_add_rmsnorm(x, residual, weight, 0.5, cast_x_before_out_mul=True)
    assert_all_same_bits((x, residual), want)


def test_sglang_plain_norm_rounds_before_the_weight_on_request(data):
    x, out, (weight, *_) = data.normal(3, 8, 64, dtype=torch.bfloat16).unbind()
    want = K.rms_norm(x, None, 0.5) * weight
    assert not torch.equal(want, K.rms_norm(x, weight, 0.5))
    norm = partial(sgl_kernel.rmsnorm, cast_x_before_out_mul=True)
    assert_refused("weight must", norm, x, weight[1:], out, 0.5)
    norm(x, weight, out, 0.5)
    assert_same_bits(out, want)


def test_activations_skip_unrouted_rows_and_padding(data):
    x, experts = data.normal(8, 16), data.tensor([0, -1, 3, 2])
    lists = dict(sorted_token_ids=data.tensor([0, 5, 1, 2, 3, 4, 1]), num_valid_tokens=5)
    lists["num_tokens_post_padded"] = data.tensor([6])
    for options, live in (({}, [0, 1, 4, 5, 6, 7]), (lists, [0, 4, 5])):
        out = data.normal(8, 8)
        want = out.clone()
        want[live] = K.gelu_and_mul(x)[live]
        assert sgl_kernel.gelu_and_mul(x, out, experts, 2, **options) is out
        assert_same_bits(out, want)
    assert_refused("expert_ids must have", sgl_kernel.silu_and_mul, x, out, experts)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("shape", "codes_shape"),
    [((4, 8, 64),) * 2, ((64,),) * 2, ((), ()), ((4, 8), (32,)), ((4, 8), (6, 8))],
)
def test_per_tensor_fp8_of_any_shape(data, shape, codes_shape, static):
    x, scale = data.normal(*shape), data.tensor(0.01, torch.float32)
    codes, count = fp8_like(data.normal(*codes_shape)), x.numel()
    want = K.scaled_fp8_quant(
        x.view(1, -1), scale.clone() if static else None, out=fp8_like(x.view(1, -1))
    )
    sgl_kernel.per_tensor_quant_fp8(x, codes, scale, static)
    assert_all_same_bits((codes.view(-1)[:count], scale.view(1)), (want[0][0], want[1].view(1)))
    assert (bits(codes).view(-1)[count:] == 77).all()
    short = codes.view(-1)[: count - 1]
    assert_refused("output_q must have", sgl_kernel.per_tensor_quant_fp8, x, short, scale, static)


def test_per_token_fp8_into_longer_outputs(data):
    x, codes, scales = data.normal(3, 16), fp8_like(data.normal(5, 16)), data.normal(5, 1)
    want = codes.clone(), scales.clone()
    want[1][:3] = K.scaled_fp8_quant(x, per_token=True, out=want[0][:3])[1]
    sgl_kernel.per_token_quant_fp8(x, codes, scales)
    assert_all_same_bits((codes, scales), want)
    assert_refused("must have shape", sgl_kernel.per_token_quant_fp8, x, codes[:2], scales[:2])


def test_routing_and_sums_with_a_batch_dimension(data):
    logits = data.normal(2, 3, 8)
    for ours, plain in ((ops.topk_softmax, K.topk_softmax), (ops.topk_sigmoid, K.topk_sigmoid)):
        out = data.normal(2, 3, 2), data.stale(2, 3, 2)
        ours(*out, data.stale(6, 2), logits)
        assert_all_same_bits([part.view(6, 2) for part in out], plain(logits.view(6, 8), 2))
    assert_refused("contiguous", ops.topk_softmax, swapped(out[0]), out[1], out[1].clone(), logits)
    slots, total = data.whole(6, 2, 8), data.whole(2, 3, 8)
    ops.moe_sum(slots, total)
    assert_agree([total.view(6, 8)], [slots.sum(1)])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32])
def test_alignment_of_any_integers_in_any_shape(data, dtype):
    ids, want = (
        data.tensor([[[2, 0]], [[0, 1]]], dtype),
        [[1, 2, 3, 4, 0, 4, 4, 4], [0, 1, 2, -1], [6]],
    )
    lists = [[data.stale(length) for length in (8, 4, 1)] for _ in range(2)]
    ops.moe_align_block_size(ids, 3, 2, *lists[0], data.tensor([0, 1, 2, -1]))
    sgl_kernel.moe_align_block_size(ids, 4, 2, *lists[1], data.stale(5))
    assert [[part.tolist() for part in each] for each in lists] == [want] * 2


def test_rotary_of_two_dtypes_and_its_result(data):
    positions, cache = data.tensor([1, 0]), data.normal(2, 8)
    q, k = data.normal(2, 3, 8), data.normal(2, 1, 8, dtype=torch.bfloat16)
    want = [sgl_kernel.rotary_embedding(positions, x.clone(), None, 8, cache)[0] for x in (q, k)]
    apply = sgl_kernel.apply_rope_with_cos_sin_cache_inplace
    assert_refused("must have shape", apply, q[:1], k, cache, positions, is_neox=True)
    assert_refused("must have shape", apply, q, k[:1], cache, positions, is_neox=True)
    apply(q, k, cache, positions, is_neox=True)
    assert_all_same_bits((q, k), want)


@pytest.mark.parametrize("slots", [[4, 0, 2], [-1, 3, 5], [-1, 9, -7]])
def test_rotary_stores_keys_and_values(data, slots):
    q, k, v = data.normal(3, 6, 8).split(2, dim=1)
    positions, cache, buffers = data.tensor([1, 0, 3]), data.normal(4, 8), data.normal(2, 5, 16)
    want = q.clone(), k.clone(), buffers.clone()
    K.rotary_embedding(positions, *want[:2], 8, cache)
    for token, slot in enumerate(slots):
        if 0 <= slot < 5:
            want[2][:, slot] = torch.stack([want[1][token], v[token]]).flatten(1)
    fields = dict(value=v, k_buffer=buffers[0], v_buffer=buffers[1], cache_loc=data.tensor(slots))
    apply, args = sgl_kernel.apply_rope_with_cos_sin_cache_inplace, (q, k, cache, positions)
    for name, tensor in fields.items():
        bad = SimpleNamespace(**fields | {name: tensor[..., 1:]})
        assert_refused(
            f"fused_args.{name}", apply, *args, is_neox=True, fused_args=bad, watch=[buffers]
        )
    apply(*args, is_neox=True, fused_args=SimpleNamespace(**fields))
    assert_all_same_bits((q, k, buffers), want)


@pytest.mark.parametrize("number", [numpy.int64, numpy.int32, torch.tensor])
def test_integers_from_numpy_and_torch(data, number):
    x, ids, weight = data.normal(4, 16), data.cyclic(3, 4, 2), data.normal(16)
    cache, b, fp8 = data.normal(3, 4), data.normal(3, 4, 16), torch.float8_e4m3fn

    def results(n):
        q, out, lists = x.clone(), x.clone(), [data.stale(size) for size in (128, 8, 1) * 2]
        ops.rotary_embedding(ids[:, 0], q, None, n(8), cache, True, n(2))
        ops.bgmv_expand_slice(x, b, out, ids[:, 0], n(2), n(4))
        ops.moe_align_block_size(ids, n(3), n(16), *lists[:3])
        sgl_kernel.moe_align_block_size(ids, n(4), n(16), *lists[3:], None)
        return [
            *(q, out, *lists),
            *ops.scaled_fp8_quant(x, None, n(6)),
            *ops.scaled_fp8_quant(x, weight[:2], group_shape=(n(-1), n(8))),
            *ops.per_token_group_quant_fp8(x, n(8), column_major_scales=True),
            *ops.per_token_group_quant_fp8(x, n(8), dtype=torch.int8),
            *ops.silu_and_mul_per_block_quant(x, n(4), fp8),
            *ops.rms_norm_per_block_quant(x, weight, 0.5, fp8, [n(1), n(4)]),
            *ops.grouped_topk(x, n(4), n(2), n(3), True, 2.5, weight, n(1)),
            *sgl_kernel.moe_fused_gate(x, weight, n(4), n(2), n(3)),
            *sgl_kernel.moe_fused_gate(
                x, weight, n(3), "softmax", n(1), True, 2.0, False, 0.0, n(4), n(2)
            ),
        ]

    assert_all_same_bits(results(number), results(int))


@pytest.mark.compile
def test_everything_traces(data):
    def layer(x, residual, weight, ids, buffers):
        tokens = x.shape[0]
        five, out = x.view(tokens, 1, 1, 2, 8), torch.empty_like(x)
        ops.rms_norm(out, x, residual, 0.5)
        ops.fused_add_rms_norm(five, residual.view(five.shape), weight[:8], 0.5)
        sgl_kernel.gemma_fused_add_rmsnorm(x, residual, weight, enable_pdl=False)
        sgl_kernel.fused_add_rmsnorm(x, residual, weight, cast_x_before_out_mul=True)
        gated = sgl_kernel.silu_and_mul(five)
        lists = dict(sorted_token_ids=ids, num_tokens_post_padded=ids[3:4], num_valid_tokens=2)
        sgl_kernel.silu_and_mul(x, gated.view(tokens, 8), ids, 2, **lists)
        codes, scales = fp8_like(five), x.new_zeros(tokens + 1)
        sgl_kernel.per_tensor_quant_fp8(five, codes, scales[:1])
        longer = fp8_like(x.new_empty(tokens + 1, 16))
        sgl_kernel.per_token_quant_fp8(x, longer, scales)
        q, k = x.view(tokens, 2, 8).half(), residual.view(tokens, 2, 8).clone()
        store = sgl_kernel.FusedSetKVBufferArg(x, buffers[0], buffers[1], ids)
        sgl_kernel.apply_rope_with_cos_sin_cache_inplace(
            q, k, weight.view(2, 8), ids, is_neox=True, fused_args=store
        )
        return out, x, residual, gated, codes, longer, scales, q, k, buffers

    def arguments(tokens):
        rows, ids = data.normal(2, tokens, 16), data.cyclic(99, tokens) - 1
        return rows[0].clone(), rows[1].clone(), data.normal(16), ids, data.normal(2, 5, 16)

    assert_one_graph_serves(layer, arguments)
