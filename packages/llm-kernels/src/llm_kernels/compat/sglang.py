"""Stands in for `sgl_kernel`, and for the kernels of the same ops in `sglang` itself.

>>> from llm_kernels.compat import sglang as sgl_kernel
>>> output = torch.empty(1, 2)
>>> sgl_kernel.moe_sum_reduce(torch.ones(1, 3, 2), output, 0.5)
>>> output
tensor([[1.5000, 1.5000]])
"""

import torch
from torch import Tensor, int32
from torch.compiler import is_dynamo_compiling

from kernels_common._checks import refuse, refuse_shape, signed
from kernels_common._ops import awq

from .. import _ops
from ._sglang_fp8 import (
    per_tensor_quant_fp8,
    per_token_quant_fp8,
    scaled_fp8_quant,
    sgl_per_token_group_quant_8bit,
)
from ._sglang_gate import moe_fused_gate
from ._sglang_layer import (
    fused_add_rmsnorm,
    gelu_and_mul,
    gelu_tanh_and_mul,
    gemma_fused_add_rmsnorm,
    gemma_rmsnorm,
    rmsnorm,
    silu_and_mul,
)
from ._sglang_rotary import (
    FusedSetKVBufferArg,
    apply_rope_with_cos_sin_cache_inplace,
    rotary_embedding,
)
from ._shared import expect_output, flat_ids, fp32_bias
from .vllm import awq_dequantize_triton

__all__ = [
    "FusedSetKVBufferArg",
    "apply_rope_with_cos_sin_cache_inplace",
    "awq_dequantize",
    "awq_dequantize_triton",
    "fused_add_rmsnorm",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "moe_align_block_size",
    "moe_fused_gate",
    "moe_sum",
    "moe_sum_reduce",
    "per_tensor_quant_fp8",
    "per_token_quant_fp8",
    "rmsnorm",
    "rotary_embedding",
    "scaled_fp8_quant",
    "sgl_per_tensor_quant_fp8",
    "sgl_per_token_group_quant_8bit",
    "sgl_per_token_group_quant_fp8",
    "sgl_per_token_group_quant_int8",
    "sgl_per_token_quant_fp8",
    "silu_and_mul",
    "topk_sigmoid",
    "topk_softmax",
]

sgl_per_tensor_quant_fp8 = per_tensor_quant_fp8
sgl_per_token_quant_fp8 = per_token_quant_fp8
sgl_per_token_group_quant_fp8 = sgl_per_token_group_quant_int8 = sgl_per_token_group_quant_8bit


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    moe_softcapping: float = 0.0,
    correction_bias: Tensor | None = None,
) -> None:
    """Writes the best of `softmax(cap * tanh(logits / cap) + bias)`; a cap of 0 means none.

    Unlike the bias of `llm_kernels.topk_softmax`, this one changes the weights.
    """
    _ops.topk_softmax(
        topk_weights,
        topk_ids,
        gating_output,
        renormalize,
        None,
        None,
        None,
        correction_bias,
        abs(moe_softcapping),
    )


def topk_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    correction_bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    num_fused_shared_experts: int = 0,
) -> None:
    """As `llm_kernels.topk_sigmoid`, into two `[tokens, k]` tensors.

    The factor scales only renormalised weights. A shared expert takes the last column, with the id
    after the last expert's. It weighs 1 if `renormalize`, else the others' sum over the factor.
    """
    bias, scale = fp32_bias(correction_bias), routed_scaling_factor if renormalize else 1.0
    weights, ids = topk_weights, topk_ids
    if num_fused_shared_experts:
        if num_fused_shared_experts != 1:
            refuse(
                "topk_sigmoid", "num_fused_shared_experts", "be 0 or 1", num_fused_shared_experts
            )
        for name, tensor in (("topk_weights", weights), ("topk_ids", ids)):
            if tensor.dim() != 2 or tensor.shape[1] < 2:
                refuse_shape("topk_sigmoid", name, "[tokens, k + 1]", tensor)
        weights, ids = weights[:, :-1], ids[:, :-1]
    _ops.topk_sigmoid(weights, ids, gating_output, renormalize, bias, scale, None, None)
    if num_fused_shared_experts:
        shared = 1.0 if renormalize else weights.sum(1) / routed_scaling_factor
        topk_weights[:, -1], signed(topk_ids)[:, -1] = shared, gating_output.shape[1]


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor | None = None,
    num_tokens_post_pad: Tensor | None = None,
    cumsum_buffer: Tensor | None = None,
    pad_sorted_token_ids: bool = False,
    ignore_invalid_expert: bool = False,
    *,
    expert_ids: Tensor | None = None,
    write_inactive_prefix_count: bool = False,
    map_invalid_experts_to_sentinel: bool = False,
    pad_expert_ids: bool = False,
) -> None:
    """As `llm_kernels.moe_align_block_size`, where `num_experts` counts one more, for the id -1.

    That id gets leading blocks labelled -1, unless `ignore_invalid_expert` drops it. Any id out of
    range counts as -1 with `map_invalid_experts_to_sentinel`. With `write_inactive_prefix_count`,
    `num_tokens_post_pad` has a second element, for the number of those blocks. Padding is always
    written, and the scratch tensor `cumsum_buffer` never. SGLang itself spells `expert_ids`.
    """
    op = "moe_align_block_size"
    if (experts_ids is None) == (expert_ids is None) or num_tokens_post_pad is None:
        raise TypeError(f"{op}: give num_tokens_post_pad, and one of experts_ids and expert_ids")
    if num_experts < 2:
        refuse(op, "num_experts", "count the experts and one more, so at least 2", num_experts)
    blocks = expert_ids if experts_ids is None else experts_ids
    count, experts, keep = num_tokens_post_pad, num_experts - 1, not ignore_invalid_expert
    if not (
        write_inactive_prefix_count or map_invalid_experts_to_sentinel or is_dynamo_compiling()
    ):
        try:
            return _ops.moe_align_block_size(
                sorted_token_ids, blocks, count, topk_ids, experts, block_size, None, keep
            )
        except RuntimeError:
            pass
    ids = signed(flat_ids(topk_ids))
    if map_invalid_experts_to_sentinel:
        ids = ids.masked_fill((ids < 0) | (ids >= experts), -1)
    if write_inactive_prefix_count:
        expect_output(op, "num_tokens_post_pad", count, [2], [int32], ids)
        count = count[:1]
    _ops.moe_align_block_size(sorted_token_ids, blocks, count, ids, experts, block_size, None, keep)
    if write_inactive_prefix_count:
        unrouted = torch.sum(ids == -1) * keep
        num_tokens_post_pad[1] = (unrouted + block_size - 1) // block_size
    return None


def moe_sum(input_tensor: Tensor, output_tensor: Tensor) -> None:
    """As `llm_kernels.moe_sum`, into `output_tensor`."""
    _ops.moe_sum(output_tensor, input_tensor, 1.0, None, None)


def moe_sum_reduce(
    input_tensor: Tensor, output_tensor: Tensor, routed_scaling_factor: float = 0
) -> None:
    """`moe_sum` times a factor. The default factor is SGLang's, and gives zeros."""
    _ops.moe_sum(output_tensor, input_tensor, routed_scaling_factor, None, None)


def awq_dequantize(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Tensor:
    """As `llm_kernels.awq_dequantize`."""
    return awq.awq_dequantize(qweight, scales, qzeros)
