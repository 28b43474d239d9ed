"""FlashAttention's function for sequences that lie end to end."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kernels_common._checks import refuse
from kernels_common._ops.paged_attention import paged_attention

from ._attention import count_sequences, expect_dims, expect_indices, expect_table
from ._flash_options import (
    as_data,
    bound,
    either,
    expect_off,
    mask_options,
    scale_options,
    score_options,
    window_sides,
)
from ._flash_pages import packed_table
from ._shared import unit_stride

_OP = "flash_attn_varlen_func"


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    **others: Any,
) -> Any:
    """Attention of `q`, which is `[tokens, heads, size]`.

    `k` and `v` are `[keys, kv_heads, size]`, or with a block table `[pages, page_size, kv_heads,
    size]`. A sequence has `seqused_k` keys if that is given, else those of `cu_seqlens_k`.

    Returns the output. `return_softmax_lse` adds the lse as `[heads, tokens]`. `return_attn_probs`
    adds it and an empty tensor, as upstream does without dropout.
    """
    expect_off(_OP, dict(others, dropout_p=dropout_p, alibi_slopes=alibi_slopes))
    table = either(_OP, "block_table and page_table", block_table, page_table)
    dims = "keys, kv_heads, size" if table is None else "pages, page_size, kv_heads, size"
    expect_dims(_OP, "q", q, "tokens, heads, size")
    k, v = unit_stride(expect_dims(_OP, "k", k, dims)), unit_stride(expect_dims(_OP, "v", v, dims))
    sequences = count_sequences(_OP, "cu_seqlens_q", cu_seqlens_q, q)
    expect_indices(_OP, "cu_seqlens_k", cu_seqlens_k, sequences + 1, q)
    expect_indices(_OP, "seqused_k", seqused_k, sequences, q)

    if table is not None:
        expect_table(_OP, table, sequences, q)
    elif cu_seqlens_k is not None:
        table, k, v = (
            packed_table(cu_seqlens_k, bound(max_seqlen_k, len(k))),
            k[:, None],
            v[:, None],
        )
    else:
        refuse(_OP, "cu_seqlens_k", "be a tensor without block_table", None)
    if seqused_k is None:
        if cu_seqlens_k is None:
            refuse(_OP, "cu_seqlens_k", "be a tensor without seqused_k", None)
        seqused_k = cu_seqlens_k[1:] - cu_seqlens_k[:-1]

    max_queries, max_keys = bound(max_seqlen_q, len(q)), table.shape[1] * k.shape[1]
    options: dict[str, Any] = (
        mask_options(_OP, causal, window_sides(_OP, window_size), max_queries, max_keys)
        | score_options(softmax_scale, softcap, either(_OP, "sinks and s_aux", sinks, s_aux))
        | scale_options(_OP, (q, k, v), (q_descale, k_descale, v_descale))
        | dict(max_query_len=max_queries, out=out)
    )
    tensors = as_data(q), k, v, table, seqused_k, cu_seqlens_q
    if not (return_softmax_lse or return_attn_probs):
        return paged_attention(*tensors, **options)
    out, lse = paged_attention(*tensors, **options, return_lse=True)
    results = out, lse.T.contiguous()
    return results if return_softmax_lse else (*results, q.new_empty(0))
