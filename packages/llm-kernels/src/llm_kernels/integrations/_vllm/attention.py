"""Attention and the cache write, on the cache and metadata of vLLM's FlashAttention backend."""

from functools import cache, wraps
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from kernels_common._ops.kv_cache import write_kv_cache
from kernels_common._ops.paged_attention import paged_attention

from .._routing import HALVES, HEAD_SIZES, Unserved, leave_if
from . import parts
from .routing import report_left

_flash = import_module("vllm.v1.attention.backends.flash_attn")
_Base: Any = _flash.FlashAttentionImpl
_Layer = import_module("vllm.model_executor.layers.attention_layer_base").AttentionLayerBase


class LlmKernelsAttentionImpl(_Base):  # type: ignore[misc]
    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Any:
        step = attn_metadata
        if step is None or output_scale is not None or not _is_causal(step):
            tensors = query, key, value, kv_cache
            return super().forward(layer, *tensors, step, output, output_scale, output_block_scale)
        tokens, sequences = step.num_actual_tokens, len(step.query_start_loc) - 1
        behind = self.sliding_window[0]
        paged_attention(
            query[:tokens],
            *self.caches(kv_cache),
            step.block_table[:sequences],
            step.seq_lens[:sequences],
            step.query_start_loc,
            max_query_len=max(step.max_query_len, 1),
            scale=self.scale,
            window=None if behind < 0 else behind + 1,
            softcap=self.logits_soft_cap or None,
            sinks=self.sinks,
            out=output[:tokens],
        )
        return output

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tokens = min(len(key), len(slot_mapping))  # either may be padded for a graph
        write_kv_cache(key[:tokens], value[:tokens], *self.caches(kv_cache), slot_mapping[:tokens])

    def caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        rows = kv_cache.transpose(1, 2)
        return rows[..., : self.head_size], rows[..., self.head_size :]


def _is_causal(step: Any) -> bool:
    masks = step.mm_prefix_query_range_tensor, step.rswa_prefix_lens
    if step.causal is True and all(mask is None for mask in masks):
        return True
    report_left("some steps' attention", "their mask is not causal")
    return False


def is_attention(layer: nn.Module) -> bool:
    return isinstance(layer, _Layer) and hasattr(layer, "impl")


def adopt(layer: Any, config: Any) -> None:
    parts.require("attention")
    impl = layer.impl
    if type(impl) is not _Base:
        raise Unserved(f"their backend is {type(impl).__name__}")
    obstacles = {
        "their backend was chosen by name": config.attention_config.backend is not None,
        "they belong to an encoder": impl.attn_type != "decoder",
        "their cache has a dtype of its own": impl.kv_cache_dtype != "auto",
        "the model is not in fp16 or bf16": config.model_config.dtype not in HALVES,
        "they use ALiBi": impl.alibi_slopes is not None,
        "their keys are split between ranks": impl.dcp_world_size > 1,
        f"their heads have {impl.head_size} channels": impl.head_size not in HEAD_SIZES,
    }
    leave_if(obstacles)
    impl.__class__ = LlmKernelsAttentionImpl
    _skip_schedules()


@cache
def _skip_schedules() -> None:
    """FlashAttention plans each step in a kernel of its own, or else when it is called."""
    builder = _flash.FlashAttentionMetadataBuilder
    theirs = builder.__init__

    @wraps(theirs)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        theirs(self, *args, **kwargs)
        layers = self.compilation_config.static_forward_context
        impls = (getattr(layers.get(name), "impl", None) for name in self.layer_names)
        if all(isinstance(impl, LlmKernelsAttentionImpl) for impl in impls):
            self.aot_schedule = False

    builder.__init__ = initialise
