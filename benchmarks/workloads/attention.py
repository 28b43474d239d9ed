"""Causal attention over a paged cache whose pages are shuffled.

The peers plan outside the timing, as an engine does once for all layers, and are told the longest
sequence. With an fp8 cache, vLLM's two get their query in fp8 for free.
"""

from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, float32

from kernels_common._examples import Arguments

from ..peers import imported
from .base import Workload

_PAGE = 16
_LONG = 32768  # the keys of a "skewed" batch's first sequence
_CHUNK = 512  # the queries of a "mixed" batch's last sequence
_WIDE = 131072  # the keys that a "wide" table has room for
_LATENT = 512  # the values of a "latent" cache, which are the start of its keys
_QWEN = (32, 8, 128)
# vLLM's settings for splitting the keys in its Triton kernel.
_SPLIT_ROWS, _SPLITS = 128, 16


@cache
def _scratch(device: torch.device, *shape: int) -> Tensor:
    return torch.zeros(shape, device=device)


class Attention(Workload):
    name = "paged_attention"
    fields = "sequences, queries, keys, heads, kv_heads, size, kind"
    shapes = tuple(
        (*batch, *_QWEN, "plain")
        for batch in (
            (1, 1, 1024),
            (1, 1, 32768),
            (8, 1, 2048),
            (32, 1, 1024),
            (128, 1, 2048),
            (16, 4, 4096),
            (4, 1024, 1024),
            (1, 2048, 8192),
        )
    )
    odd_shapes = (
        (64, 1, 300, *_QWEN, "skewed"),
        (33, 1, 2048, *_QWEN, "mixed"),
        (4, 1, 512, *_QWEN, "wide"),
        (32, 1, 2048, *_QWEN, "fp8"),
        (4, 1024, 1024, *_QWEN, "fp8"),
        (32, 1, 2048, 32, 8, 64, "plain"),
        (4, 1024, 1024, 32, 8, 64, "plain"),
        (32, 1, 1024, 16, 8, 256, "plain"),
        (4, 1024, 1024, 16, 8, 256, "plain"),
        (64, 1, 4096, 16, 1, 576, "latent"),
    )
    small_results = True

    def build(self, sequences: int, options: Arguments) -> Arguments:
        data, kind = self.data, options["kind"]
        self.kind, self.heads = kind, (options["heads"], options["kv_heads"], options["size"])
        heads, kv_heads, size = self.heads
        self.queries, self.keys = [options["queries"]] * sequences, [options["keys"]] * sequences
        if kind == "skewed":
            self.keys[0] = _LONG
        if kind == "mixed":
            self.queries[-1] = _CHUNK

        def integers(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=data.index_type, device=data.device)

        counts = [-(-keys // _PAGE) for keys in self.keys]
        columns = torch.arange(_WIDE // _PAGE if kind == "wide" else max(counts))
        used = columns.to(data.device) < integers(counts)[:, None]
        self.pages = data.permutation(sum(counts))
        self.page_starts = integers([0, *counts]).cumsum(0, dtype=data.index_type)

        # Small values give a flat softmax, in which a wrong key would not show.
        std = 0.1 if self.timed else 1.0
        shape, dtype = (sum(counts), _PAGE, kv_heads, size), data.fp8 if kind == "fp8" else None
        keys = data.normal(*shape, std=std, dtype=dtype)
        is_latent = kind == "latent"
        values = keys[..., :_LATENT] if is_latent else data.normal(*shape, std=std, dtype=dtype)
        scale = torch.ones(1, dtype=float32, device=data.device) if kind == "fp8" else None
        return self.op.example(data, 0, quantised=False, extras=False) | dict(
            out=data.output(sum(self.queries), heads, values.size(3)),
            query=data.normal(sum(self.queries), heads, size, std=std),
            key_cache=keys,
            value_cache=values,
            block_table=self.pages.new_zeros(used.shape).masked_scatter_(used, self.pages),
            seq_lens=integers(self.keys),
            query_starts=integers([0, *self.queries]).cumsum(0, dtype=data.index_type),
            k_scale=scale,
            v_scale=scale,
            scale=size**-0.5,
            max_query_len=max(self.queries),
        )

    def reference(self) -> None:
        """Its time grows with the table's width, so it gets only the columns in use."""
        table = self.block_table[:, : -(-max(self.keys) // _PAGE)]
        self.op.reference(*(self.call | dict(block_table=table)).values())

    def peer_problem(self, expected: Workload) -> str | None:
        if self.kind == "fp8":  # vLLM rounds the query and the softmax's weights to fp8 too
            return self.distance(expected, 0.1)
        return super().peer_problem(expected)

    def moved(self) -> int:
        shared = self.value_cache[0, 0].nbytes * sum(self.keys) if self.kind == "latent" else 0
        return super().moved() - int(shared)

    def flops(self) -> int:
        pairs = sum(q * k - q * (q - 1) // 2 for q, k in zip(self.queries, self.keys, strict=True))
        return int(2 * pairs * (self.query[0].numel() + self.out[0].numel()))

    @cached_property
    def vllm_query(self) -> Tensor:
        query: Tensor = self.query.to(self.key_cache.dtype)
        return query

    @cached_property
    def descales(self) -> Arguments:
        scale = None if self.k_scale is None else self.k_scale.expand(len(self.keys), self.heads[1])
        return dict.fromkeys(("q_descale", "k_descale", "v_descale"), scale)

    @cached_property
    def flash3_arguments(self) -> Arguments:
        query, keys, latent_query = self.vllm_query, self.key_cache, None
        if self.kind == "latent":
            latent_query, query = query[..., :_LATENT], query[..., _LATENT:]
            keys = keys[..., _LATENT:]
        batch = dict(
            max_seqlen_q=self.max_query_len,
            max_seqlen_k=max(self.keys),
            cu_seqlens_q=self.query_starts,
            causal=True,
        )
        plan = imported("vllm.vllm_flash_attn").get_scheduler_metadata(
            batch_size=len(self.keys),
            num_heads_q=self.heads[0],
            num_heads_kv=self.heads[1],
            headdim=keys.size(3),
            headdim_v=self.value_cache.size(3),
            cache_seqlens=self.seq_lens,
            qkv_dtype=keys.dtype,
            page_size=_PAGE,
            **batch,
        )
        return batch | dict(q=query, k=keys, q_v=latent_query, scheduler_metadata=plan)

    def flash3(self) -> None:
        imported("vllm.vllm_flash_attn").flash_attn_varlen_func(
            v=self.value_cache,
            seqused_k=self.seq_lens,
            block_table=self.block_table,
            softmax_scale=self.scale,
            out=self.out,
            fa_version=3,
            **self.flash3_arguments,
            **self.descales,
        )

    def triton(self) -> None:
        if self.kind == "latent":
            raise NotImplementedError("its values are as wide as its keys")
        module = imported("vllm.v1.attention.ops.triton_unified_attention")
        heads, kv_heads, size = self.heads
        partial = self.data.device, _SPLIT_ROWS, heads, _SPLITS
        peaks, sums = _scratch(self.data.device, 2, *partial[1:])
        module.unified_attention(
            *(self.vllm_query, self.key_cache, self.value_cache, self.out),
            *(self.query_starts, self.max_query_len, self.seq_lens, max(self.keys)),
            softmax_scale=self.scale,
            causal=True,
            window_size=(-1, -1),
            block_table=self.block_table,
            softcap=0,
            seq_threshold_3D=_SPLIT_ROWS // kv_heads,
            num_par_softmax_segments=_SPLITS,
            softmax_segm_output=_scratch(*partial, size),
            softmax_segm_max=peaks,
            softmax_segm_expsum=sums,
            kv_quant_mode=module.KVQuantMode["FP8_PER_TENSOR" if self.kind == "fp8" else "NONE"],
            **self.descales,
        )

    @cached_property
    def flashinfer_plan(self) -> Any:
        if self.max_query_len > 1 or self.kind == "latent":
            raise NotImplementedError("only its decode of one query over separate values is raced")
        workspace = _scratch(self.data.device, 2**25).view(torch.uint8)
        wrapper = imported("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True, backend="fa2"
        )
        wrapper.plan(
            *(self.page_starts, self.pages, (self.seq_lens - 1) % _PAGE + 1, *self.heads, _PAGE),
            q_data_type=self.query.dtype,
            kv_data_type=self.key_cache.dtype,
        )
        return wrapper

    def flashinfer(self) -> None:
        self.flashinfer_plan.run(self.query, (self.key_cache, self.value_cache), out=self.out)
