"""Every op family in one function, each feeding the next as in a decoder layer."""

import torch

import llm_kernels as K

from .calls import Call
from .lora import uneven_lengths


def ternary(rig, *shape, dtype):
    return rig.integers(-1, 2, *shape).to(dtype)


def layer(x, positions, cache, a, b, indices, seq_lens, segment_indices, qweight, scales, zeros):
    """Uses the allocating form of each op, and works in place on views of an intermediate."""
    qkv = x.repeat(1, 2)
    query, key, value = qkv.split([128, 64, 64], dim=1)
    K.add_lora(qkv, x, [a, a], [b, b], indices, offset=64)
    low_rank = x.new_empty(x.shape[0], a.shape[1], dtype=torch.float32)
    K.bgmv_shrink(query, a, low_rank, indices, 2**-6)
    K.sgmv_expand(low_rank, b, value, seq_lens, segment_indices)
    K.sgmv_shrink(x, a, low_rank, seq_lens, segment_indices)
    K.bgmv_expand(low_rank, b, query, indices, offset=32, accumulate=False)
    K.rotary_embedding(positions, query, key, 64, cache)
    K.rotary_embedding(positions, value, None, 64, cache, mrope_section=[8, 12, 12])

    weights, ids = K.topk_softmax(key[:, :16], 4, renormalize=True)
    aligned = K.moe_align_block_size(ids, num_experts=16, block_size=4)
    total = K.moe_sum(qkv.unflatten(1, (4, 64)), topk_ids=ids)
    codes, scale = K.scaled_fp8_quant(total)
    static_codes, _ = K.scaled_fp8_quant(value, scale)
    per_token = K.scaled_fp8_quant(K.awq_dequantize(qweight, scales, zeros), per_token=True)
    results = qkv, weights, ids, aligned, total, codes, scale, static_codes, per_token
    return *results, feed_forward(qkv.clone(), x[0])


def feed_forward(qkv, weight):
    heads = qkv[:, :128].unflatten(1, (2, 64))
    K.rms_norm(heads, weight[:64], 1e-6, out=heads)
    x, residual = qkv.split(128, dim=1)
    K.fused_add_rms_norm(x, residual, weight, 1e-6)
    normed = K.rms_norm(x, None, 1e-6)
    groups = {"num_groups": 4, "kept_groups": 2}
    return (
        qkv,
        K.per_group_fp8_quant(K.silu_and_mul(qkv), 32, column_major_scales=True),
        K.silu_and_mul_fp8_quant(qkv, 32, power_of_two_scales=True),
        K.fused_add_rms_norm_fp8_quant(normed, residual, weight, 1e-6),
        K.topk_sigmoid(K.gelu_and_mul(normed, approximate="tanh"), 4),
        K.grouped_topk(normed, 4, **groups, scale=2.5),
        K.moe_route(normed, 4, block_size=4, **groups),
        K.rms_norm(x, weight.float(), 1e-6, weight_offset=1.0),
        K.fused_add_rms_norm_fp8_quant(normed, None, weight, 1e-6, weight_offset=1.0),
        K.fused_add_rms_norm_fp8_quant(
            normed, residual, weight, 1e-6, group_size=32, column_major_scales=True
        ),
        K.moe_sum(heads, topk_weights=normed[:, :2]),
    )


def layer_call(rig, tokens, function=layer):
    dtype = torch.bfloat16
    lengths = rig.tensor(uneven_lengths(rig, tokens, 5), torch.int32)
    return Call(
        function,
        ternary(rig, tokens, 128, dtype=dtype),
        rig.integers(0, 100, tokens, dtype=torch.int64),
        rig.normal(100, 64),
        ternary(rig, 3, 16, 128, dtype=dtype),
        ternary(rig, 3, 64, 16, dtype=dtype),
        rig.integers(-1, 3, tokens),
        lengths,
        rig.integers(-1, 3, 5),
        rig.integers(-(2**31), 2**31, 24, 9),
        rig.normal(2, 72, dtype=dtype),
        rig.integers(-(2**31), 2**31, 2, 9),
    )
