"""The custom ops of LLM inference, on any vendor's device.

A call goes to the installed backend that serves its tensors' device. Data is fp16, bf16 or fp32,
indices are int32 or int64, and arithmetic is fp32, rounded once.
"""

from kernels_common import __version__ as __version__

from ._activation import gelu_and_mul, silu_and_mul, silu_and_mul_fp8_quant
from ._awq import awq_dequantize
from ._backends import NoBackendError, backends
from ._fp8 import per_group_fp8_quant, scaled_fp8_quant
from ._lora import add_lora, bgmv_expand, bgmv_shrink, sgmv_expand, sgmv_shrink
from ._moe import moe_align_block_size, moe_sum
from ._norm import fused_add_rms_norm, fused_add_rms_norm_fp8_quant, rms_norm
from ._rotary import rotary_embedding
from ._routing import grouped_topk, moe_route, topk_sigmoid, topk_softmax

__all__ = [
    "NoBackendError",
    "add_lora",
    "awq_dequantize",
    "backends",
    "bgmv_expand",
    "bgmv_shrink",
    "fused_add_rms_norm",
    "fused_add_rms_norm_fp8_quant",
    "gelu_and_mul",
    "grouped_topk",
    "moe_align_block_size",
    "moe_route",
    "moe_sum",
    "per_group_fp8_quant",
    "rms_norm",
    "rotary_embedding",
    "scaled_fp8_quant",
    "sgmv_expand",
    "sgmv_shrink",
    "silu_and_mul",
    "silu_and_mul_fp8_quant",
    "topk_sigmoid",
    "topk_softmax",
]
