"""The functions of `vllm._custom_ops`. They have no hook, but callers look them up on each call."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor, float32

from kernels_common._ops.moe_align import MAX_EXPERTS
from kernels_common._ops.routing import MAX_GROUPS

from ..._backends import serving
from ...compat import vllm as ops
from .._routing import is_data, is_norm, is_rotary
from .fusions import is_fused
from .routing import Change, reporting, route


def changes() -> Iterator[Change]:
    module = import_module("vllm._custom_ops")
    for ours in (
        rotary_embedding,
        rms_norm,
        fused_add_rms_norm,
        scaled_fp8_quant,
        topk_softmax,
        topk_sigmoid,
        grouped_topk,
        moe_align_block_size,
        moe_sum,
        awq_dequantize,
    ):
        name = ours.__name__
        routed = route(reporting(ours, name), getattr(module, name))
        yield Change(name, partial(setattr, module, name, routed))


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> Any:
    if is_fused("rotary") or not is_rotary(positions, query, key, head_size, cos_sin_cache):
        return NotImplemented
    return ops.rotary_embedding(
        positions, query, key, head_size, cos_sin_cache, is_neox, rope_dim_offset, inverse
    )


def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> Any:
    if not _is_norm(input, out, weight):
        return NotImplemented
    return ops.rms_norm(out, input, weight, epsilon)


def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> Any:
    if residual is input or not _is_norm(input, residual, weight):
        return NotImplemented
    return ops.fused_add_rms_norm(input, residual, weight, epsilon)


def _is_norm(input: Tensor, other: Tensor, weight: Tensor | None) -> bool:
    return not is_fused("norm") and is_norm(input, other, weight)


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Tensor | None = None,
    group_shape: Sequence[int] | None = None,
) -> Any:
    if is_fused("fp8"):
        return NotImplemented
    if not (is_data(input) and input.dim() == 2 and _is_fp32(scale) and _is_fp32(scale_ub)):
        return NotImplemented
    return ops.scaled_fp8_quant(
        input, scale, num_token_padding, scale_ub, use_per_token_if_dynamic, output, group_shape
    )


def _is_fp32(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.dtype == float32


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> Any:
    if not (_is_logits(gating_output) and _is_fp32(e_score_correction_bias)):
        return NotImplemented
    outputs = topk_weights, topk_ids, token_expert_indices
    return ops.topk_softmax(
        *outputs, gating_output, renormalize, e_score_correction_bias, is_padding
    )


def topk_sigmoid(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    is_padding: Tensor | None = None,
) -> Any:
    if not _is_logits(gating_output):
        return NotImplemented
    options = renormalize, e_score_correction_bias, routed_scaling_factor, is_padding
    return ops.topk_sigmoid(topk_weights, topk_ids, token_expert_indices, gating_output, *options)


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
) -> Any:
    if not (_is_logits(scores) and num_expert_group <= min(MAX_GROUPS, scores.shape[1] // 2)):
        return NotImplemented
    options = renormalize, routed_scaling_factor, bias, scoring_func, is_padding
    return ops.grouped_topk(scores, num_expert_group, topk_group, topk, *options)


def _is_logits(logits: Tensor) -> bool:
    return is_data(logits) and logits.dim() == 2 and logits.shape[1] <= MAX_EXPERTS


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    expert_map: Tensor | None = None,
    scatter_idx: Tensor | None = None,
) -> Any:
    if not (
        serving(topk_ids.device)
        and topk_ids.dim() in (1, 2)
        and num_experts <= MAX_EXPERTS
        and (expert_map is None or expert_map.shape[0] == num_experts)
        and scatter_idx is None
    ):
        return NotImplemented
    outputs = sorted_token_ids, experts_ids, num_tokens_post_pad
    return ops.moe_align_block_size(topk_ids, num_experts, block_size, *outputs, expert_map)


def moe_sum(
    input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> Any:
    if not (is_data(output) and input.dtype == output.dtype and input.dim() == 3):
        return NotImplemented
    return ops.moe_sum(input, output, topk_ids, expert_map)


def awq_dequantize(
    qweight: Tensor, scales: Tensor, zeros: Tensor, split_k_iters: int, thx: int, thy: int
) -> Any:
    if not is_data(scales):
        return NotImplemented
    return ops.awq_dequantize(qweight, scales, zeros, split_k_iters, thx, thy)
