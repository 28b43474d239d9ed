"""A good call of each registered op, for the tests of its checks to change."""

import math
from dataclasses import dataclass

import torch
from torch import bfloat16, float16, float32, int32, int64

FP8 = torch.float8_e4m3fn
TOKENS = 6  # no other size in a good call is 6


@dataclass(frozen=True)
class Spec:
    """A tensor to be made. Strides of 0 give a huge one that takes no memory."""

    dtype: torch.dtype
    shape: tuple
    strides: tuple | None = None

    def make(self, device):
        strides = self.strides or torch.empty(self.shape, device="meta").stride()
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, strides, strict=True))
        count = reach + 1 if math.prod(self.shape) else 1
        # Valid indices, and values that every op would change.
        values = torch.full((count,), 3 if self.dtype.is_floating_point else 1).to(self.dtype)
        return values.view(torch.uint8).to(device).view(self.dtype).as_strided(self.shape, strides)


def t(dtype, *shape, strides=None):
    return Spec(dtype, shape, strides)


_FP8 = {"out": t(FP8, 6, 8), "input": t(bfloat16, 6, 8)}
_SHRINK = {"input": t(float16, 6, 8), "weights": t(float16, 2, 4, 8), "out": t(float32, 6, 4)}
_EXPAND = {"input": t(float32, 6, 4), "weights": t(float16, 2, 8, 4), "out": t(float16, 6, 12)}
_SEGMENTS = {"seq_lens": t(int32, 3), "indices": t(int64, 3)}
_NORM = {"input": t(bfloat16, 6, 8), "weight": t(bfloat16, 8), "eps": 1.0}
_GATED = {"out": t(float16, 6, 8), "input": t(float16, 6, 16)}
_GROUPS = {"scales": t(float32, 6, 2), "group_size": 4, "eps": 1e-10, "power_of_two": False}
_PER_TOKEN = {**_FP8, "scale": t(float32, 6, 1), "scale_ub": t(float32, 1)}

# fmt: off
_CHOICE = {
    "weights": t(float32, 6, 2), "ids": t(int32, 6, 2), "logits": t(float16, 6, 8),
    "renormalize": False, "bias": t(float32, 8),
}
_EXTRAS = {"source_rows": t(int32, 6, 2), "is_padding": t(torch.bool, 6)}
_GROUPED = {**_CHOICE, "scale": 2.5, "scoring": 1, "num_groups": 2, "kept_groups": 1}

GOOD = {
    "fp8_quant_static": {**_FP8, "scale": t(float32, 3, 2)},
    "fp8_quant_per_tensor": {**_FP8, "scale": t(float32, 1)},
    "fp8_quant_per_token": _PER_TOKEN,
    "per_group_fp8_quant": {**_FP8, **_GROUPS},
    "rms_norm": {"out": t(bfloat16, 6, 8), **_NORM},
    "fused_add_rms_norm": {**_NORM, "residual": t(bfloat16, 6, 8)},
    "fused_add_rms_norm_fp8_quant": {**_PER_TOKEN, **_NORM, "residual": t(bfloat16, 6, 8)},
    "silu_and_mul": _GATED,
    "gelu_and_mul": {**_GATED, "tanh": False},
    "silu_and_mul_fp8_quant": {**_GATED, "out": t(FP8, 6, 8), **_GROUPS},
    "awq_dequantize": {
        "out": t(float16, 6, 16), "qweight": t(int32, 6, 2), "scales": t(float16, 3, 16),
        "zeros": t(int32, 3, 2),
    },
    "rotary_embedding": {
        "positions": t(int64, 6), "query": t(bfloat16, 6, 16), "key": t(bfloat16, 6, 2, 8),
        "head_size": 8, "cos_sin_cache": t(float32, 5, 4), "is_neox": True, "offset": 0,
        "inverse": False,
    },
    "topk_softmax": {**_CHOICE, **_EXTRAS, "logit_bias": t(float32, 8), "soft_cap": 0.0},
    "topk_sigmoid": {**_CHOICE, **_EXTRAS, "scale": 2.5},
    "grouped_topk": {**_GROUPED, "is_padding": t(torch.bool, 6)},
    "moe_route": {
        **_GROUPED, "sorted_ids": t(int32, 36), "block_experts": t(int32, 9),
        "padded_count": t(int32, 1), "block_size": 4, "expert_map": t(int32, 8),
    },
    "moe_align_block_size": {
        "sorted_ids": t(int32, 20), "block_experts": t(int32, 5), "padded_count": t(int32, 1),
        "topk_ids": t(int32, 6, 2), "num_experts": 3, "block_size": 4, "expert_map": t(int32, 3),
        "keep_unrouted": False,
    },
    "moe_sum": {
        "out": t(bfloat16, 6, 8), "input": t(bfloat16, 6, 2, 8), "scale": 1.0,
        "topk_ids": t(int32, 6, 2), "expert_map": t(int32, 3),
    },
    "bgmv_shrink": {**_SHRINK, "indices": t(int64, 6), "scale": 1.0},
    "sgmv_shrink": {**_SHRINK, **_SEGMENTS, "scale": 1.0},
    "bgmv_expand": {**_EXPAND, "indices": t(int64, 6), "offset": 0, "accumulate": True},
    "sgmv_expand": {**_EXPAND, **_SEGMENTS, "offset": 0, "accumulate": True},
    "add_lora": {
        "out": t(float16, 6, 12), "input": t(float16, 6, 8),
        "a": [t(float16, 2, 4, 8), t(float16, 2, 1, 3, 8)],
        "b": [t(float16, 2, 8, 4), t(float16, 2, 2, 3)], **_SEGMENTS, "scale": 1.0, "offset": 0,
    },
}
# fmt: on
