"""vLLM's `CustomOp` layers, replaced through `register_oot` by subclasses with our forwards."""

import inspect
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from kernels_common._ops import activation as _activation

from ...compat import vllm as ops
from .._routing import Function, is_data
from . import functions
from .fusions import FUSED, is_fused, share_producers
from .routing import Change, Mismatch, before, expect_signature

_FORWARDS = ("forward_cuda", "forward_hip", "forward_xpu", "forward_cpu")


def changes() -> Iterator[Change]:
    taken = import_module("vllm.model_executor.custom_op").op_registry_oot
    for module, name, op, forward, options in _LAYERS:
        layer = getattr(import_module(f"vllm.model_executor.layers.{module}"), name)
        _expect_options(layer, options)
        for variant in _variants(layer):
            if variant.__name__ in taken:
                raise Mismatch(f"another plugin has replaced {variant.__name__}")
            ours = _derive(variant, op, forward)
            yield Change(variant.__name__, partial(_register, variant, ours))


def running(model: nn.Module) -> Iterator[str]:
    """The names of the model's layers that vLLM has left on, and whose forward is ours."""
    for layer in model.modules():
        op = getattr(type(layer), "_llm_kernels_op", None)
        if op and not FUSED[op] and getattr(layer._forward_method, "__name__", "") in _FORWARDS:
            yield type(layer).__name__


def _expect_options(layer: type, options: str) -> None:
    """An option of the constructor that we do not know could change what the layer computes."""
    _, *names = inspect.signature(vars(layer)["__init__"]).parameters
    found = [name for name in names if name != "enforce_enable"]  # which only chooses the forward
    if found != options.split():
        raise Mismatch(f"{layer.__name__} takes {found}, where we know {options.split()}")


def _variants(layer: Any) -> Iterator[Any]:
    """The layer, and its subclasses that compute alike, such as most scaled rotaries."""
    yield layer
    for child in layer.__subclasses__():
        if not any(name.startswith("forward") for name in vars(child)):
            yield from _variants(child)


def _derive(layer: type, op: str, forward: Function) -> type:
    methods: dict[str, Any] = {"_llm_kernels_op": op}
    for name in _FORWARDS:
        theirs = getattr(layer, name)
        # CustomOp's own take any arguments, and pass them on to another forward.
        if not theirs.__qualname__.startswith("CustomOp."):
            expect_signature(forward, theirs)
        methods[name] = before(forward, theirs)
    return type(layer.__name__, (layer,), methods)


def _register(layer: Any, ours: Any) -> None:
    layer.register_oot(ours)
    # register_oot renames the op after its class, which would break custom_ops=["+rms_norm"].
    ours.name = layer.name
    share_producers(layer, ours)


def _rotary(self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
    done = functions.rotary_embedding(
        positions, query, key, self.head_size, self.cos_sin_cache, self.is_neox_style
    )
    return done if done is NotImplemented else (query, key)


def _rms_norm(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if self.variance_size_override is not None:
        return NotImplemented
    if residual is None:
        out = x.new_empty(x.shape)
        weight = self.weight.data if self.pass_weight else None
        done = functions.rms_norm(out, x, weight, self.variance_epsilon)
        return done if done is NotImplemented else out
    weight = self.weight.data if self.pass_weight_add else None
    done = functions.fused_add_rms_norm(x, residual, weight, self.variance_epsilon)
    return done if done is NotImplemented else (x, residual)


def _silu_and_mul(self: Any, x: Tensor) -> Any:
    if is_fused("activation") or not is_data(x):
        return NotImplemented
    return _activation.silu_and_mul(x)


def _gelu_and_mul(self: Any, x: Tensor) -> Any:
    if is_fused("activation") or not is_data(x):
        return NotImplemented
    return _activation.gelu_and_mul(x, approximate=self.approximate)


def _quant_fp8(
    self: Any,
    x: Tensor,
    scale: Tensor | None = None,
    scale_ub: Tensor | None = None,
    use_triton: bool = False,
) -> Any:
    if is_fused("fp8") or (scale is not None) != self.static:
        return NotImplemented
    if self.static or not self.is_group_quant:
        return functions.scaled_fp8_quant(
            x,
            scale,
            self.num_token_padding,
            scale_ub,
            self.use_per_token_if_dynamic,
            group_shape=(self.group_shape.row, self.group_shape.col) if self.static else None,
        )
    may_pack_scales = self.use_ue8m0 and self.use_deep_gemm_supported
    if may_pack_scales or not is_data(x) or x.dim() < 2 or x.shape[-1] % self.group_size != 0:
        return NotImplemented
    return ops.per_token_group_quant_fp8(
        x,
        self.group_size,
        column_major_scales=self.column_major_scales,
        tma_aligned_scales=self.tma_aligned_scales,
        use_ue8m0=self.use_ue8m0,
    )


# Module, class, its kind among the fused ops, our forward, and the parameters of the constructor.
_LAYERS: list[tuple[str, str, str, Function, str]] = [
    (
        "rotary_embedding",
        "RotaryEmbedding",
        "rotary",
        _rotary,
        "head_size rotary_dim max_position_embeddings base is_neox_style dtype init_cache",
    ),
    ("layernorm", "RMSNorm", "norm", _rms_norm, "hidden_size eps var_hidden_size has_weight dtype"),
    ("activation", "SiluAndMul", "activation", _silu_and_mul, "compile_native"),
    ("activation", "GeluAndMul", "activation", _gelu_and_mul, "approximate"),
    (
        "quantization.input_quant_fp8",
        "QuantFP8",
        "fp8",
        _quant_fp8,
        "static group_shape num_token_padding column_major_scales tma_aligned_scales use_ue8m0 "
        "compile_native",
    ),
]
