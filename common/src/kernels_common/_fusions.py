"""Fusions. Each is defined as a sequence of other ops, whose bits a fused kernel must match."""

from typing import Any

import torch
from torch import Tensor

from . import _activation, _fp8, _moe, _norm, _routing
from ._checks import Arg
from ._op import Fusion, Run


def _check_norm_fp8(out: Arg, scale: Arg, input: Arg, *options: Any) -> None:
    residual, weight, eps, scale_ub = options
    _fp8.check_per_token(out, scale, input, scale_ub)
    _norm.check_norm(input, residual, weight, eps)


def _norm_fp8(run: Run, out: Tensor, scale: Tensor, input: Tensor, *options: Any) -> None:
    residual, weight, eps, scale_ub = options
    normed = torch.empty_like(input, memory_format=torch.contiguous_format)
    if residual is None:
        run(_norm.RMS_NORM, normed, input, weight, eps)
    else:
        run(_norm.ADD_RMS_NORM, normed.copy_(input.detach()), residual, weight, eps)
    run(_fp8.PER_TOKEN, out, scale, normed, scale_ub)


def _check_silu_fp8(out: Arg, scales: Arg, input: Arg, *options: Any) -> None:
    _fp8.check_input(input)
    _fp8.check_groups(out, scales, input.shape[0], _activation.gated_width(input), *options)


def _silu_fp8(run: Run, out: Tensor, scales: Tensor, input: Tensor, *options: Any) -> None:
    gated = input.new_empty(out.shape)
    run(_activation.SILU, gated, input)
    run(_fp8.PER_GROUP, out, scales, gated, *options)


def _check_route(weights: Arg, ids: Arg, *args: Any) -> None:
    sorted_ids, block_experts, padded_count, logits, *options, block_size, expert_map = args
    _routing.check_grouped(weights, ids, logits, *options, None)
    _moe.check_align(
        sorted_ids, block_experts, padded_count, ids, logits.shape[1], block_size, expert_map, False
    )


def _check_route_indices(*args: Any) -> None:
    logits, expert_map = args[5], args[-1]
    if expert_map:
        expert_map.expect_entries(-1, logits.shape[1] - 1)


def _route(run: Run, weights: Tensor, ids: Tensor, *args: Any) -> None:
    lists, (logits, *options, block_size, expert_map) = args[:3], args[3:]
    run(_routing.GROUPED_TOPK, weights, ids, logits, *options)
    run(_moe.ALIGN_OP, *lists, ids, logits.shape[1], block_size, expert_map)


Fusion(
    "fused_add_rms_norm_fp8_quant",
    "Tensor(a!) out, Tensor(b!) scale, Tensor input, Tensor(c!)? residual, Tensor? weight, "
    "float eps, Tensor? scale_ub",
    check=_check_norm_fp8,
    steps=_norm_fp8,
)
Fusion("silu_and_mul_fp8_quant", _fp8.GROUP_PARAMETERS, check=_check_silu_fp8, steps=_silu_fp8)
Fusion(
    "moe_route",
    "Tensor(a!) weights, Tensor(b!) ids, Tensor(c!) sorted_ids, Tensor(d!) block_experts, "
    "Tensor(e!) padded_count, Tensor logits, bool renormalize, Tensor? bias, float scale, "
    "int scoring, int num_groups, int kept_groups, int block_size, Tensor? expert_map",
    check=_check_route,
    check_indices=_check_route_indices,
    steps=_route,
)
