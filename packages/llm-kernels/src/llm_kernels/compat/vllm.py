"""Stands in for `vllm._custom_ops`, from vLLM 0.6.6 on, its LoRA ops and `fused_experts`.

>>> from llm_kernels.compat import vllm as ops
>>> output = torch.empty(1, 2)
>>> ops.moe_sum(torch.ones(1, 3, 2), output)
>>> output
tensor([[3., 3.]])
"""

from typing import Any

import torch
from torch import Tensor, int32
from torch.compiler import is_dynamo_compiling

from kernels_common._checks import refuse, refuse_shape
from kernels_common._ops import awq
from kernels_common._ops.moe_align import local_ids
from kernels_common._ops.routing import SCORINGS, choice_outputs

from .. import _ops
from ._shared import as_rows, expect_output, flat_ids, fp32_bias
from ._vllm_attention import merge_attn_states, reshape_and_cache_flash
from ._vllm_fp8 import scaled_fp8_quant
from ._vllm_fusions import (
    fused_add_rms_norm_static_fp8_quant,
    rms_norm_dynamic_per_token_quant,
    rms_norm_per_block_quant,
    rms_norm_static_fp8_quant,
    silu_and_mul_per_block_quant,
    silu_and_mul_quant,
)
from ._vllm_layer import (
    fused_add_rms_norm,
    gelu_and_mul,
    gelu_tanh_and_mul,
    per_token_group_quant_fp8,
    rms_norm,
    silu_and_mul,
)
from ._vllm_linear import awq_gemm, cutlass_scaled_mm, fused_experts
from ._vllm_lora import (
    bgmv_expand,
    bgmv_expand_slice,
    bgmv_shrink,
    lora_expand,
    lora_shrink,
    sgmv_expand,
    sgmv_expand_slice,
    sgmv_shrink,
)

__all__ = [
    "awq_dequantize",
    "awq_dequantize_triton",
    "awq_gemm",
    "bgmv_expand",
    "bgmv_expand_slice",
    "bgmv_shrink",
    "cutlass_scaled_mm",
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_experts",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "grouped_topk",
    "lora_expand",
    "lora_shrink",
    "merge_attn_states",
    "moe_align_block_size",
    "moe_sum",
    "per_token_group_quant_fp8",
    "reshape_and_cache_flash",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "rms_norm_static_fp8_quant",
    "rotary_embedding",
    "scaled_fp8_quant",
    "sgmv_expand",
    "sgmv_expand_slice",
    "sgmv_shrink",
    "silu_and_mul",
    "silu_and_mul_per_block_quant",
    "silu_and_mul_quant",
    "topk_sigmoid",
    "topk_softmax",
]


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """As `llm_kernels.rotary_embedding`."""
    _ops.rotary_embedding(
        positions, query, key, head_size, cos_sin_cache, is_neox, rope_dim_offset, inverse
    )


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor | None = None,
    gating_output: Tensor | None = None,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
    *,
    token_expert_indicies: Tensor | None = None,
) -> None:
    """As `llm_kernels.topk_softmax`, into three `[..., k]` tensors.

    Entry `[t, j]` of `token_expert_indices` gets `j * tokens + t`; older vLLM spells it
    `token_expert_indicies`. The ids of a row marked in `is_padding` become -1.
    """
    if (token_expert_indices is None) == (token_expert_indicies is None):
        raise TypeError("topk_softmax: give token_expert_indices, in one of its two spellings")
    if gating_output is None:
        raise TypeError("topk_softmax: gating_output is missing")
    rows = token_expert_indicies if token_expert_indices is None else token_expert_indices
    if gating_output.dim() != 2:
        topk_weights, topk_ids, rows = _matrices("topk_softmax", topk_weights, topk_ids, rows)
        gating_output = as_rows(gating_output)
    bias = e_score_correction_bias
    _ops.topk_softmax(
        topk_weights, topk_ids, gating_output, renormalize, bias, rows, is_padding, None, 0.0
    )


def _matrices(op: str, *outputs: Any) -> list[Tensor]:
    """Views with one dimension of tokens."""
    for output in outputs:
        if output.dim() != 2 and not output.is_contiguous():
            refuse(op, "the outputs", "be 2-D or contiguous", f"strides {list(output.stride())}")
    return [output if output.dim() == 2 else as_rows(output) for output in outputs]


def topk_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: Tensor | None = None,
) -> None:
    """As `llm_kernels.topk_sigmoid`, with the outputs and `is_padding` of `topk_softmax` here."""
    if gating_output.dim() != 2:
        outputs = _matrices("topk_sigmoid", topk_weights, topk_ids, token_expert_indices)
        topk_weights, topk_ids, token_expert_indices = outputs
        gating_output = as_rows(gating_output)
    _ops.topk_sigmoid(
        topk_weights,
        topk_ids,
        gating_output,
        renormalize,
        fp32_bias(e_score_correction_bias),
        routed_scaling_factor,
        token_expert_indices,
        is_padding,
    )


def grouped_topk(
    scores: Tensor,
    num_expert_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    bias: Tensor,
    scoring_func: int = 0,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `llm_kernels.grouped_topk`. `scoring_func` is 0 for ready scores and 1 for a sigmoid.

    A row marked in `is_padding` gets the ids -1 and, by a second launch, the weights 0.
    """
    if scoring_func not in (0, 1):
        refuse("grouped_topk", "scoring_func", "be 0 or 1", scoring_func)
    weights, ids = choice_outputs("grouped_topk", scores, topk, None)
    _ops.grouped_topk(
        weights,
        ids,
        scores,
        renormalize,
        fp32_bias(bias),
        routed_scaling_factor,
        SCORINGS["sigmoid" if scoring_func else "none"],
        num_expert_group,
        topk_group,
        is_padding,
    )
    if is_padding is not None:
        weights.masked_fill_(is_padding[:, None], 0.0)
    return weights, ids


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    expert_map: Tensor | None = None,
    scatter_idx: Tensor | None = None,
) -> None:
    """As `llm_kernels.moe_align_block_size`, into the three given vectors.

    Entry `i` of `scatter_idx`, in any shape, gets `i`, or -1 if id `i` is dropped.
    """
    if scatter_idx is None and not is_dynamo_compiling():
        try:
            return _ops.moe_align_block_size(
                sorted_token_ids,
                experts_ids,
                num_tokens_post_pad,
                topk_ids,
                num_experts,
                block_size,
                expert_map,
                False,
            )
        except RuntimeError:
            pass
    op, ids = "moe_align_block_size", flat_ids(topk_ids)
    lists = sorted_token_ids, experts_ids, num_tokens_post_pad
    if expert_map is not None and expert_map.dim() == 1:
        expert_map = expert_map[:num_experts]
    if scatter_idx is not None:
        expect_output(op, "scatter_idx", scatter_idx, scatter_idx.shape, [int32], ids)
        if scatter_idx.numel() != ids.numel():
            refuse_shape(op, "scatter_idx", f"[{ids.numel()}, 1], or any as large", scatter_idx)
    _ops.moe_align_block_size(*lists, ids, num_experts, block_size, expert_map, False)
    if scatter_idx is not None:
        local, index = local_ids(ids, expert_map), torch.arange(ids.numel(), device=ids.device)
        kept = (local >= 0) & (local < num_experts)
        scatter_idx.copy_(torch.where(kept, index, -1).view(scatter_idx.shape))
    return None


def moe_sum(
    input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> None:
    """As `llm_kernels.moe_sum`, into `output`. `expert_map` has no effect without `topk_ids`."""
    if isinstance(output, Tensor) and output.dim() != 2:
        (output,) = _matrices("moe_sum", output)
    _ops.moe_sum(output, input, 1.0, topk_ids, None if topk_ids is None else expert_map)


def awq_dequantize(
    qweight: Tensor, scales: Tensor, zeros: Tensor, split_k_iters: int, thx: int, thy: int
) -> Tensor:
    """As `llm_kernels.awq_dequantize`. The last three only shape vLLM's own launch."""
    return awq.awq_dequantize(qweight, scales, zeros)


def awq_dequantize_triton(
    qweight: Tensor, scales: Tensor, zeros: Tensor, block_size_x: int = 32, block_size_y: int = 32
) -> Tensor:
    """As `llm_kernels.awq_dequantize`. The block sizes only shape vLLM's own launch."""
    return awq.awq_dequantize(qweight, scales, zeros)
