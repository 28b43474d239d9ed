"""The table of changes that make a good call a bad one."""

import math

import torch
from torch import bfloat16, float16, float32, int32, int64

from .good_calls import FP8, t

INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1

_FLOATS = "have dtype float16, bfloat16 or float32"
_BLOCKS = "scale must have one element or two sizes that divide [6, 8]"
_HEADS = "must have shape [6, heads * 8] or [6, heads, 8]"
_KEYS = _HEADS.replace("heads", "key_heads")
_WIDTH = "cos_sin_cache must have an even width of at most head_size (8)"
_CAP = "soft_cap must be finite and not negative"
_ROWS = "input must have shape [..., hidden] of 1 to 4 dimensions"
_UP_TO_INT32 = f"to {INT32_MAX} elements"
_LOW_RANK = "must have the dtype of weights (float16) or float32"
_RANK = "weights must have a rank from 1 to 512"

# For some ops: changes to the good call, with the error that follows the op's name.
# fmt: off
_TABLE = {
    "fp8_quant_static fp8_quant_per_tensor fp8_quant_per_token": [
        ({"input": t(torch.float64, 6, 8)}, f"input must {_FLOATS}, got float64"),
        ({"input": t(float16, 48)}, "input must have shape [tokens, hidden], got shape [48]"),
        ({"input": t(float16, 6, 8, strides=(1, 6))},
         "input must have a last stride of 1, got shape [6, 8] with strides [1, 6]"),
        ({"out": t(torch.float8_e5m2, 6, 8)},
         "out must have dtype float8_e4m3fn or float8_e4m3fnuz, got float8_e5m2"),
        ({"out": t(FP8, 7, 8)}, "out must have shape [6, 8], got shape [7, 8]"),
        ({"out": t(FP8, 6, 8, strides=(7, 1))},
         "out must not overlap itself, got shape [6, 8] with strides [7, 1]"),
        ({"scale": t(bfloat16, 1)}, "scale must have dtype float32, got bfloat16"),
    ],
    "fp8_quant_static": [
        ({"scale": t(float32, *shape)}, f"{_BLOCKS}, got shape {shape}")
        for shape in ([6], [0], [4, 1], [1, 3], [0, 1], [12, 1], [1, 3, 2])
    ],
    "fp8_quant_per_tensor": [
        ({"scale": t(float32, 0)}, "scale must have one element, got shape [0]"),
    ],
    "fp8_quant_per_token fused_add_rms_norm_fp8_quant": [
        ({"scale": t(float32, 1)}, "scale must have shape [6] or [6, 1], got shape [1]"),
        ({"scale": t(float32, 1, 6)}, "scale must have shape [6] or [6, 1], got shape [1, 6]"),
        ({"scale_ub": t(float32, 6)}, "scale_ub must have one element, got shape [6]"),
    ],
    "per_group_fp8_quant silu_and_mul_fp8_quant": [
        *(({"group_size": size}, f"group_size must be from 1 to {INT32_MAX}, got {size}")
          for size in (0, -4, 2**32 + 4)),
        *(({"group_size": size}, f"group_size must divide the 8 columns to quantise, got {size}")
          for size in (3, 16)),
        ({"scales": t(float32, 2, 6)}, "scales must have shape [6, 2], got shape [2, 6]"),
        *(({"eps": float(eps)}, f"eps must be finite and at least 1e-30, got {eps}")
          for eps in ("0", "1e-31", "-1", "inf", "nan")),
    ],
    "silu_and_mul_fp8_quant": [
        ({"input": t(float16, 6, 17)},
         "input must have shape [tokens, 2 * hidden], got shape [6, 17]"),
    ],
    "silu_and_mul gelu_and_mul": [
        ({"input": t(float16, *shape)},
         f"input must have shape [..., 2 * width] of 1 to 4 dimensions, got shape {shape}")
        for shape in ([], [6, 17])
    ],
    "offset_rms_norm offset_add_rms_norm offset_norm_fp8_quant": [
        ({"weight": t(bfloat16, 8)},
         "weight must have the dtype of input (float16) or float32, got bfloat16"),
        ({"weight_offset": math.inf}, "weight_offset must be finite, got inf"),
    ],
    "rms_norm fused_add_rms_norm": [
        ({"input": t(float16)}, f"{_ROWS}, got shape []"),
    ],
    "rms_norm fused_add_rms_norm fused_add_rms_norm_fp8_quant": [
        ({"weight": t(float32, 8)}, "weight must have the dtype of input (float16), got float32"),
        ({"weight": t(float16, 1, 8)}, "weight must have shape [8], got shape [1, 8]"),
        *(({"eps": float(eps)}, f"eps must be finite and not negative, got {eps}")
          for eps in ("-1e-06", "inf", "nan", "1e+39")),
        ({"eps": -math.nan}, "eps must be finite and not negative, got nan"),
    ],
    "rms_norm": [
        ({"out": t(float16, 2, 3, 8)}, "out must have shape [6, 8], got shape [2, 3, 8]"),
    ],
    "fused_add_rms_norm fused_add_rms_norm_fp8_quant": [
        ({"residual": t(float32, 6, 8)},
         "residual must have the dtype of input (float16), got float32"),
        ({"residual": t(float16, 8), "weight": None},
         "residual must have shape [6, 8], got shape [8]"),
    ],
    "silu_and_mul gelu_and_mul silu_and_mul_fp8_quant": [
        ({"input": t(float16, 6, 8)}, "out must have shape [6, 4], got shape [6, 8]"),
    ],
    "awq_dequantize": [
        ({"scales": t(float16, 5, 16)},
         "scales must have a row count that divides qweight's 24, got shape [5, 16]"),
        ({"scales": t(float16, 0, 16)},
         "scales must have a row count that divides qweight's 24, got shape [0, 16]"),
        ({"scales": t(float16, 3, 2)}, "scales must have shape [groups, 16], got shape [3, 2]"),
        ({"zeros": t(int32, 3, 2)}, "zeros must have shape [6, 2], got shape [3, 2]"),
        ({"out": t(bfloat16, 6, 16)}, "out must have the dtype of scales (float16), got bfloat16"),
        ({"qweight": t(int32, 0, 2**60, strides=(0, 1))},
         f"qweight must have from 0 to {2**60 - 1} words, got shape [0, {2**60}]"),
    ],
    "rotary_embedding": [
        ({"positions": t(int64)},
         "positions must have shape [...] of 1 to 2 dimensions, got shape []"),
        ({"positions": t(int64, 2, 3)},
         "query must have shape [2, 3, heads * 8] or [2, 3, heads, 8], got shape [6, 2, 8]"),
        ({"query": t(float16, 6, 12)}, f"query {_HEADS}, got shape [6, 12]"),
        ({"key": t(float16, 6, 1, 16)}, f"key {_KEYS}, got shape [6, 1, 16]"),
        ({"key": t(float16, 5, 8)}, f"key {_KEYS}, got shape [5, 8]"),
        ({"key": t(bfloat16, 6, 8)}, "key must have the dtype of query (float16), got bfloat16"),
        ({"cos_sin_cache": t(float32, 5, 3)}, f"{_WIDTH}, got shape [5, 3]"),
        ({"cos_sin_cache": t(float32, 5, 10)}, f"{_WIDTH}, got shape [5, 10]"),
        *(({"head_size": size}, f"head_size must be from 1 to {INT32_MAX}, got {size}")
          for size in (0, -8, 2**32 + 8)),
        *(({"offset": offset}, f"offset must be from 0 to 4, got {offset}")
          for offset in (-1, 5, 2**32, INT64_MAX)),
    ],
    "mrope": [
        ({"positions": t(int64, 2, 6)},
         "positions must have shape [3, ...] of 2 to 3 dimensions, got shape [2, 6]"),
        ({"height_pairs": 1},
         "mrope_section must add up to half the width of cos_sin_cache (2), got [2, 1, 0]"),
        ({"time_pairs": 3, "width_pairs": -1},
         f"mrope_section must be from 0 to {INT32_MAX}, got -1"),
    ],
    "topk_softmax topk_sigmoid grouped_topk moe_route": [
        ({"logits": t(float16, 6, 4097)},
         "logits must have from 1 to 4096 experts, got shape [6, 4097]"),
        ({"logits": t(float16, 6, 0)}, "logits must have from 1 to 4096 experts, got shape [6, 0]"),
        ({"weights": t(float32, 6, 9)}, "k must be from 1 to 8, got 9"),
        ({"weights": t(float32, 6, 0)}, "k must be from 1 to 8, got 0"),
        ({"ids": t(torch.int16, 6, 2)}, "ids must have dtype int32, int64 or uint32, got int16"),
        ({"bias": t(float32, 1, 8)}, "bias must have shape [8], got shape [1, 8]"),
        ({"bias": t(float16, 8)}, "bias must have dtype float32, got float16"),
    ],
    "topk_softmax topk_sigmoid grouped_topk": [
        ({"is_padding": t(torch.uint8, 6)}, "is_padding must have dtype bool, got uint8"),
    ],
    "grouped_topk moe_route": [
        *(({"scoring": code}, f"scoring must be from 0 to 2, got {code}") for code in (-1, 3)),
        *(({"num_groups": count}, f"num_groups must be from 1 to 32, got {count}")
          for count in (0, 33, 2**32 + 2)),
        ({"num_groups": 3, "bias": None}, "num_groups must divide the 8 experts, got 3"),
        ({"num_groups": 8, "kept_groups": 4},
         "num_groups must leave two experts in a group with a bias, got 8"),
        *(({"kept_groups": count}, f"kept_groups must be from 1 to 2, got {count}")
          for count in (0, 3, 2**32 + 1)),
        ({"num_groups": 8, "bias": None}, "k must be from 1 to 1, got 2"),
    ],
    "moe_route": [
        ({"block_size": 0}, f"block_size must be from 1 to {INT32_MAX}, got 0"),
        ({"block_size": 2**30},
         f"ids must fit {INT32_MAX} slots when padded, got 12 ids in blocks of {2**30}"),
        ({"sorted_ids": t(int32, 35)},
         f"sorted_ids must have from 36 {_UP_TO_INT32}, got shape [35]"),
        ({"expert_map": t(int32, 7)}, "expert_map must have shape [8], got shape [7]"),
    ],
    "topk_softmax": [
        *(({"soft_cap": float(cap)}, f"{_CAP}, got {cap}")
          for cap in ("-1", "inf", "nan", "1e+39")),
        ({name: t(dtype, 2**30, 2, strides=(0, 1)) for name, dtype in
          (("weights", float32), ("ids", int32), ("logits", float16), ("source_rows", int32))}
         | {"bias": None, "logit_bias": None, "is_padding": None},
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
        ({"sorted_ids": t(int32, 35)},
         f"sorted_ids must have from 36 {_UP_TO_INT32}, got shape [35]"),
        ({"sorted_ids": t(int32, 2**31, strides=(0,))},
         f"sorted_ids must have from 36 {_UP_TO_INT32}, got shape [{2**31}]"),
        ({"block_experts": t(int32, 8)},
         f"block_experts must have from 9 to {INT32_MAX} entries, got shape [8]"),
        ({"keep_unrouted": True, "expert_map": None, "block_size": 3},
         f"block_experts must have from 10 to {INT32_MAX} entries, got shape [9]"),
        ({"keep_unrouted": True}, "expert_map must be None with keep_unrouted, got a tensor"),
        ({"padded_count": t(int32, 0)}, "padded_count must have shape [1], got shape [0]"),
        ({"expert_map": t(int32, 2)}, "expert_map must have shape [8], got shape [2]"),
    ],
    "moe_weighted_sum": [
        ({"topk_weights": t(float32, 6)}, "topk_weights must have shape [6, 2], got shape [6]"),
    ],
    "moe_sum moe_weighted_sum": [
        ({"input": t(float16, 6, 8)},
         "input must have shape [tokens, k, hidden], got shape [6, 8]"),
        ({"out": t(float32, 6, 8)}, "out must have the dtype of input (float16), got float32"),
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
        ({"input": t(float16, 6, 9)}, "input must have shape [tokens, 8], got shape [6, 9]"),
        ({"out": t(bfloat16, 6, 4)}, f"out {_LOW_RANK}, got bfloat16"),
        ({"input": t(float32, 6, 8), "weights": t(float32, 2, 4, 8), "out": t(float16, 6, 4)},
         "out must have the dtype of weights (float32) or float32, got float16"),
    ],
    "bgmv_expand sgmv_expand": [
        ({"weights": t(float16, 8, 4)}, "weights must have shape [adapters, width, rank] or "
         "[adapters, 1, width, rank], got shape [8, 4]"),
        ({"weights": t(float16, 2, 8, 513)}, f"{_RANK}, got shape [2, 8, 513]"),
        ({"input": t(bfloat16, 6, 4)}, f"input {_LOW_RANK}, got bfloat16"),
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
    "linear fp8_linear int4_linear mxfp4_linear": [
        *(({"activation": code}, f"activation must be from 0 to 4, got {code}")
          for code in (-1, 5, 2**32)),
        ({"activation": 4}, "out must have shape [6, 80], got shape [6, 40]"),
        ({"bias": t(float16, 40)}, "bias must have shape [80], got shape [40]"),
        ({"bias": t(float32, 80)}, "bias must have the dtype of out (float16), got float32"),
    ],
    "linear": [
        ({"weight": t(float16, 79, 96)},
         "weight must have an even number of rows with an activation, got 79"),
        ({"weight": t(float16, 80, 64)}, "weight must have shape [rows, 96], got shape [80, 64]"),
        ({"weight": t(float16, 2**31, 96, strides=(0, 1))},
         f"weight must have from 0 to {INT32_MAX} rows, got shape [{2**31}, 96]"),
    ],
    "fp8_linear": [
        ({"input_scale": None}, "input must come with input_scale if it is fp8, got None"),
        ({"input": t(torch.float8_e4m3fnuz, 6, 96)},
         "input must have the fp8 format of weight (float8_e4m3fn), got float8_e4m3fnuz"),
        ({"input": t(bfloat16, 6, 96)}, "out must have the dtype of input (bfloat16), got float16"),
        ({"input": t(float16, 6, 96), "scales": t(float32, 1, 1)},
         "input_scale must be None for a weight with blocks, unless input is fp8, got a tensor"),
        *(({"input_scale": t(float32, *shape)},
           f"input_scale must have one element, or shape [6] or [6, 1], got shape {shape}")
          for shape in ([5], [6, 2], [1, 6], [6, 1, 1])),
        ({"input": t(FP8, 6, 136), "weight": t(FP8, 80, 136), "scales": t(float32, 1, 2),
          "input_scale": t(float32, 6, 3)},
         "input_scale must have one element, or shape [6], [6, 1] or [6, 2], got shape [6, 3]"),
        ({"scales": t(float32, 80, 1)}, "scales must have shape [80] or [1, 1], got shape [80, 1]"),
        ({"weight": t(FP8, 84, 96)},
         "weight must have multiples of 8 for out and in, got 84 and 96"),
    ],
    "int4_linear": [
        *(({"group_shift": shift}, f"group_shift must be from 5 to 31, got {shift}")
          for shift in (4, 32, 2**32 + 6)),
        ({"group_shift": 5}, "scales must have shape [3, 80], got shape [2, 80]"),
        ({"zeros": t(int32, 2, 80)}, "zeros must have shape [2, 10], got shape [2, 80]"),
        ({"order": t(int32, 95)}, "order must have shape [96], got shape [95]"),
    ],
    "int4_linear mxfp4_linear": [
        ({"input": t(float16, 6, 104)}, "weight must have shape [rows, 16], got shape [80, 12]"),
        ({"input": t(float16, 6, 92)},
         "weight must have multiples of 8 for out and in, got 80 and 92"),
    ],
    "moe_experts fp8_experts int4_experts mxfp4_experts": [
        ({"activation": 4}, "activation must be from 0 to 3, got 4"),
        ({"topk_ids": t(int32, 6, 3)}, "topk_ids must have shape [6, 2], got shape [6, 3]"),
        ({"topk_weights": t(float32, 6, 1025)},
         "topk_weights must have from 0 to 1024 slots, got shape [6, 1025]"),
        ({"down_bias": t(float16, 8)}, "down_bias must have shape [8, 8], got shape [8]"),
        ({"lora_indices": None}, "gate_a must come with lora_indices, got lora_indices=None"),
        ({"up_a": None, "up_b": None}, "gate_b must come with up_a, got up_a=None"),
        ({"down_b": None}, "down_a must come with down_b, got down_b=None"),
        ({"up_b": t(float16, 2, 3, 32, 8)},
         "up_b must have 8 experts, or 1, got shape [2, 3, 32, 8]"),
        ({"down_a": t(float16, 2, 8, 513, 32)},
         "down_a must have a rank from 1 to 512, got shape [2, 8, 513, 32]"),
        ({"lora_scale": math.inf}, "lora_scale must be finite, got inf"),
    ],
    "moe_experts": [
        *(({"gate_up": t(float16, count, 64, 8)},
           f"gate_up must have from 1 to 1024 experts, got shape [{count}, 64, 8]")
          for count in (0, 1025)),
        ({"gate_up": t(float16, 8, 0, 8)},
         f"gate_up must have from 2 to {INT32_MAX} rows, got shape [8, 0, 8]"),
        ({"down": t(float16, 8, 32, 8)}, "down must have shape [8, 8, 32], got shape [8, 32, 8]"),
    ],
    "fp8_experts": [
        ({"gate_up": t(FP8, 8, 24, 8)},
         "gate_up must have multiples of 8 for inner and hidden, got 12 and 8"),
    ],
    "topk_sigmoid grouped_topk moe_route moe_sum bgmv_shrink sgmv_shrink add_lora": [
        ({"scale": float(scale)}, f"scale must be finite, got {scale}")
        for scale in ("inf", "-inf", "nan", "1e+39")
    ],
    "add_lora": [
        ({"a": [], "b": []}, "a must hold at least one tensor, got an empty list"),
        ({"b": [t(float16, 2, 8, 4)]}, "b must hold as many tensors as a (2), got 1"),
        ({"a[1]": t(bfloat16, 2, 3, 8)},
         "a[1] must have the dtype of input (float16), got bfloat16"),
        ({"a[1]": t(float16, 2, 513, 8)},
         "a[1] must have a rank from 1 to 512, got shape [2, 513, 8]"),
        ({"a[1]": t(float16, 3, 3, 8)},
         "a[1] must have shape [2, rank, 8] or [2, 1, rank, 8], got shape [3, 3, 8]"),
        ({"b[0]": t(float16, 1, 8, 4)},
         "b[0] must have shape [2, width, 4] or [2, 1, width, 4], got shape [1, 8, 4]"),
        ({"a[1]": t(float16, 2, 1, 3, 8)},
         "b[1] must have shape [2, width, 3] or [2, 1, width, 3], got shape [2, 2, 4]"),
        ({"b[1]": t(float16, 2, 5, 4)}, "out must have at least 13 columns, got shape [6, 12]"),
        ({"a": [t(float16, 2, 4, 8)] * 9, "b": [t(float16, 2, 1, 4)] * 8 + [t(float32, 2, 1, 4)]},
         "b[8] must have the dtype of input (float16), got float32"),
        ({"seq_lens": None}, "indices must have shape [6], got shape [3]"),
        *(({"offset": offset}, f"offset must be from 0 to 2, got {offset}")
          for offset in (-1, 3, INT64_MAX)),
    ],
}
# fmt: on

BAD = [(op, *row) for ops, rows in _TABLE.items() for op in ops.split() for row in rows]
