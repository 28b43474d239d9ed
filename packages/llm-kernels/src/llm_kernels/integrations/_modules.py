"""The `forward` that each kind of transformers module gets. It is set on the instance alone.

Pickles made by version 1.0.0 name `_norm`, `_mlp`, `_angles` and `_attention`, in plain partials.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import gelu_and_mul, rms_norm, rotary_embedding, silu_and_mul
from . import _experts, _paged
from ._hooks import is_hooked, shows_keywords
from ._projections import (
    DOWN,
    FUSED_GATE_UP,
    FUSED_QKV,
    GATE_UP,
    OUTPUT,
    QKV,
    Group,
    project,
    project_one,
)
from ._serving import is_inference

_ROTARY = "apply_rotary_pos_emb"
_INTERLEAVED_ROTARY = "apply_rotary_pos_emb_interleave"
_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_TABLE = "_llm_kernels_table"
_LATENT = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
_PROJECTIONS = frozenset(QKV + FUSED_QKV + _LATENT + OUTPUT + GATE_UP + FUSED_GATE_UP + DOWN)
# By the name of the activation's class.
_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": silu_and_mul,
    "SiLUActivation": silu_and_mul,
    "GELUActivation": gelu_and_mul,
    "GELUTanh": partial(gelu_and_mul, approximate="tanh"),
}


def _normalise(module: Any, x: Tensor, eps: float, weight_offset: float) -> Any:
    if is_inference(x):
        weight = module._parameters.get("weight")
        if type(weight) is nn.Parameter and weight.dtype == x.dtype:
            return rms_norm(x.contiguous(), weight, eps, weight_offset=weight_offset)
    return type(module).forward(module, x)


def _norm(module: Any, hidden_states: Tensor) -> Any:
    return _normalise(module, hidden_states, module.variance_epsilon, 0.0)


def _gemma_norm(module: Any, x: Tensor) -> Any:
    """Attention gives it transposed heads. The result keeps their order in memory."""
    if x.dim() == 4 and x.stride(1) < x.stride(2) and is_inference(x):
        return _normalise(module, x.transpose(1, 2), module.eps, 1.0).transpose(1, 2)
    return _normalise(module, x, module.eps, 1.0)


@cache
def _stock_rotary(forward: Any) -> Any:
    return inspect.unwrap(forward).__globals__.get(_ROTARY)


def _is_rotary_hooked(attention: Any) -> bool:
    """Hugging Face's `kernels` makes the function a module, with a wrapper in each attention."""
    wrappers = attention.__dict__.get("_kernel_funcs")
    shared = _stock_rotary(type(attention).forward)
    if isinstance(shared, nn.Module) and is_hooked(shared):
        return True
    return bool(wrappers) and any(map(is_hooked, wrappers.values()))


def _hooked_inside(module: Any) -> str | None:
    """The name of an activation or a norm in the module whose tensors others may see."""
    for name, child in module._modules.items():
        if name not in _PROJECTIONS and child is not None and (is_hooked(child) or child._modules):
            return str(name)
    return None


def _apart(fused: Tensor, widths: list[int]) -> list[Tensor]:
    """Each layer's output in memory of its own, as a call of the layer gives it."""
    parts = fused.split_with_sizes(widths, -1)
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]


def _gate_for(activation: nn.Module) -> Callable[[Tensor], Tensor] | None:
    return None if is_hooked(activation) else _GATES.get(type(activation).__name__)


def _mlp(module: Any, x: Tensor) -> Any:
    if not is_inference(x):
        return type(module).forward(module, x)
    activation = module._modules["act_fn"]
    gated = _gate_for(activation)
    fused = project(module, GATE_UP, x)
    if fused and gated:
        hidden = gated(fused[0])
    elif fused:
        gate, up = _apart(*fused)
        hidden = activation(gate) * up
    elif not gated or is_hooked(module.up_proj):
        hidden = activation(module.gate_proj(x)) * module.up_proj(x)
    else:
        gate, up = module.gate_proj(x), module.up_proj(x)
        alike = gate.shape == up.shape and gate.dtype == up.dtype  # a hook may return anything
        hidden = gated(torch.cat([gate, up], -1)) if alike else activation(gate) * up
    return project_one(module, DOWN, hidden)


def _fused_mlp(module: Any, hidden_states: Tensor) -> Any:
    """One layer gives both gate and up."""
    gated = _gate_for(module._modules["activation_fn"]) if is_inference(hidden_states) else None
    if not gated:
        return type(module).forward(module, hidden_states)
    fused = project_one(module, FUSED_GATE_UP, hidden_states)
    return project_one(module, DOWN, gated(fused.contiguous()))


def _routed(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    arguments = hidden_states, top_k_index, top_k_weights
    out = _experts.run(module, *arguments) if is_inference(hidden_states) else None
    return type(module).forward(module, *arguments) if out is None else out


def _shows_inputs(model: Any) -> bool:
    """Whether a hook may see the masks and the angles on their way through a model's layers."""
    layers = model._modules.get("layers") if model is not None else None
    if layers is None:
        return True
    for layer in layers._modules.values():
        attention = layer._modules.get("self_attn")
        if attention is None or shows_keywords(layer) or shows_keywords(attention):
            return True
        if _is_rotary_hooked(attention):
            return True
    return False


def _decoder(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Lets the attentions of one call share their reading of a mask, unless it could go stale."""
    if is_compiling():
        return type(module).forward(module, *args, **kwargs)
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    own_masks = mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)
    token = _paged.STEP.set(None if _shows_inputs(module) else _paged.Step(own_masks))
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        _paged.STEP.reset(token)


def _angles(module: Any, x: Tensor, *args: Any, _model: Any = None, **kwargs: Any) -> Any:
    """Adds our cache to the cosines, once for all layers, unless a hook could make it stale.

    The cache has a row for each token, so that every rope scaling carries over.
    """
    cos, sin = type(module).forward(module, x, *args, **kwargs)
    if is_inference(x) and not (is_hooked(module) or _shows_inputs(_model)):
        sequences, length, width = cos.shape
        # All but gpt-oss give each angle twice.
        pairs = width if type(module).__name__ == "GptOssRotaryEmbedding" else width // 2
        table = torch.cat([cos[..., :pairs], sin[..., :pairs]], -1).view(-1, 2 * pairs)
        positions = torch.arange(sequences * length, device=cos.device).view(sequences, length)
        setattr(cos, _TABLE, (sin, positions, table))
    return cos, sin


def _rotate(
    stock: Any,
    in_place: bool,
    interleaved: bool,
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
) -> Any:
    """Rotates `[batch, heads, length, head_size]`. Interleaved pairs come out as two halves."""
    cached = getattr(cos, _TABLE, None)
    if cached is None or cached[0] is not sin or not query.dtype == key.dtype == cos.dtype:
        return stock(query, key, cos, sin)
    _, positions, table = cached
    batch, _, length, head_size = query.shape
    if positions.shape != (batch, length):
        positions = positions.expand(batch, length)
    heads = [query.transpose(1, 2), key.transpose(1, 2)]
    if interleaved:
        heads = [torch.cat([part[..., ::2], part[..., 1::2]], -1).contiguous() for part in heads]
    elif not in_place:
        heads = [part.clone(memory_format=torch.contiguous_format) for part in heads]
    rotary_embedding(positions, heads[0], heads[1], head_size, table)
    if interleaved or not in_place:
        query, key = (part.transpose(1, 2) for part in heads)
    return query, key


@cache
def _with_our_ops(function: Any, in_place: bool) -> Callable[..., Any]:
    """A copy of an attention's `forward`, and of its decorators, with our ops in its globals."""
    names, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        ours = CellType(_with_our_ops(inner, in_place))
        cells = tuple(ours if cell.cell_contents is inner else cell for cell in cells)
    else:
        names = {**names, _ROTARY: partial(_rotate, names[_ROTARY], in_place, False)}
        if _INTERFACE in names:
            names[_INTERFACE] = _paged.Interface(names[_INTERFACE])
        if _INTERLEAVED_ROTARY in names:
            names[_INTERLEAVED_ROTARY] = partial(_rotate, names[_INTERLEAVED_ROTARY], False, True)
    copy = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _attend(module: Any, inputs: Group, hidden_states: Tensor, args: Any, kwargs: Any) -> Any:
    """Caches and masks change with each release, so transformers' own code still runs them.

    It runs on a twin of the module, whose projections hand back what was computed here. Those that
    must be called are left to that code, which keeps their hooks in order.
    """
    kind = type(module)
    if not is_inference(hidden_states):
        return kind.forward(module, hidden_states, *args, **kwargs)
    hooked = _hooked_inside(module) or _is_rotary_hooked(module)
    twin = object.__new__(kind)
    twin.__dict__.update(module.__dict__, o_proj=partial(project_one, module, OUTPUT))
    fused = project(module, inputs, hidden_states) if inputs else None
    if fused and inputs is FUSED_QKV:
        twin.__dict__.update(qkv_proj=lambda _: fused[0])
    elif fused:
        query, key, value = _apart(*fused) if hooked else fused[0].split_with_sizes(fused[1], -1)
        twin.__dict__.update(q_proj=lambda _: query, k_proj=lambda _: key, v_proj=lambda _: value)
    forward = kind.forward if hooked else _with_our_ops(kind.forward, fused is not None)
    return forward(twin, hidden_states, *args, **kwargs)


def _attention(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _attend(module, QKV, hidden_states, args, kwargs)


def _fused_attention(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _attend(module, FUSED_QKV, hidden_states, args, kwargs)


def _latent_attention(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _attend(module, (), hidden_states, args, kwargs)
