"""The decoder, over a paged cache."""

import torch
from torch import Tensor

import llm_kernels as K

from .adapter import Adapter
from .batch import Batch
from .checkpoint import Checkpoint
from .experts import Experts
from .linear import Linear, read_head
from .scheduler import PAGE_SIZE


class Attention:
    def __init__(
        self, checkpoint: Checkpoint, adapters: list[Adapter], name: str, window: int | None
    ) -> None:
        config = self.config = checkpoint.config
        q, kv = config.heads * config.head_size, config.kv_heads * config.head_size
        widths = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.qkv = Linear(checkpoint, adapters, config.hidden, widths)
        self.output = Linear(checkpoint, adapters, q, {f"{name}.o_proj": config.hidden})
        self.window = window
        self.q_norm = self.k_norm = self.sinks = None
        if config.family in ("qwen3", "qwen3_moe"):
            self.q_norm = checkpoint.take(f"{name}.q_norm.weight", config.head_size)
            self.k_norm = checkpoint.take(f"{name}.k_norm.weight", config.head_size)
        if config.family == "gpt_oss":
            self.sinks = checkpoint.take_raw(f"{name}.sinks", config.heads).float()

    def __call__(self, x: Tensor, batch: Batch, rotary: Tensor, cache: Tensor) -> Tensor:
        config, (keys, values) = self.config, cache
        heads = self.qkv(x, batch).view(len(x), -1, config.head_size)
        q, k, v = heads.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], 1)
        K.norm_rotary_cache(
            batch.positions, q, k, v, rotary, keys, values, batch.slots,
            q_weight=self.q_norm, k_weight=self.k_norm, eps=config.eps,
        )  # fmt: skip
        attended = K.paged_attention(
            q, keys, values, batch.block_table, batch.seq_lens, batch.query_starts,
            max_query_len=batch.max_query_len, window=self.window, sinks=self.sinks,
        )  # fmt: skip
        return self.output(attended.flatten(1), batch)


class Mlp:
    def __init__(self, checkpoint: Checkpoint, adapters: list[Adapter], name: str) -> None:
        hidden, width = checkpoint.config.hidden, checkpoint.config.intermediate
        widths = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self.gate_up = Linear(checkpoint, adapters, hidden, widths)
        self.down = Linear(checkpoint, adapters, width, {f"{name}.down_proj": hidden})

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(self.gate_up.gated(x, batch), batch)


class Layer:
    def __init__(self, checkpoint: Checkpoint, adapters: list[Adapter], index: int) -> None:
        config, name = checkpoint.config, f"model.layers.{index}"
        self.attention_norm = checkpoint.take(f"{name}.input_layernorm.weight", config.hidden)
        self.attention = Attention(checkpoint, adapters, f"{name}.self_attn", config.windows[index])
        self.mlp_norm = checkpoint.take(f"{name}.post_attention_layernorm.weight", config.hidden)
        kind = Experts if index in config.sparse_layers else Mlp
        self.mlp: Experts | Mlp = kind(checkpoint, adapters, f"{name}.mlp")


class Model:
    def __init__(
        self, checkpoint: Checkpoint, adapters: list[Adapter], pages: int, max_length: int
    ) -> None:
        config, take = checkpoint.config, checkpoint.take
        self.eps = config.eps
        self.embedding = take("model.embed_tokens.weight", config.vocabulary, config.hidden)
        self.layers = [Layer(checkpoint, adapters, index) for index in range(config.layers)]
        self.norm = take("model.norm.weight", config.hidden)
        self.head = read_head(checkpoint, self.embedding)
        checkpoint.check_all_taken()
        for adapter in adapters:
            adapter.check_all_taken()

        size, device = config.head_size, checkpoint.device
        self.rotary = K.rotary_cache(size, max_length, scaling=config.rope, device=device)
        shape = config.layers, 2, pages, PAGE_SIZE, config.kv_heads, size  # keys, then values
        self.cache = torch.empty(shape, dtype=checkpoint.dtype, device=device)

    def __call__(self, batch: Batch) -> Tensor:
        """The logits of each sequence's last token."""
        x = torch.nn.functional.embedding(batch.tokens, self.embedding)
        residual = torch.zeros_like(x)
        for layer, cache in zip(self.layers, self.cache, strict=True):
            K.fused_add_rms_norm(x, residual, layer.attention_norm, self.eps)
            x = layer.attention(x, batch, self.rotary, cache)
            K.fused_add_rms_norm(x, residual, layer.mlp_norm, self.eps)
            x = layer.mlp(x, batch)
        if batch.query_starts is not None:
            last = batch.query_starts[1:] - 1
            x, residual = x[last], residual[last]
        K.fused_add_rms_norm(x, residual, self.norm, self.eps)
        return self.head(x)
