"""Attention, in place of the paged kernel of SGLang's FlashAttention 3 backend.

That backend keeps the cache write, and the page tables and lengths that a captured graph reads.
"""

import sys
from typing import Any

from torch import Tensor

from kernels_common._ops.paged_attention import paged_attention

from .._routing import HALVES, HEAD_SIZES, Unserved, leave_if
from .routing import route

_BACKEND = "sglang.srt.layers.attention.flashattention_backend", "FlashAttentionBackend"
_NAMES = "attention_backend", "prefill_attention_backend", "decode_attention_backend"
# These change only how FlashAttention divides its work, or repeat other arguments.
_HINTS = {"cu_seqlens_k_new", "num_splits", "pack_gqa", "scheduler_metadata"}


def adopt(runner: Any) -> None:
    backend, size = runner.attn_backend, runner.model_config.head_dim
    kind = type(backend)
    if (kind.__module__, kind.__name__) != _BACKEND:
        raise Unserved(f"its backend is {kind.__name__}")
    obstacles = {
        "its backend was chosen by name": any(getattr(runner.server_args, n) for n in _NAMES),
        "the model has latent attention": backend.use_mla,
        "the model is not in fp16 or bf16": runner.dtype not in HALVES,
        "the cache has a dtype of its own": backend.kv_cache_dtype != runner.dtype,
        f"heads have {size} channels": size not in HEAD_SIZES,
    }
    leave_if(obstacles)
    # 0.5.23 calls a function of the module, and 1.0.1 a method.
    module = sys.modules[kind.__module__]
    owner: Any = module if hasattr(module, "flash_attn_with_kvcache") else backend
    owner.flash_attn_with_kvcache = route("attention", _attend, owner.flash_attn_with_kvcache)
    # FlashAttention plans each step in a kernel of its own, or else when it is called.
    backend._get_scheduler_metadata = None


def _attend(
    *,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    ver: int = 3,
    **others: Any,
) -> Tensor:
    unknown = sorted(name for name in others.keys() - _HINTS if others[name] is not None)
    sequences, size, behind = len(cu_seqlens_q) - 1, q.shape[-1], window_size[0]
    obstacles = {
        "their mask is not causal": not causal,
        "they need FlashAttention 4": ver != 3,
        "they return the softmax's sum": return_softmax_lse,
        f"they pass {', '.join(unknown)}": unknown,
        "their heads have another size": size not in HEAD_SIZES or v_cache.shape[-1] != size,
        "their dtypes differ": q.dtype != k_cache.dtype,
        "their output is padded": out is not None and out.shape != q.shape,
    }
    leave_if(obstacles)
    return paged_attention(
        q,
        k_cache,
        v_cache,
        page_table[:sequences],
        cache_seqlens[:sequences],
        cu_seqlens_q,
        max_query_len=max(int(max_seqlen_q), 1),
        scale=softmax_scale,
        window=None if behind < 0 else behind + 1,
        softcap=softcap or None,
        sinks=sinks,
        out=out,
    )
