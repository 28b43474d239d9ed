"""Two fusions in the decoder layers of Qwen3 and Qwen3-MoE, which span several of vLLM's layers."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from kernels_common._ops.kv_cache import norm_rotary_cache
from kernels_common._ops.norm import fused_add_rms_norm_fp8_quant

from . import fusions, linear, parts
from .attention import LlmKernelsAttentionImpl
from .routing import custom_op

_theirs = import_module("vllm.model_executor.layers.attention.attention")
_Quantised = import_module("vllm.model_executor.layers.fusion.quant_activation").QuantizedActivation
_LAYERS = {
    "vllm.model_executor.models.qwen3.Qwen3DecoderLayer",
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeDecoderLayer",
}
_ATTENTIONS = {name.replace("DecoderLayer", "Attention") for name in _LAYERS}


def fuse(layer: Any, config: Any) -> Iterator[str]:
    """Yields a name for each fusion that it makes."""
    if linear.name_of(layer) not in _LAYERS or linear.name_of(layer.self_attn) not in _ATTENTIONS:
        return
    readers = {layer.input_layernorm: layer.self_attn.qkv_proj}
    if linear.name_of(layer.mlp) in linear.MLPS:
        readers[layer.post_attention_layernorm] = layer.mlp.gate_up_proj
    for norm, reader in readers.items():
        if _fuse_norm(norm, reader.quant_method, config):
            yield "norms that quantise"
    if _fuse_rotary(layer.self_attn, config.compilation_config):
        yield "rotaries inside cache writes"


@cache
def _with_forward(base: type, forward: Any) -> type:
    return type(base.__name__, (base,), {"forward": forward})


def _fuse_norm(norm: Any, method: Any, config: Any) -> bool:
    if not (
        "norm" in parts.ON
        and config.lora_config is None  # an adapter reads the input in 16 bits
        and isinstance(method, linear.LlmKernelsFp8Method)
        and not method.is_static
        and not fusions.reduces_in_norms(config.compilation_config.pass_config)
    ):
        return False
    norm._llm_kernels_group = method.group
    norm.__class__ = _with_forward(norm.__class__, _quantising_norm)
    return True


def _quantising_norm(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    group = self._llm_kernels_group
    codes, scales = fused_add_rms_norm_fp8_quant(
        x,
        residual,
        self.weight.data,
        self.variance_epsilon,
        group_size=group,
        column_major_scales=group is not None,
    )
    result = _Quantised(codes, scales, x.dtype, x.shape, None)  # our product needs no key
    return result if residual is None else (result, residual)


def _fuse_rotary(block: Any, compilation: Any) -> bool:
    # Our op takes the place of two at which vLLM cuts its graph, so it must cut there too.
    cuts = compilation.splitting_ops or []
    if not (
        "rotary" in parts.ON
        and isinstance(block.attn.impl, LlmKernelsAttentionImpl)
        and getattr(block.rotary_emb, "_llm_kernels_op", None) == "rotary"
        and (not compilation.mode or "vllm::unified_kv_cache_update" in cuts)
    ):
        return False
    if compilation.mode and rotate_and_attend.name() not in cuts:
        cuts.append(rotate_and_attend.name())
    vars(block.attn)["_llm_kernels_block"] = block  # not as a child module
    block.__class__ = _with_forward(block.__class__, _attention)
    return True


def _attention(self: Any, positions: Tensor, hidden_states: Any) -> Any:
    qkv, _ = self.qkv_proj(hidden_states)
    attended = qkv.new_empty(qkv.shape[0], self.q_size)
    rotate_and_attend(positions, qkv, attended, self.attn.layer_name)
    return self.o_proj(attended)[0]


@custom_op("qkv", "attended")
def rotate_and_attend(positions: Tensor, qkv: Tensor, attended: Tensor, name: str) -> None:
    _, layer, kv_cache, slots = _theirs.get_attention_context(name)
    block, size = layer._llm_kernels_block, layer.head_size
    counts = [layer.num_heads, layer.num_kv_heads, layer.num_kv_heads]
    query, key, value = heads = qkv.unflatten(1, (-1, size)).split_with_sizes(counts, 1)
    if slots is not None:  # a run that only measures memory has none
        if len(slots) != len(qkv):  # either may be padded for a graph
            tokens = min(len(slots), len(qkv))
            positions, slots, *heads = (each[:tokens] for each in (positions, slots, *heads))
        rotary, norms = block.rotary_emb, {}
        if q_norm := getattr(block, "q_norm", None):
            weights = dict(q_weight=q_norm.weight, k_weight=block.k_norm.weight)
            norms = dict(weights, eps=q_norm.variance_epsilon)
        tensors = positions, *heads, rotary.cos_sin_cache, *layer.impl.caches(kv_cache), slots
        norm_rotary_cache(*tensors, is_neox=rotary.is_neox_style, **norms)
    _theirs.unified_attention_with_output(
        query, key, value, attended.unflatten(1, (-1, size)), name
    )
