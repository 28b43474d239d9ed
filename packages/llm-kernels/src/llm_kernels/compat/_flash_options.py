"""FlashAttention's options, as the keywords of `paged_attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernels_common._checks import INT32_MAX, refuse

from ._attention import FP8, expect_dims, lack
from ._shared import unit_stride

# These choose among upstream's kernels or shape a launch, and have no effect here.
_IGNORED = (
    "deterministic",
    "fa_version",
    "max_seqlen_k",
    "num_splits",
    "pack_gqa",
    "scheduler_metadata",
    "sm_margin",
    "ver",
)
# What we lack. None turns each off, and so does the value here.
_LACKED: dict[str, object] = {
    "alibi_slopes": None,
    "attention_chunk": 0,
    "aux_tensor_leading_dims": None,
    "aux_tensors": None,
    "block_sparse_tensors": None,
    "cache_leftpad": None,
    "cp_rank": 0,
    "cp_tot_seqused_k": None,
    "cp_world_size": 1,
    "dropout_p": 0,
    "dynamic_causal": None,
    "gather_kv_indices": None,
    "gather_kv_valid_length": None,
    "mask_mod": None,
    "only_qv": False,
    "output_scale": None,
    "q_v": None,
    "qv": None,
    "rel_bias": None,
    "rel_bias_prep_cache": None,
    "rel_bias_presheared": False,
    "score_mod": None,
    "seqused_q": None,
    "sfk": None,
    "sfq": None,
    "sfv": None,
}


def expect_off(op: str, options: dict[str, Any]) -> None:
    """Refuses each of these options that would change the result."""
    for name, value in options.items():
        if name in _IGNORED:
            continue
        if name not in _LACKED:
            raise TypeError(f"{op}() got an unexpected keyword argument {name!r}")
        if value is not None and (isinstance(value, Tensor) or value != _LACKED[name]):
            lack(op, name)


def either(op: str, names: str, first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """An argument that has two spellings."""
    if first is not None and second is not None:
        raise TypeError(f"{op}: give only one of {names}")
    return second if first is None else first


def bound(length: int | Tensor | None, total: int) -> int:
    """A `max_seqlen` as a number, up to the `total` of all the lengths."""
    if length is None:
        return total
    return max(0, min(int(length) if isinstance(length, Tensor) else length, total))


def window_sides(op: str, window_size: Sequence[int] | None) -> tuple[int, int]:
    """How many keys a query sees to its left and to its right. A negative number means all."""
    if window_size is None:
        return -1, -1
    if len(window_size) != 2:
        refuse(op, "window_size", "have two entries", window_size)
    return window_size[0], window_size[1]


def mask_options(
    op: str, causal: bool, sides: tuple[int, int], max_queries: int, max_keys: int
) -> dict[str, Any]:
    """`causal` and `window`. A side that reaches past every key is no limit."""
    left, right = sides
    if not causal and right != 0:
        if not (0 <= left < max_keys - 1 or 0 < right < max_queries - 1):
            return dict(causal=False)
        if max_queries > 1:  # a lone query has no key to its right
            lack(op, f"window_size=({left}, {right}) without causal")
    return dict(causal=True, window=None if left < 0 else min(left + 1, INT32_MAX))


def score_options(
    softmax_scale: float | None, softcap: float | None, sinks: Tensor | None
) -> dict[str, Any]:
    """Upstream takes a negative cap for none."""
    return dict(scale=softmax_scale, softcap=max(softcap or 0.0, 0.0), sinks=sinks)


def scale_options(
    op: str, qkv: Sequence[Tensor], descales: Sequence[Tensor | None]
) -> dict[str, Any]:
    """The query's scale joins the keys', as both are factors of a score."""
    q_scale, k_scale, v_scale = [
        head_scales(op, f"{letter}_descale", descales[i], qkv[i]) for i, letter in enumerate("qkv")
    ]
    if qkv[0].dtype in FP8 and qkv[1].dtype != qkv[0].dtype:
        refuse(op, "the keys", f"have the dtype of an fp8 q ({qkv[0].dtype})", qkv[1].dtype)
    if q_scale is not None:
        k_scale = q_scale if k_scale is None else q_scale * k_scale
    return dict(k_scale=k_scale, v_scale=v_scale)


def head_scales(op: str, name: str, descale: Tensor | None, codes: Tensor) -> Tensor | None:
    """`[sequences, kv_heads]` as one scale for each head. It applies only to fp8 `codes`."""
    if descale is None or codes.dtype not in FP8:
        return None
    sequences = len(expect_dims(op, name, descale, "sequences, kv_heads"))
    if sequences == 0:
        return None
    if sequences > 1 and descale.stride(0) != 0:  # comparing the rows would need a wait
        lack(op, f"a {name} that is not one row expanded to every sequence")
    return descale[0]


def as_data(tensor: Tensor) -> Tensor:
    """FlashAttention 3 takes fp8 queries and new keys, and answers in bf16, which holds them."""
    return unit_stride(tensor.to(torch.bfloat16) if tensor.dtype in FP8 else tensor)
