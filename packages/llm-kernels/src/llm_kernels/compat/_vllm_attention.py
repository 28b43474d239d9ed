"""vLLM's write to the KV cache, and its merge of partial attention."""

import torch
from torch import Tensor, float32, uint8

from kernels_common._checks import FLOATS, refuse
from kernels_common._ops.fp8 import codes_dtype
from kernels_common._ops.kv_cache import write_kv_cache
from kernels_common._ops.merge_attention import merge_attention

from ._attention import FP8, expect_dims, lack
from ._shared import expect, expect_output

_WRITE, _MERGE = "reshape_and_cache_flash", "merge_attn_states"


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
) -> None:
    """As `llm_kernels.write_kv_cache`. Rows of `key` and `value` past the slots are padding.

    With `kv_cache_dtype` "fp8" or "fp8_e4m3", a cache of bytes holds codes of the device's format.
    The scales have no effect on other caches.
    """
    tokens = len(expect_dims(_WRITE, "slot_mapping", slot_mapping, "tokens"))
    key = expect_dims(_WRITE, "key", key, "tokens, kv_heads, size")[:tokens]
    value = expect_dims(_WRITE, "value", value, "tokens, kv_heads, size")[:tokens]
    quantised = kv_cache_dtype in ("fp8", "fp8_e4m3")
    if not quantised and kv_cache_dtype not in ("auto", "float16", "bfloat16"):
        lack(_WRITE, f"kv_cache_dtype={kv_cache_dtype!r}")
    caches = [
        _typed(name, cache, quantised)
        for name, cache in (("key_cache", key_cache), ("value_cache", value_cache))
    ]
    scales = dict(k_scale=k_scale, v_scale=v_scale) if quantised else {}
    write_kv_cache(key, value, caches[0], caches[1], slot_mapping, **scales)


def _typed(name: str, cache: Tensor, quantised: bool) -> Tensor:
    expect_dims(_WRITE, name, cache, "pages, page_size, kv_heads, size")
    if cache.dtype not in ((uint8, *FP8) if quantised else FLOATS):
        refuse(_WRITE, name, "have the dtype that kv_cache_dtype names", cache.dtype)
    return cache.view(codes_dtype(cache)) if cache.dtype == uint8 else cache


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """As `llm_kernels.merge_attention`, with each lse as `[heads, tokens]`.

    Tokens from `prefill_tokens_with_context` on get the suffix alone. `output` may be the prefix.
    """
    if output_scale is not None:
        lack(_MERGE, "output_scale")
    shape = expect_dims(_MERGE, "suffix_output", suffix_output, "tokens, heads, size").shape
    tokens, heads, _ = shape
    expect_output(_MERGE, "output", output, shape, [suffix_output.dtype], suffix_output)
    expect(_MERGE, "suffix_lse", suffix_lse, [heads, tokens], [float32], output)
    if output_lse is not None:
        expect_output(_MERGE, "output_lse", output_lse, [heads, tokens], [float32], output)
    count = tokens if prefill_tokens_with_context is None else prefill_tokens_with_context
    if not 0 <= count <= tokens:
        refuse(_MERGE, "prefill_tokens_with_context", f"be from 0 to {tokens}", count)
    expect_dims(_MERGE, "prefix_output", prefix_output, "tokens, heads, size")
    expect_dims(_MERGE, "prefix_lse", prefix_lse, "heads, tokens")

    tensors = [prefix_output, prefix_lse.T, suffix_output, suffix_lse.T, output]
    a, a_lse, b, b_lse, out = tensors if count == tokens else [each[:count] for each in tensors]
    _, lse = merge_attention(a, a_lse, b, b_lse, out=out)
    if count < tokens:
        output[count:] = suffix_output[count:]
        lse = torch.cat([lse, suffix_lse.T[count:]])
    if output_lse is not None:
        output_lse.copy_(lse.T)
