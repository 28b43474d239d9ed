"""Norms, activations and rotary. Each layer keeps its class, and calls our function first."""

from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor

from kernels_common._ops.activation import gelu_and_mul, silu_and_mul
from kernels_common._ops.norm import fused_add_rms_norm, rms_norm
from kernels_common._ops.rotary import rotary_embedding

from .._routing import Function, Unserved, is_data, is_norm, is_rotary, leave_if
from .routing import route

_norms = import_module("sglang.srt.layers.layernorm")
_activations = import_module("sglang.srt.layers.activation")
_rotary = import_module("sglang.srt.layers.rotary_embedding")

_OTHER_TENSORS = "our op lacks their dtypes or layouts"


def adopt(layer: Any) -> None:
    kind = next((kind for kind in _FORWARDS if isinstance(layer, kind)), None)
    if kind is None:
        return
    classes = type(layer).__mro__
    added = (name for each in classes[: classes.index(kind)] for name in vars(each))
    if any(name.startswith(("forward", "_forward")) for name in added):
        raise Unserved("they have a forward of their own")
    theirs = layer._resolve_forward_method()
    if layer._forward_method not in (None, theirs):
        raise Unserved("the model has chosen their kernel")
    # SGLang fuses an activation with fp8 quantisation only while these two are the same.
    layer._forward_method = layer.forward_cuda = route(
        kind.__name__, partial(_FORWARDS[kind], layer), theirs
    )


def _rms_norm(
    layer: Any,
    x: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
    quant_linear: Any = None,
) -> Any:
    consumer = layer._quant_linear if quant_linear is None else quant_linear
    obstacles = {
        "its kernel also quantises": _norms._fp8_static_input_scale(consumer) is not None,
        "they normalise by part of the row": layer.variance_size_override is not None,
        "they round in another way": (
            layer.cast_x_before_out_mul or layer.fp32_residual or layer.override_orig_dtype
        ),
    }
    leave_if(obstacles)
    return _norm(layer, x, residual, post_residual_addition)


def _norm(
    layer: Any,
    x: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
    *,
    weight_offset: float = 0.0,
) -> Any:
    weight, eps = layer.weight.data, layer.variance_epsilon
    if weight.device != x.device or not is_norm(x, x if residual is None else residual, weight):
        raise Unserved(_OTHER_TENSORS)
    if residual is None:
        return rms_norm(x, weight, eps, weight_offset=weight_offset)
    # SGLang writes into copies of such tensors, so its caller may still need them.
    is_copied = x.dim() != 2 and not (x.is_contiguous() and residual.is_contiguous())
    obstacles = {
        _OTHER_TENSORS: is_copied or residual is x,
        "they add a third tensor": post_residual_addition is not None,
    }
    leave_if(obstacles)
    fused_add_rms_norm(x, residual, weight, eps, weight_offset=weight_offset)
    return x, residual


def _silu_and_mul(layer: Any, x: Tensor) -> Tensor:
    if not is_data(x):
        raise Unserved(_OTHER_TENSORS)
    return silu_and_mul(x)


def _gelu_and_mul(layer: Any, x: Tensor) -> Tensor:
    if not is_data(x):
        raise Unserved(_OTHER_TENSORS)
    return gelu_and_mul(x, approximate=layer.approximate)


def _rotate(
    layer: Any,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    offsets: Tensor | None = None,
    fused_set_kv_buffer_arg: Any = None,
) -> tuple[Tensor, Tensor]:
    arguments = positions, query, key, layer.head_size, layer.cos_sin_cache
    obstacles = {
        # So does norm_rotary_cache, but it leaves `key` unrotated, and some backends read that.
        "its kernel also writes the cache": fused_set_kv_buffer_arg is not None,
        "their positions have offsets": offsets is not None,
        _OTHER_TENSORS: positions.dim() != 1 or not is_rotary(*arguments),
    }
    leave_if(obstacles)
    rotary_embedding(*arguments, layer.is_neox_style)
    return query, key


_FORWARDS: dict[type, Function] = {
    _norms.RMSNorm: _rms_norm,
    _norms.GemmaRMSNorm: partial(_norm, weight_offset=1.0),
    _activations.SiluAndMul: _silu_and_mul,
    _activations.GeluAndMul: _gelu_and_mul,
    _rotary.RotaryEmbedding: _rotate,
}
