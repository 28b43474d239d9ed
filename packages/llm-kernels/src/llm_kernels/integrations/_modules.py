"""The `forward` that each kind of transformers module gets. It is set on the instance alone.

Pickles made by version 1.0.0 name `_norm`, `_mlp`, `_angles` and `_attention`, in plain partials.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled, nn
from torch.compiler import is_compiling

from kernels_common._checks import FLOATS

from .. import gelu_and_mul, rms_norm, rotary_embedding, silu_and_mul
from ._hooks import has_global_hooks, is_hooked, shows_keywords
from ._patches import Method
from ._projections import DOWN, GATE_UP, OUTPUT, QKV, Group, project, project_one

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")

_ROTARY = "apply_rotary_pos_emb"
_TABLE = "_llm_kernels_table"
_PROJECTIONS = frozenset(QKV + OUTPUT + GATE_UP + DOWN)
# By the name of the activation's class.
_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": silu_and_mul,
    "SiLUActivation": silu_and_mul,
    "GELUActivation": gelu_and_mul,
    "GELUTanh": partial(gelu_and_mul, approximate="tanh"),
}


def _is_inference(x: Tensor) -> bool:
    """Our ops have no gradients or autocast rules, a compiler does its own fusing, and a global
    hook must see every module."""
    if is_compiling() or is_grad_enabled() or has_global_hooks():
        return False
    return x.dtype in FLOATS and not is_autocast_enabled(x.device.type)


def _norm(module: Any, hidden_states: Tensor) -> Any:
    if _is_inference(hidden_states):
        weight = module._parameters.get("weight")
        if type(weight) is nn.Parameter and weight.dtype == hidden_states.dtype:
            return rms_norm(hidden_states.contiguous(), weight, module.variance_epsilon)
    return type(module).forward(module, hidden_states)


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


def _mlp(module: Any, x: Tensor) -> Any:
    if not _is_inference(x):
        return type(module).forward(module, x)
    activation = module._modules["act_fn"]
    gated = None if is_hooked(activation) else _GATES.get(type(activation).__name__)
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


def _shows_angles(model: Any) -> bool:
    """Whether a hook may see the cosines and sines on their way through a model's layers."""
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


def _angles(module: Any, x: Tensor, *args: Any, _model: Any = None, **kwargs: Any) -> Any:
    """Adds our cache to the cosines, once for all layers, unless a hook could make it stale.

    The cache has a row for each token, so that every rope scaling carries over.
    """
    cos, sin = type(module).forward(module, x, *args, **kwargs)
    if _is_inference(x) and not (is_hooked(module) or _shows_angles(_model)):
        sequences, length, width = cos.shape
        table = torch.cat([cos[..., : width // 2], sin[..., : width // 2]], -1).view(-1, width)
        positions = torch.arange(sequences * length, device=cos.device).view(sequences, length)
        setattr(cos, _TABLE, (sin, positions, table))
    return cos, sin


def _rotate(
    stock: Any, in_place: bool, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> Any:
    """Rotates `[batch, heads, length, head_size]`."""
    cached = getattr(cos, _TABLE, None)
    if cached is None or cached[0] is not sin or not query.dtype == key.dtype == cos.dtype:
        return stock(query, key, cos, sin)
    _, positions, table = cached
    batch, _, length, head_size = query.shape
    if positions.shape != (batch, length):
        positions = positions.expand(batch, length)
    heads = [query.transpose(1, 2), key.transpose(1, 2)]
    if not in_place:
        heads = [part.clone(memory_format=torch.contiguous_format) for part in heads]
        query, key = (part.transpose(1, 2) for part in heads)
    rotary_embedding(positions, heads[0], heads[1], head_size, table)
    return query, key


@cache
def _with_our_rotary(function: Any, in_place: bool) -> Callable[..., Any]:
    """A copy of an attention's `forward`, and of its decorators, that sees `_rotate` as rotary."""
    names, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        ours = CellType(_with_our_rotary(inner, in_place))
        cells = tuple(ours if cell.cell_contents is inner else cell for cell in cells)
    else:
        names = {**names, _ROTARY: partial(_rotate, names[_ROTARY], in_place)}
    copy = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _attention(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Caches and masks change with each release, so transformers' own code still runs them.

    It runs on a twin of the module, whose projections hand back what was computed here. Those that
    must be called are left to that code, which keeps their hooks in order.
    """
    kind = type(module)
    if not _is_inference(hidden_states):
        return kind.forward(module, hidden_states, *args, **kwargs)
    hooked = _hooked_inside(module) or _is_rotary_hooked(module)
    twin = object.__new__(kind)
    twin.__dict__.update(module.__dict__, o_proj=partial(project_one, module, OUTPUT))
    if fused := project(module, QKV, hidden_states):
        query, key, value = _apart(*fused) if hooked else fused[0].split_with_sizes(fused[1], -1)
        twin.__dict__.update(q_proj=lambda _: query, k_proj=lambda _: key, v_proj=lambda _: value)
    forward = kind.forward if hooked else _with_our_rotary(kind.forward, fused is not None)
    return forward(twin, hidden_states, *args, **kwargs)


class Replacement(NamedTuple):
    forward: Callable[..., Any]
    what: str
    groups: tuple[Group, ...] = ()


# By how the name of the class ends.
REPLACEMENTS = {
    "RMSNorm": Replacement(_norm, "norm"),
    "RotaryEmbedding": Replacement(_angles, "rotary table"),
    "Attention": Replacement(_attention, "rotary", (QKV, OUTPUT)),
    "MLP": Replacement(_mlp, "activation", (GATE_UP, DOWN)),
}
_BY_FORWARD = {replacement.forward: replacement for replacement in REPLACEMENTS.values()}


def replacement_of(module: nn.Module) -> Replacement | None:
    """The replacement that the module has now."""
    forward = module.__dict__.get("forward")
    return _BY_FORWARD.get(forward.func) if isinstance(forward, partial) else None


def forward_for(module: nn.Module, replacement: Replacement, parent: nn.Module | None) -> Method:
    if replacement.forward is _angles:
        return Method(_angles, module, _model=parent)
    return Method(replacement.forward, module)


def obstacle_of(module: Any) -> str | None:
    """Why a replaced module cannot use our op at present."""
    if has_global_hooks():
        return "there is a global module hook"
    if module.forward.func is _angles:
        shown = is_hooked(module) or _shows_angles(module.forward.keywords.get("_model"))
        return "hooks may see its output, so every attention keeps its rotary" if shown else None
    name = _hooked_inside(module)
    return name and f"{name} is hooked or wrapped"


def choose(module: Any) -> Replacement | str | None:
    """The module's replacement, or why it can have none, or None if it is of no concern."""
    kind = type(module)
    ending = next(filter(kind.__name__.endswith, REPLACEMENTS), None)
    if ending is None:
        return None
    family = kind.__name__.removesuffix(ending)
    if family not in FAMILIES or not kind.__module__.startswith("transformers.models."):
        return f"{kind.__name__} is not one of transformers' {', '.join(FAMILIES)} classes"
    if "forward" in module.__dict__:
        return "something else has replaced its forward"
    if ending == "MLP" and type(module.act_fn).__name__ not in _GATES:
        return f"there is no op for {type(module.act_fn).__name__}"
    if ending == "Attention" and _ROTARY not in inspect.unwrap(kind.forward).__code__.co_names:
        return f"its forward does not call {_ROTARY}"
    return REPLACEMENTS[ending]
