"""A good call of each registered op, and the table of changes that make it a bad one."""

import math
from dataclasses import dataclass

import torch
from torch import bfloat16, float16, float32, int32, int64

FP8 = torch.float8_e4m3fn
INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1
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

# fmt: off
GOOD = {
    "fp8_quant_static": {**_FP8, "scale": t(float32, 3, 2)},
    "fp8_quant_per_tensor": {**_FP8, "scale": t(float32, 1)},
    "fp8_quant_per_token": {**_FP8, "scale": t(float32, 6, 1), "scale_ub": t(float32, 1)},
    "awq_dequantize": {
        "out": t(float16, 6, 16), "qweight": t(int32, 6, 2), "scales": t(float16, 3, 16),
        "zeros": t(int32, 3, 2),
    },
    "rotary_embedding": {
        "positions": t(int64, 6), "query": t(bfloat16, 6, 16), "key": t(bfloat16, 6, 2, 8),
        "head_size": 8, "cos_sin_cache": t(float32, 5, 4), "is_neox": True, "offset": 0,
        "inverse": False,
    },
    "topk_softmax": {
        "weights": t(float32, 6, 2), "ids": t(int32, 6, 2), "logits": t(float16, 6, 8),
        "renormalize": False, "bias": t(float32, 8), "source_rows": t(int32, 6, 2),
        "is_padding": t(torch.bool, 6), "logit_bias": t(float32, 8), "soft_cap": 0.0,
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

_FLOATS = "have dtype float16, bfloat16 or float32"
_BLOCKS = "scale must have one element or two sizes that divide [6, 8]"
_HEADS = "must have shape [6, heads * 8] or [6, heads, 8]"
_WIDTH = "cos_sin_cache must have an even width of at most head_size (8)"
_CAP = "soft_cap must be finite and not negative"
_UP_TO_INT32 = f"to {INT32_MAX} elements"
_RANK = "weights must have a rank from 1 to 512"

# For some ops: changes to the good call, with the error that follows the op's name.
_TABLE = {
    "fp8_quant_static fp8_quant_per_tensor fp8_quant_per_token": [
        ({"input": t(torch.float64, 6, 8)}, f"input must {_FLOATS}, got float64"),
        ({"input": t(bfloat16, 48)}, "input must have shape [tokens, hidden], got shape [48]"),
        ({"input": t(bfloat16, 6, 8, strides=(1, 6))},
         "input must have a last stride of 1, got shape [6, 8] with strides [1, 6]"),
        ({"out": t(torch.float8_e5m2, 6, 8)},
         "out must have dtype float8_e4m3fn or float8_e4m3fnuz, got float8_e5m2"),
        ({"out": t(FP8, 7, 8)}, "out must have shape [6, 8], got shape [7, 8]"),
        ({"out": t(FP8, 6, 8, strides=(7, 1))},
         "out must not overlap itself, got shape [6, 8] with strides [7, 1]"),
        ({"scale": t(float16, 1)}, "scale must have dtype float32, got float16"),
    ],
    "fp8_quant_static": [
        ({"scale": t(float32, *shape)}, f"{_BLOCKS}, got shape {shape}")
        for shape in ([6], [0], [4, 1], [1, 3], [0, 1], [12, 1], [1, 3, 2])
    ],
    "fp8_quant_per_tensor": [
        ({"scale": t(float32, 0)}, "scale must have one element, got shape [0]"),
    ],
    "fp8_quant_per_token": [
        ({"scale": t(float32, 1)}, "scale must have shape [6], got shape [1]"),
        ({"scale": t(float32, 1, 6)}, "scale must have shape [6, 1], got shape [1, 6]"),
        ({"scale_ub": t(float32, 6)}, "scale_ub must have one element, got shape [6]"),
    ],
    "awq_dequantize": [
        ({"scales": t(float16, 4, 16)},
         "scales must have a row count that divides qweight's 6, got shape [4, 16]"),
        ({"scales": t(float16, 0, 16)},
         "scales must have a row count that divides qweight's 6, got shape [0, 16]"),
        ({"scales": t(float16, 3, 2)}, "scales must have shape [3, 16], got shape [3, 2]"),
        ({"zeros": t(int32, 6, 2)}, "zeros must have shape [3, 2], got shape [6, 2]"),
        ({"out": t(bfloat16, 6, 16)}, "out must have the dtype of scales (float16), got bfloat16"),
        ({"qweight": t(int32, 0, 2**60, strides=(0, 1))},
         f"qweight must have from 0 to {2**60 - 1} columns, got shape [0, {2**60}]"),
    ],
    "rotary_embedding": [
        ({"positions": t(int64)},
         "positions must have shape [tokens] or [batch, length], got shape []"),
        ({"positions": t(int64, 2, 3)},
         "query must have shape [2, 3, heads * 8] or [2, 3, heads, 8], got shape [6, 16]"),
        ({"query": t(bfloat16, 6, 12)}, f"query {_HEADS}, got shape [6, 12]"),
        ({"key": t(bfloat16, 6, 1, 16)}, f"key {_HEADS}, got shape [6, 1, 16]"),
        ({"key": t(bfloat16, 5, 8)}, f"key {_HEADS}, got shape [5, 8]"),
        ({"key": t(float16, 6, 8)}, "key must have the dtype of query (bfloat16), got float16"),
        ({"cos_sin_cache": t(float32, 5, 3)}, f"{_WIDTH}, got shape [5, 3]"),
        ({"cos_sin_cache": t(float32, 5, 10)}, f"{_WIDTH}, got shape [5, 10]"),
        *(({"head_size": size}, f"head_size must be from 1 to {INT32_MAX}, got {size}")
          for size in (0, -8, 2**32 + 8)),
        *(({"offset": offset}, f"offset must be from 0 to 4, got {offset}")
          for offset in (-1, 5, 2**32, INT64_MAX)),
    ],
    "topk_softmax": [
        ({"logits": t(float16, 6, 4097)},
         "logits must have from 1 to 4096 experts, got shape [6, 4097]"),
        ({"logits": t(float16, 6, 0)}, "logits must have from 1 to 4096 experts, got shape [6, 0]"),
        ({"weights": t(float32, 6, 9)}, "k must be from 1 to 8, got 9"),
        ({"weights": t(float32, 6, 0)}, "k must be from 1 to 8, got 0"),
        ({"ids": t(torch.int16, 6, 2)}, "ids must have dtype int32, int64 or uint32, got int16"),
        ({"bias": t(float32, 1, 8)}, "bias must have shape [8], got shape [1, 8]"),
        ({"is_padding": t(torch.uint8, 6)}, "is_padding must have dtype bool, got uint8"),
        *(({"soft_cap": float(cap)}, f"{_CAP}, got {cap}")
          for cap in ("-1", "inf", "nan", "1e+39")),
        ({name: t(dtype, 2**30, 2, strides=(0, 1)) for name, dtype in
          (("weights", float32), ("ids", int32), ("logits", float16), ("source_rows", int32))}
         | {"bias": None, "logit_bias": None},
         f"source_rows must have from 0 {_UP_TO_INT32}, got shape [{2**30}, 2]"),
    ],
    "moe_align_block_size": [
        *(({"num_experts": count}, f"num_experts must be from 1 to 4096, got {count}")
          for count in (0, -1, 4097, 2**32 + 3)),
        *(({"block_size": size}, f"block_size must be from 1 to {INT32_MAX}, got {size}")
          for size in (0, -4, 2**32 + 4, INT64_MAX)),
        ({"block_size": 2**30},
         f"topk_ids must fit {INT32_MAX} slots when padded, got 12 ids in blocks of {2**30}"),
        ({"topk_ids": t(int32, 2**31, strides=(0,)), "block_size": 1},
         f"topk_ids must fit {INT32_MAX} slots when padded, got {2**31} ids in blocks of 1"),
        ({"sorted_ids": t(int32, 19)},
         f"sorted_ids must have from 20 {_UP_TO_INT32}, got shape [19]"),
        ({"sorted_ids": t(int32, 2**31, strides=(0,))},
         f"sorted_ids must have from 20 {_UP_TO_INT32}, got shape [{2**31}]"),
        ({"block_experts": t(int32, 4)},
         f"block_experts must have from 5 {_UP_TO_INT32}, got shape [4]"),
        ({"keep_unrouted": True, "expert_map": None},
         f"sorted_ids must have from 24 {_UP_TO_INT32}, got shape [20]"),
        ({"keep_unrouted": True, "sorted_ids": t(int32, 24), "block_experts": t(int32, 6)},
         "expert_map must be None with keep_unrouted, got a tensor"),
        ({"padded_count": t(int32, 0)}, "padded_count must have shape [1], got shape [0]"),
        ({"expert_map": t(int32, 2)}, "expert_map must have shape [3], got shape [2]"),
    ],
    "moe_sum": [
        ({"input": t(bfloat16, 6, 8)},
         "input must have shape [tokens, k, hidden], got shape [6, 8]"),
        ({"out": t(float32, 6, 8)}, "out must have the dtype of input (bfloat16), got float32"),
        ({"topk_ids": t(int32, 6, 3)}, "topk_ids must have shape [6, 2], got shape [6, 3]"),
        ({"topk_ids": None}, "expert_map must come with topk_ids, got topk_ids=None"),
    ],
    "bgmv_shrink sgmv_shrink": [
        ({"weights": t(float16, 2, 2, 4, 8)}, "weights must have shape [adapters, rank, hidden] or "
         "[adapters, 1, rank, hidden], got shape [2, 2, 4, 8]"),
        ({"weights": t(float16, 2, 0, 8)}, f"{_RANK}, got shape [2, 0, 8]"),
        ({"weights": t(float16, 2, 513, 8)}, f"{_RANK}, got shape [2, 513, 8]"),
        ({"input": t(float32, 6, 8)},
         "input must have the dtype of weights (float16), got float32"),
        ({"input": t(float16, 6, 9)}, "input must have shape [6, 8], got shape [6, 9]"),
        ({"out": t(bfloat16, 6, 4)}, "out must have dtype float16 or float32, got bfloat16"),
        ({"input": t(float32, 6, 8), "weights": t(float32, 2, 4, 8), "out": t(float16, 6, 4)},
         "out must have dtype float32, got float16"),
    ],
    "bgmv_expand sgmv_expand": [
        ({"weights": t(float16, 8, 4)}, "weights must have shape [adapters, width, rank] or "
         "[adapters, 1, width, rank], got shape [8, 4]"),
        ({"weights": t(float16, 2, 8, 513)}, f"{_RANK}, got shape [2, 8, 513]"),
        ({"input": t(bfloat16, 6, 4)}, "input must have dtype float16 or float32, got bfloat16"),
        ({"out": t(float32, 6, 12)}, "out must have the dtype of weights (float16), got float32"),
        ({"out": t(float16, 6, 7)}, "out must have at least 8 columns, got shape [6, 7]"),
        *(({"offset": offset}, f"offset must be from 0 to 4, got {offset}")
          for offset in (-1, 5, 2**32, INT64_MAX)),
    ],
    "bgmv_shrink bgmv_expand": [
        ({"indices": t(int64, 5)}, "indices must have shape [6], got shape [5]"),
    ],
    "sgmv_shrink sgmv_expand add_lora": [
        ({"indices": t(int64, 6)}, "indices must have shape [3], got shape [6]"),
        ({"seq_lens": t(int32, 3, 1)}, "seq_lens must have shape [segments], got shape [3, 1]"),
    ],
    "add_lora": [
        ({"a": [], "b": []}, "a must hold at least one tensor, got an empty list"),
        ({"b": [t(float16, 2, 8, 4)]}, "b must hold as many tensors as a (2), got 1"),
        ({"a[1]": t(bfloat16, 2, 3, 8)},
         "input must have the dtype of a[1] (bfloat16), got float16"),
        ({"a[1]": t(float16, 2, 513, 8)},
         "a[1] must have a rank from 1 to 512, got shape [2, 513, 8]"),
        ({"a[1]": t(float16, 3, 3, 8)},
         "a[1] must have as many adapters as a[0] (2), got shape [3, 3, 8]"),
        ({"b[0]": t(float16, 1, 8, 4)},
         "b[0] must have as many adapters as a[0] (2), got shape [1, 8, 4]"),
        ({"b[1]": t(float16, 2, 2, 4)}, "b[1] must have the rank of a[1] (3), got shape [2, 2, 4]"),
        ({"b[1]": t(float16, 2, 5, 3)}, "out must have at least 13 columns, got shape [6, 12]"),
        ({"a": [t(float16, 2, 4, 8)] * 9, "b": [t(float16, 2, 1, 4)] * 8 + [t(float32, 2, 1, 4)]},
         "b[8] must have the dtype of a[8] (float16), got float32"),
        ({"seq_lens": None}, "indices must have shape [6], got shape [3]"),
        *(({"offset": offset}, f"offset must be from 0 to 2, got {offset}")
          for offset in (-1, 3, INT64_MAX)),
    ],
}
# fmt: on

BAD = [(op, *row) for ops, rows in _TABLE.items() for op in ops.split() for row in rows]
