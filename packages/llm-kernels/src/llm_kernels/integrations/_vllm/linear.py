"""Linear layers and the output head, whose `quant_method` we replace before vLLM repacks them."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from kernels_common._ops import linear as _linear
from kernels_common._product import GATES, NO_GATE
from kernels_common._weights import BLOCK

from .._routing import Unserved
from . import fusions, parts, weights
from .saving import StockState

_LAYERS = "vllm.model_executor.layers"
_theirs = import_module(f"{_LAYERS}.linear")
_embedding = import_module(f"{_LAYERS}.vocab_parallel_embedding")

# In these, the activation alone reads the result of `gate_up_proj`.
MLPS = {
    "vllm.model_executor.models.llama.LlamaMLP",
    "vllm.model_executor.models.qwen3.Qwen3MLP",
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeMLP",
}
# The Transformers backend puts this only into a forward that it has found to be of that form.
_REWRITTEN = "vllm.model_executor.models.transformers.fusers.glu.ActAndMulQuant"


class _Product:
    gate = NO_GATE

    def _result(self, x: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
        return x.new_empty((x.shape[0], rows if self.gate == NO_GATE else rows // 2), dtype=dtype)


def _matrix(x: Tensor) -> Tensor:
    x = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    return x if x.stride(-1) == 1 else x.contiguous()


def _shaped(out: Tensor, x: Tensor) -> Tensor:
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[-1])


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Some encoders mix dtypes under autocast, or give their weights another layout."""
    is_mixed = x.dtype != weight.dtype or (bias is not None and bias.dtype != x.dtype)
    return not is_mixed and weight.dim() == 2 and weight.stride(1) == 1


class _PlainProduct(_Product):
    def process_weights_after_loading(self, layer: Any) -> None:
        pass

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = layer.weight
        if self.gate == NO_GATE and not _suits(x, weight, bias):
            return nn.functional.linear(x, weight, bias)
        input = _matrix(x)
        out = self._result(input, weight.shape[0], x.dtype)
        _linear._linear.call(out, input, weight, bias, self.gate)
        return _shaped(out, x)


# vLLM asks for these two bases before it reads a layer's weight itself.
class LlmKernelsLinearMethod(_PlainProduct, _theirs.UnquantizedLinearMethod):  # type: ignore[misc,name-defined]
    pass


class LlmKernelsHeadMethod(_PlainProduct, _embedding.UnquantizedEmbeddingMethod):  # type: ignore[misc,name-defined]
    pass


class _PackedProduct(_Product, _theirs.LinearMethodBase):  # type: ignore[misc,name-defined]
    def __init__(self, layer: Any, format: weights.Format) -> None:
        self.format, self.create_weights = format, layer.quant_method.create_weights
        self.quant_config = getattr(layer.quant_method, "quant_config", None)

    create_weights: Any = None

    def process_weights_after_loading(self, layer: Any) -> None:
        self.format.pack(layer)


class LlmKernelsInt4Method(_PackedProduct):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        input, weight = _matrix(x), self.format.parts(layer)
        out = self._result(input, weight[0].shape[0], x.dtype)
        _linear._int4_linear.call(out, input, *weight, bias, self.gate)
        return _shaped(out, x)


class LlmKernelsFp8Method(_PackedProduct):
    """In a compiled graph vLLM quantises the input, where it may fuse that into the op before."""

    def __init__(self, layer: Any, format: weights.Fp8, passes: Any) -> None:
        super().__init__(layer, format)
        self.group = BLOCK if format.block else None  # the inputs that share a scale
        layer.deep_gemm_warmup_provider = None
        self.is_static = getattr(layer, "input_scale", None) is not None
        shapes = import_module(f"{_LAYERS}.quantization.utils.quant_utils").GroupShape
        shape = shapes.PER_TENSOR if self.is_static else shapes.PER_TOKEN
        quantiser = import_module(f"{_LAYERS}.quantization.input_quant_fp8").QuantFP8
        self.quantise = quantiser(
            self.is_static,
            shapes(1, BLOCK) if format.block else shape,
            column_major_scales=bool(format.block),
            use_ue8m0=False,
        )
        if layer.prefix.endswith(".o_proj") and not passes.fuse_attn_quant:
            self.quantise = None  # there is nothing to fuse it into
        follows_norm = isinstance(layer, _theirs.ColumnParallelLinear)
        if format.block and follows_norm and not fusions.reduces_in_norms(passes):
            self.quantise = None  # on an H200 vLLM's fusion takes up to twice as long as its parts

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        if self.is_static and layer.input_scale.numel() > 1:
            weights.replace(layer, "input_scale", layer.input_scale.data.amax(0, keepdim=True))

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        if isinstance(x, Tensor):
            input, dtype = _matrix(x), x.dtype
            scale = layer.input_scale if self.is_static else None
            if self.quantise is not None and torch.compiler.is_compiling():
                input, scale = self.quantise(input, scale)
        else:  # vLLM's QuantizedActivation, which its layers have flattened
            input, scale, dtype, x = x.data, x.scale, x.orig_dtype, x.data
        weight = self.format.parts(layer)
        out = self._result(input, weight[0].shape[0], dtype)
        _linear._fp8_linear.call(out, input, *weight, scale, bias, self.gate)
        return _shaped(out, x)


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, _theirs.LinearBase)


def is_head(layer: nn.Module, model: nn.Module) -> bool:
    is_tied = layer is getattr(model, "lm_head", None) and hasattr(layer, "quant_method")
    return is_tied or isinstance(layer, _embedding.ParallelLMHead)


def adopt(layer: Any, config: Any, fixed_layouts: str | None) -> str:
    """Returns the weight's format. `fixed_layouts` says why, if vLLM's layouts must stay."""
    if config.kernel_config.linear_backend != "auto":
        raise Unserved("linear_backend is set")
    method = layer.quant_method
    if getattr(layer, "scheme", None) and type(method).__name__ != "CompressedTensorsLinearMethod":
        raise Unserved(f"we lack the format of {type(method).__name__}")
    widths = getattr(layer, "logical_widths", [])
    format = weights.format_of(layer, "", widths)
    if isinstance(format, weights.Plain):
        parts.require("plain" if is_linear(layer) else "head")
        is_embedding = isinstance(method, _embedding.UnquantizedEmbeddingMethod)
        layer.quant_method = (LlmKernelsHeadMethod if is_embedding else LlmKernelsLinearMethod)()
        return format.label
    parts.require(format.kind)
    is_plain_layer = is_linear(layer) and type(layer).__module__.startswith("vllm.")
    if fixed_layouts or not is_plain_layer or config.model_config.use_mla:
        raise Unserved(fixed_layouts or "the model may read their weights itself")
    StockState(layer, [format], config)
    if isinstance(format, weights.Fp8):
        layer.quant_method = LlmKernelsFp8Method(
            layer, format, config.compilation_config.pass_config
        )
    else:
        layer.quant_method = LlmKernelsInt4Method(layer, format)
    return format.label


def fuse_gate(mlp: Any, config: Any) -> bool:
    """Moves an MLP's activation into its first product, and says whether it did."""
    holder, name = mlp, "act_fn"
    if name_of(getattr(mlp, name, None)) == _REWRITTEN:
        holder, name = mlp.act_fn, "act"
    elif name_of(mlp) not in MLPS:
        return False
    layer, gate = getattr(mlp, "gate_up_proj", None), _gate_of(getattr(holder, name))
    if not (
        "gate" in parts.ON
        and config.lora_config is None  # an adapter adds its part before the activation
        and gate != NO_GATE
        and layer is not None
        and type(layer) is _theirs.MergedColumnParallelLinear
        and isinstance(layer.quant_method, _Product)
        and not (layer.gather_output or layer.skip_bias_add)
    ):
        return False
    layer.quant_method.gate = gate
    setattr(holder, name, nn.Identity())
    down = getattr(getattr(mlp, "down_proj", None), "quant_method", None)
    if isinstance(down, LlmKernelsFp8Method):
        down.quantise = None
    return True


def _gate_of(activation: Any) -> int:
    match type(activation).__name__:
        case "SiluAndMul":
            return GATES["silu"]
        case "GeluAndMul":
            return GATES["gelu_tanh" if activation.approximate == "tanh" else "gelu"]
    return NO_GATE


def name_of(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"
