"""The custom ops of LLM inference, on any vendor's device.

A call goes to the installed backend that serves its tensors' device. Data is fp16, bf16 or fp32,
indices are int32 or int64, and arithmetic is fp32, rounded once.
"""

from kernels_common import __version__ as __version__

from ._awq import awq_dequantize
from ._backends import NoBackendError, backends
from ._fp8 import scaled_fp8_quant
from ._lora import add_lora, bgmv_expand, bgmv_shrink, sgmv_expand, sgmv_shrink
from ._moe import moe_align_block_size, moe_sum, topk_softmax
from ._rotary import rotary_embedding

__all__ = [
    "NoBackendError",
    "add_lora",
    "awq_dequantize",
    "backends",
    "bgmv_expand",
    "bgmv_shrink",
    "moe_align_block_size",
    "moe_sum",
    "rotary_embedding",
    "scaled_fp8_quant",
    "sgmv_expand",
    "sgmv_shrink",
    "topk_softmax",
]
