"""Stands in for `sgl_kernel`, and for the kernels of the same ops in `sglang` itself.

>>> from llm_kernels.compat import sglang as sgl_kernel
>>> output = torch.empty(1, 2)
>>> sgl_kernel.moe_sum_reduce(torch.ones(1, 3, 2), output, 0.5)
>>> output
tensor([[1.5000, 1.5000]])
"""

from torch import Tensor

from kernels_common._checks import refuse, refuse_shape
from kernels_common._ops import awq, routing

from .. import _ops
from . import _vllm_fp8
from ._sglang_layer import (
    fused_add_rmsnorm,
    gelu_and_mul,
    gelu_tanh_and_mul,
    rmsnorm,
    sgl_per_token_group_quant_8bit,
    sgl_per_token_group_quant_fp8,
    silu_and_mul,
)
from ._shared import fp32_bias

__all__ = [
    "apply_rope_with_cos_sin_cache_inplace",
    "awq_dequantize",
    "fused_add_rmsnorm",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "moe_align_block_size",
    "moe_fused_gate",
    "moe_sum",
    "moe_sum_reduce",
    "per_tensor_quant_fp8",
    "per_token_quant_fp8",
    "rmsnorm",
    "rotary_embedding",
    "scaled_fp8_quant",
    "sgl_per_token_group_quant_8bit",
    "sgl_per_token_group_quant_fp8",
    "sgl_per_token_quant_fp8",
    "silu_and_mul",
    "topk_sigmoid",
    "topk_softmax",
]


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    use_per_token_if_dynamic: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `llm_kernels.scaled_fp8_quant`, with zero rows added up to `num_token_padding`."""
    return _vllm_fp8.scaled_fp8_quant(
        input, scale, num_token_padding, None, use_per_token_if_dynamic
    )


def per_tensor_quant_fp8(
    input: Tensor, output_q: Tensor, output_s: Tensor, is_static: bool = False
) -> None:
    """Quantises into `output_q`. The scale `output_s` is read if `is_static`, else written."""
    if is_static:
        _ops.fp8_quant_static(output_q, input, output_s)
    else:
        _ops.fp8_quant_per_tensor(output_q, output_s, input)


def per_token_quant_fp8(input: Tensor, output_q: Tensor, output_s: Tensor) -> None:
    """Quantises into `output_q`, and writes each row's scale to `[tokens]` or `[tokens, 1]`."""
    _ops.fp8_quant_per_token(output_q, output_s, input, None)


sgl_per_token_quant_fp8 = per_token_quant_fp8


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    """As `llm_kernels.rotary_embedding`."""
    _ops.rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox, 0, False)


def apply_rope_with_cos_sin_cache_inplace(
    q: Tensor,
    k: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    is_neox: bool,
    rope_dim: int = 0,
    fused_args: object = None,
) -> None:
    """Rotates `[tokens, heads, head_size]` in place. `rope_dim` is 0 or the cache's width."""
    op = "apply_rope_with_cos_sin_cache_inplace"
    if fused_args is not None:
        raise NotImplementedError(f"{op}: fused_args is not implemented")
    if q.dim() != 3:
        refuse_shape(op, "q", "[tokens, heads, head_size]", q)
    if rope_dim and cos_sin_cache.shape[-1:] != (rope_dim,):
        expected = f"be 0 or the width of cos_sin_cache {list(cos_sin_cache.shape)}"
        refuse(op, "rope_dim", expected, rope_dim)
    _ops.rotary_embedding(positions, q, k, q.shape[2], cos_sin_cache, is_neox, 0, False)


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
        moe_softcapping,
    )


def topk_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    correction_bias: Tensor | None = None,
) -> None:
    """As `llm_kernels.topk_sigmoid`, into two `[tokens, k]` tensors."""
    bias = fp32_bias(correction_bias)
    _ops.topk_sigmoid(topk_weights, topk_ids, gating_output, renormalize, bias, 1.0, None, None)


def moe_fused_gate(
    input_tensor: Tensor,
    bias: Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    num_fused_shared_experts: int = 0,
    routed_scaling_factor: float = 0,
    apply_routed_scaling_factor_on_output: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `llm_kernels.grouped_topk` of a sigmoid, always renormalised."""
    if num_fused_shared_experts:
        raise NotImplementedError("moe_fused_gate: num_fused_shared_experts is not implemented")
    return routing.grouped_topk(
        input_tensor,
        topk,
        num_groups=num_expert_group,
        kept_groups=topk_group,
        renormalize=True,
        bias=fp32_bias(bias),
        scale=routed_scaling_factor if apply_routed_scaling_factor_on_output else 1.0,
    )


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    cumsum_buffer: Tensor,
    pad_sorted_token_ids: bool = False,
    ignore_invalid_expert: bool = False,
) -> None:
    """As `llm_kernels.moe_align_block_size`, where `num_experts` counts one more, for the id -1.

    That id gets leading blocks labelled -1, unless `ignore_invalid_expert` drops it. The padding is
    always written, and the scratch tensor `cumsum_buffer` never.
    """
    if num_experts < 2:
        expected = "count the experts and one more, so at least 2"
        refuse("moe_align_block_size", "num_experts", expected, num_experts)
    _ops.moe_align_block_size(
        sorted_token_ids,
        experts_ids,
        num_tokens_post_pad,
        topk_ids,
        num_experts - 1,
        block_size,
        None,
        not ignore_invalid_expert,
    )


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
