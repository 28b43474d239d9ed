"""The registered ops as every wrapper calls them: all arguments given, by position."""

from collections.abc import Callable
from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from kernels_common import OPS

from . import _checked, _fallback, _settings
from ._gradients import forbid_backward
from ._schema import positions_of, tensors_in, written_positions


def _bind(op_name: str) -> Callable[..., None]:
    op = OPS[op_name]
    _fallback.register(op)
    overload = _checked.define_twin(op) if _settings.CHECK else op.overload
    # Calling an overload only forwards to this, so `call` takes the place of that Python frame.
    dispatch = overload.op
    name, written = op.public_name, written_positions(op)
    singles = positions_of(op, "Tensor", "Optional[Tensor]")
    lists = positions_of(op, "List[Tensor]")

    def guard(args: tuple[Any, ...]) -> None:
        outputs = [args[i] for i in written if args[i] is not None]
        forbid_backward(outputs, list(tensors_in(args)), name)

    def call(*args: Any) -> None:
        if is_dynamo_compiling():
            overload(*args)
            # Dynamo does not learn that an earlier guard made a tensor require grad.
            if is_grad_enabled():
                guard(args)
            return None
        dispatch(*args)
        if is_grad_enabled():
            for i in singles:
                tensor = args[i]
                if tensor is not None and tensor.requires_grad:
                    return guard(args)
            for i in lists:
                for tensor in args[i]:
                    if tensor.requires_grad:
                        return guard(args)
        return None

    return call


fp8_quant_static = _bind("fp8_quant_static")
fp8_quant_per_tensor = _bind("fp8_quant_per_tensor")
fp8_quant_per_token = _bind("fp8_quant_per_token")
awq_dequantize = _bind("awq_dequantize")
rotary_embedding = _bind("rotary_embedding")
topk_softmax = _bind("topk_softmax")
moe_align_block_size = _bind("moe_align_block_size")
moe_sum = _bind("moe_sum")
bgmv_shrink = _bind("bgmv_shrink")
sgmv_shrink = _bind("sgmv_shrink")
bgmv_expand = _bind("bgmv_expand")
sgmv_expand = _bind("sgmv_expand")
add_lora = _bind("add_lora")
rms_norm = _bind("rms_norm")
fused_add_rms_norm = _bind("fused_add_rms_norm")
silu_and_mul = _bind("silu_and_mul")
gelu_and_mul = _bind("gelu_and_mul")
per_group_fp8_quant = _bind("per_group_fp8_quant")
topk_sigmoid = _bind("topk_sigmoid")
grouped_topk = _bind("grouped_topk")
fused_add_rms_norm_fp8_quant = _bind("fused_add_rms_norm_fp8_quant")
silu_and_mul_fp8_quant = _bind("silu_and_mul_fp8_quant")
moe_route = _bind("moe_route")
