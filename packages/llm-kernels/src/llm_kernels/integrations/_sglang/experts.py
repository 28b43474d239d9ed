"""Experts, in place of SGLang's Triton kernels.

Each call reads the layer's own tensors, whose layout is ours too. Nothing is repacked or held, so
SGLang saves, reloads and moves the weights as it always does.
"""

from importlib import import_module
from typing import Any

from torch import Tensor, float8_e4m3fn, float32

from kernels_common._ops.experts import MAX_EXPERTS, moe_experts
from kernels_common._ops.packing import PackedWeight, _packed
from kernels_common._weights import BLOCK

from .._routing import HALVES, Unserved, leave_if
from .routing import route

_Layer = import_module("sglang.srt.layers.moe.fused_moe_triton.layer").FusedMoE
_triton = import_module("sglang.srt.layers.moe.moe_runner.triton").fused_experts_none_to_triton
_Result = import_module("sglang.srt.layers.moe.token_dispatcher").StandardCombineInput
_execution = import_module("sglang.srt.runtime_context").get_exec


def is_experts(layer: Any) -> bool:
    return isinstance(layer, _Layer)


def adopt(layer: Any, arguments: Any) -> None:
    runner = layer.runner
    if getattr(runner, "fused_func", None) is not _triton:  # some formats have no such runner
        raise Unserved("they do not run on its Triton kernels alone")
    obstacles = {
        "their backend was chosen by name": arguments.moe_runner_backend != "auto",
        "their sum is fused with what follows": (
            _execution().moe.enable_fused_moe_sum_all_reduce or _execution().comm.enable_symm_mem
        ),
    }
    leave_if(obstacles)
    runner.fused_func = route("experts", _run, runner.fused_func)


def _run(dispatched: Any, weights: Any, config: Any) -> Any:
    x, chosen = dispatched.hidden_states, dispatched.topk_output
    limits = config.gemm1_alpha, config.gemm1_clamp_limit, config.swiglu_limit
    is_plain_gate = config.is_gated and config.activation in ("silu", "gelu", "gelu_tanh")
    obstacles = {
        "the model is not in fp16 or bf16": x.dtype not in HALVES,
        "their input is quantised already": dispatched.hidden_states_pre_quant is not None,
        "they have another activation": not is_plain_gate or limits != (None, None, None),
        "they have biases": weights.b13 is not None or weights.b2 is not None,
        "their gates are interleaved": weights.fuse_swiglu_interleaved,
        "the router weights their input": config.apply_router_weight_on_input,
        "the model sums them itself": config.no_combine,
        f"there are over {MAX_EXPERTS}": len(weights.w13_weight) > MAX_EXPERTS,
    }
    leave_if(obstacles)
    gate_up, down = _weights(weights, x)
    factor, shares = config.routed_scaling_factor, chosen.topk_weights
    if factor not in (None, 1):
        shares = shares * factor
    # Under expert parallelism the ids are local by now, with -1 for the other ranks' experts.
    out = moe_experts(x, gate_up, down, shares, chosen.topk_ids, activation=config.activation)
    return _Result(hidden_states=out)


def _weights(weights: Any, x: Tensor) -> tuple[Tensor | PackedWeight, Tensor | PackedWeight]:
    gate_up, down = weights.w13_weight, weights.w2_weight
    if gate_up.dtype == down.dtype == x.dtype and not weights.use_fp8_w8a8:
        return gate_up, down
    is_dynamic = weights.a13_scale is None and weights.a2_scale is None
    if weights.use_fp8_w8a8 and is_dynamic and tuple(weights.block_shape or ()) == (BLOCK, BLOCK):
        return _in_blocks(gate_up, weights.w13_scale), _in_blocks(down, weights.w2_scale)
    raise Unserved("their format is neither 16-bit nor fp8 in blocks")


def _in_blocks(codes: Tensor, scales: Tensor) -> PackedWeight:
    """As `pack_fp8`, but with no copy of the scales, which an update of the weights would miss."""
    experts, rows, columns = codes.shape
    if (codes.dtype, scales.dtype) != (float8_e4m3fn, float32) or not codes.is_contiguous():
        raise Unserved("their codes or scales are stored in another way")
    if scales.shape != (experts, rows / BLOCK, columns / BLOCK):
        raise Unserved("their blocks are not whole")
    return _packed("fp8", codes.shape, codes, scales)
