"""The `forward` that each kind of transformers module gets. It is set on the instance alone."""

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
from ._projections import DOWN, GATE_UP, OUTPUT, QKV, Group, project

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")

_ROTARY = "apply_rotary_pos_emb"
_TABLE = "_llm_kernels_table"
# By the name of the activation's class.
_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "SiLU": silu_and_mul,
    "SiLUActivation": silu_and_mul,
    "GELUActivation": gelu_and_mul,
    "GELUTanh": partial(gelu_and_mul, approximate="tanh"),
}


def _is_inference(x: Tensor) -> bool:
    """Our ops have no gradients and no autocast rules, and a compiler does its own fusing."""
    if is_compiling() or is_grad_enabled():
        return False
    return x.dtype in FLOATS and not is_autocast_enabled(x.device.type)


def _norm(module: Any, hidden_states: Tensor) -> Any:
    if _is_inference(hidden_states):
        weight = module._parameters.get("weight")
        if type(weight) is nn.Parameter and weight.dtype == hidden_states.dtype:
            return rms_norm(hidden_states.contiguous(), weight, module.variance_epsilon)
    return type(module).forward(module, hidden_states)


def _mlp(module: Any, x: Tensor) -> Any:
    if not (_is_inference(x) and (gate := _GATES.get(type(module.act_fn).__name__))):
        return type(module).forward(module, x)
    return project(module, DOWN, gate(project(module, GATE_UP, x)[0]))[0]


def _table_of(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Positions and a cache with a row for each token, so that every rope scaling carries over."""
    sequences, length, width = cos.shape
    table = torch.cat([cos[..., : width // 2], sin[..., : width // 2]], -1).view(-1, width)
    return torch.arange(sequences * length, device=cos.device).view(sequences, length), table


def _angles(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    cos, sin = type(module).forward(module, x, *args, **kwargs)
    if _is_inference(x):
        setattr(cos, _TABLE, _table_of(cos, sin))  # once for all layers
    return cos, sin


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates `[batch, heads, length, head_size]` in place."""
    positions, table = getattr(cos, _TABLE, None) or _table_of(cos, sin)
    batch, _, length, head_size = query.shape
    if positions.shape[0] != batch:
        positions = positions.expand(batch, length)
    rotary_embedding(positions, query.transpose(1, 2), key.transpose(1, 2), head_size, table)
    return query, key


@cache
def _with_our_rotary(function: Any) -> Callable[..., Any]:
    """A copy of an attention's `forward`, and of its decorators, that sees `_rotate` as rotary."""
    names, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        ours = CellType(_with_our_rotary(inner))
        cells = tuple(ours if cell.cell_contents is inner else cell for cell in cells)
    else:
        names = {**names, _ROTARY: _rotate}
    copy = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _attention(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Caches and masks change with each release, so transformers' own code still runs them.

    It runs on a twin of the module, whose projections hand back what was computed here.
    """
    kind = type(module)
    if not _is_inference(hidden_states):
        return kind.forward(module, hidden_states, *args, **kwargs)
    qkv, widths = project(module, QKV, hidden_states)
    query, key, value = qkv.split_with_sizes(widths, -1)
    twin = object.__new__(kind)
    twin.__dict__.update(
        module.__dict__,
        q_proj=lambda _: query,
        k_proj=lambda _: key,
        v_proj=lambda _: value,
        o_proj=lambda x: project(module, OUTPUT, x)[0],
    )
    return _with_our_rotary(kind.forward)(twin, hidden_states, *args, **kwargs)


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
