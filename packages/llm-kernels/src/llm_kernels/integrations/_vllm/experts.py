"""Routed experts. vLLM keeps the router, the shared experts and the sum over ranks."""

from functools import cache, wraps
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from kernels_common._ops import experts as _experts
from kernels_common._ops.packing import _packed
from kernels_common._weights import RUN

from .._routing import Unserved, leave_if
from . import parts, weights
from .lora import idle_flag
from .lora_ops import has_adapters
from .routing import report_left
from .saving import StockState

_MOE = "vllm.model_executor.layers.fused_moe"
_Base: Any = import_module(f"{_MOE}.fused_moe_method_base").FusedMoEMethodBase
_RoutedExperts = import_module(f"{_MOE}.routed_experts").RoutedExperts


class LlmKernelsExpertsMethod(_Base):  # type: ignore[misc]
    create_weights: Any = None

    def __init__(self, layer: Any, formats: list[weights.Format], adapters: Any = None) -> None:
        super().__init__(layer.moe_config)
        self.formats, self.create_weights = formats, layer.quant_method.create_weights
        self.quant_config = getattr(layer.quant_method, "quant_config", None)
        self.adapters = adapters  # vLLM's FusedMoEWithLoRA

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        for format in self.formats:
            format.pack(layer)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: object,
    ) -> Tensor:
        gate_up, down = (_weight(format, layer) for format in self.formats)
        return _experts.moe_experts(
            x,
            gate_up,
            down,
            topk_weights,
            topk_ids,
            activation=layer.activation.value,
            expert_map=layer.expert_map,
            lora=None if self.adapters is None else _lora(self.adapters, len(x)),
        )


def _weight(format: weights.Format, layer: Any) -> Any:
    found = format.parts(layer)
    if isinstance(format, weights.Plain):
        return found[0]
    *outer, columns = found[0].shape
    if isinstance(format, weights.Int4):
        return _packed("int4", (*outer, columns // 4 * RUN), *found)
    return _packed("fp8", (*outer, columns), *found)


def _lora(adapters: Any, tokens: int) -> _experts.ExpertLora | None:
    wrapper = adapters.punica_wrapper
    if not has_adapters(idle_flag(wrapper), "LoRA on experts"):
        return None
    a, b = adapters.w13_lora_a_stacked, adapters.w13_lora_b_stacked
    return _experts.ExpertLora(
        wrapper._token_lora_indices[:tokens],
        gate_up=(a, b) if len(a) == 2 else (a[0], b[0]),
        down=(adapters.w2_lora_a_stacked[0], adapters.w2_lora_b_stacked[0]),
    )


def is_experts(layer: nn.Module) -> bool:
    return isinstance(layer, _RoutedExperts)


def adopt(layer: Any, config: Any, fixed_layouts: str | None) -> str | None:
    """Returns the weights' format, or None if the choice waits for the adapters."""
    if fixed_layouts or type(layer) is not _RoutedExperts:
        raise Unserved(fixed_layouts or "the model may read their weights itself")
    formats = _formats(layer)
    if not layer.moe_config.is_lora_enabled:
        parts.require(f"{formats[0].kind} experts")
        StockState(layer, formats, config)
        _take(layer, formats)
        return formats[0].label
    parts.require("LoRA on experts")
    # vLLM's LoRA layer needs its own kernel to be set up, and Triton's leaves the weights alone.
    backend = getattr(layer.quant_method, "unquantized_backend", None)
    if backend is None or backend.name != "TRITON":
        raise Unserved("they are quantised, and LoRA is on")
    layer._llm_kernels_formats = formats
    _follow_adapters()
    return None


def _take(layer: Any, formats: list[weights.Format], adapters: Any = None) -> None:
    method = LlmKernelsExpertsMethod(layer, formats, adapters)
    del layer.quant_method  # vLLM's may be a child module
    layer.quant_method = method


@cache
def _follow_adapters() -> None:
    with_lora = import_module("vllm.lora.layers.fused_moe").FusedMoEWithLoRA
    theirs = with_lora.set_mapping

    @wraps(theirs)
    def set_mapping(self: Any, punica_wrapper: Any) -> None:
        theirs(self, punica_wrapper)
        layer = self.base_layer.routed_experts
        if formats := getattr(layer, "_llm_kernels_formats", None):
            if self.fully_sharded or self.w2_lora_a_stacked[0].dtype != layer.w2_weight.dtype:
                report_left("experts", "their adapters are fully sharded, or of another dtype")
            else:
                _take(layer, formats, self)

    with_lora.set_mapping = set_mapping


def _formats(layer: Any) -> list[weights.Format]:
    moe, inner = layer.moe_config, layer.intermediate_size_per_partition
    ranks = moe.moe_parallel_config
    clamps = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    sizes = moe.hidden_dim_unpadded, moe.intermediate_size_per_partition_unpadded
    obstacles = {
        "moe_backend is set": moe.moe_backend != "auto",
        "tokens are sent between ranks": (
            ranks.dp_size > 1 or ranks.pcp_size > 1 or moe.is_sequence_parallel
        ),
        "experts move between ranks": ranks.enable_eplb,
        "vLLM's kernel also routes": layer.quant_method.is_monolithic,
        "we lack their activation": (
            layer.activation.value not in ("silu", "gelu", "gelu_tanh")
            or any(clamp is not None for clamp in clamps)
        ),
        "they have biases": moe.has_bias,
        "the router weights their inputs": layer.apply_router_weight_on_input,
        "their inputs have static scales": getattr(layer, "w13_input_scale", None) is not None,
        "their inputs are quantised as in training": moe.qat_activation_key is not None,
        "vLLM has padded them": sizes != (layer.hidden_size, inner),
        "shared experts are among them": layer.expert_map_manager.num_fused_shared_experts > 0,
        "there are too many or none": not 1 <= layer.local_num_experts <= _experts.MAX_EXPERTS,
    }
    leave_if(obstacles)
    return [
        weights.format_of(layer, "w13_", [inner, inner]),
        weights.format_of(layer, "w2_", [layer.hidden_size]),
    ]
