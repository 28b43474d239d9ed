"""vLLM's quantised products and its experts.

These get a checkpoint's tensors at every call. They keep nothing between calls, so they see a
weight that was rewritten, in a graph too.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NoReturn

import torch
from torch import Tensor, float32

from kernels_common._checks import refuse, refuse_shape
from kernels_common._ops import awq, linear, moe_sum
from kernels_common._ops.experts import _NO_LORA
from kernels_common._ops.fp8 import FMAX
from kernels_common._product import GATES, NO_GATE
from kernels_common._weights import BLOCK

from .. import _ops, _settings
from ._shared import unit_stride


def _unsupported(op: str, what: str, advice: str) -> NoReturn:
    raise NotImplementedError(f"{op}: {what} is not supported. {advice}")


def _blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def cutlass_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """Returns `(scale_a * a) @ (scale_b * b) + bias` for fp8 `a`, `[..., K]`, and `b`, `[K, N]`.

    `b` is column-major, and is read where it lies. `scale_a` has one element or one for each row,
    and `scale_b` one or one for each column. For blocks they are `[rows, K / 128]` and
    `[K / 128, N / 128]`, rounded up.
    """
    op = "cutlass_scaled_mm"
    for name, codes in (("a", a), ("b", b)):
        if codes.dtype not in FMAX:
            _unsupported(op, f"{name} of dtype {codes.dtype}", "It must be float8_e4m3fn or fnuz.")
    if b.dim() != 2 or a.dim() == 0 or a.shape[-1] != b.shape[0]:
        refuse(op, "a and b", "have shapes [..., K] and [K, N]", f"{[*a.shape]} and {[*b.shape]}")
    if b.stride(0) != 1:
        refuse(op, "b", "be column-major, as `weight.t()` is", f"strides {list(b.stride())}")
    if out_dtype not in (torch.float16, torch.bfloat16):
        refuse(op, "out_dtype", "be torch.float16 or torch.bfloat16", out_dtype)
    inputs, outputs = b.shape
    if scale_a.dim() > 2:
        scale_a = scale_a.flatten(0, -2)
    in_groups = scale_a.dim() == 2 and scale_a.shape[1] > 1
    if not in_groups and (scale_b.numel() == 1 or scale_b.squeeze().shape == (outputs,)):
        scales = scale_b.flatten().expand(outputs)
    elif scale_b.shape == (_blocks(inputs), _blocks(outputs)):
        scales = scale_b.t()
    else:
        blocks = f"{[_blocks(inputs), _blocks(outputs)]}"
        shapes = f"{blocks}, as scale_a has groups" if in_groups else f"[1], [1, N] or {blocks}"
        refuse_shape(op, "scale_b", shapes, scale_b)
    rows = a.flatten(0, -2) if a.dim() > 1 else a[None]
    out = a.new_empty(rows.shape[0], outputs, dtype=out_dtype)
    bias = None if bias is None else bias.flatten()
    _ops.fp8_linear(out, rows, b.t(), scales, scale_a, bias, NO_GATE)
    return out.view(*a.shape[:-1], outputs)


def awq_gemm(
    input: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, split_k_iters: int
) -> Tensor:
    """Returns `input @ awq_dequantize(qweight, scales, qzeros)`. `split_k_iters` has no effect.

    Each call writes the whole weight in 16 bits and reads it back. `llm_kernels.pack_awq` once and
    then `llm_kernels.linear` move a ninth of those bytes.
    """
    op = "awq_gemm"
    if input.dim() != 2 or input.shape[1:] != qweight.shape[:1]:
        refuse_shape(op, "input", "[tokens, K] for a qweight of [K, N / 8]", input)
    if input.dtype != scales.dtype:
        refuse(op, "input", f"have the dtype of scales ({scales.dtype})", input.dtype)
    weight = awq.awq_dequantize(qweight, scales, qzeros)
    if _settings.BATCH_INVARIANT:  # torch's product chooses its order of sums by the batch
        return linear.linear(unit_stride(input), weight.t().contiguous())
    with torch.autocast(input.device.type, enabled=False):
        return input @ weight


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Enum | str = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
) -> Tensor:
    """As `llm_kernels.moe_experts`, on unquantised or fp8 weights, which are read where they lie.

    `activation` is vLLM's `MoEActivation` or its value, and `quant_config` its
    `FusedMoEQuantConfig`. With fp8, inputs get a scale for each token, or for each 128 channels
    with blocks, even if the config has one for the whole tensor. `global_num_experts` has no
    effect.
    """
    op, config = "fused_experts", quant_config
    name = activation.value if isinstance(activation, Enum) else activation
    if name not in ("silu", "gelu", "gelu_tanh"):
        advice = "It must be 'silu', 'gelu' or 'gelu_tanh'."
        if name == "swigluoai":
            advice = "Put the gate's rows before up's, once, and call llm_kernels.moe_experts."
        _unsupported(op, f"activation={name!r}", advice)
    kinds = (None, None) if config is None else (config.weight_quant_dtype, config.quant_dtype)
    biases = (None, None) if config is None else (config.w1_bias, config.w2_bias)
    if kinds == (None, None):
        run, weights = _ops.moe_experts, [w1, w2]
    elif kinds[0] in FMAX and kinds[1] in FMAX:
        block = config.block_shape
        if block is not None and tuple(block) != (BLOCK, BLOCK):
            _unsupported(op, f"block_shape={list(block)}", f"It must be [{BLOCK}, {BLOCK}].")
        run, weights = _ops.fp8_experts, [w1, _scales("w1", w1, config.w1_scale, block)]
        weights += [w2, _scales("w2", w2, config.w2_scale, block)]
    else:
        what = f"a quant_config with weights of {kinds[0]} and activations of {kinds[1]}"
        _unsupported(op, what, "Pack int4 or mxfp4 weights once, for llm_kernels.moe_experts.")

    def experts(input: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        out = input.new_empty(input.shape)
        routing = topk_weights, topk_ids, expert_map
        run(out, input, *weights, *routing, *biases, GATES[name], *_NO_LORA)
        return out

    if not apply_router_weight_on_input:
        return experts(hidden_states, topk_weights, topk_ids)
    if biases[0] is not None:  # vLLM weights that bias too
        _unsupported(op, "apply_router_weight_on_input with w1_bias", "Leave one of them out.")
    if hidden_states.dim() != 2 or topk_ids.dim() != 2 or len(topk_ids) != len(hidden_states):
        refuse_shape(op, "topk_ids", "[tokens, k] for hidden_states of [tokens, hidden]", topk_ids)
    if topk_weights.shape != topk_ids.shape:
        refuse_shape(op, "topk_weights", str(list(topk_ids.shape)), topk_weights)
    # Each slot has an input of its own, so it becomes a token with one expert.
    slots = (hidden_states[:, None] * topk_weights[..., None]).to(hidden_states.dtype)
    ids = topk_ids.reshape(-1, 1)
    out = experts(slots.flatten(0, 1), torch.ones_like(ids, dtype=float32), ids)
    return out if topk_ids.shape[1] == 1 else moe_sum.moe_sum(out.view(slots.shape))


def _scales(
    name: str, weight: Tensor, scales: Tensor | None, block: Sequence[int] | None
) -> Tensor:
    """A view with a scale for each row, unless they are for blocks."""
    op = "fused_experts"
    if weight.dim() != 3:
        refuse_shape(op, name, "[experts, out, in]", weight)
    if scales is None:
        refuse(op, f"quant_config.{name}_scale", "be a tensor for fp8 weights", None)
    experts, rows, columns = weight.shape
    if block is not None:
        shapes: list[tuple[int, ...]] = [(experts, _blocks(rows), _blocks(columns))]
    else:
        shapes = [(experts, *end) for end in ((), (1,), (1, 1), (rows,), (rows, 1))]
    if not any(scales.shape == shape for shape in shapes):
        expected = " or ".join([str(list(shape)) for shape in shapes])
        refuse_shape(op, f"quant_config.{name}_scale", expected, scales)
    return scales if block is not None else scales.reshape(experts, -1).expand(experts, rows)
