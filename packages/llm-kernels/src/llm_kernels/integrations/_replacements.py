"""Chooses each module's `forward`, sets it, and says why it cannot use our op."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from . import _awq, _experts, _fp8, _paged
from ._hooks import has_global_hooks, is_hooked
from ._modules import (
    _GATES,
    _ROTARY,
    _angles,
    _attention,
    _decoder,
    _fused_attention,
    _fused_mlp,
    _gemma_norm,
    _hooked_inside,
    _latent_attention,
    _mlp,
    _norm,
    _routed,
    _shows_inputs,
)
from ._patches import Method, patch, unpatch
from ._projections import DOWN, FUSED_GATE_UP, FUSED_QKV, GATE_UP, OUTPUT, QKV, Group

FAMILIES = (
    *("Llama", "Mistral", "Ministral", "Ministral3", "Qwen2", "Qwen3", "Gemma2", "Gemma3"),
    *("Phi3", "SmolLM3", "Mixtral", "Qwen3Moe", "DeepseekV3", "GptOss"),
)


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
    "Experts": Replacement(_routed, "experts"),
}
# By the whole name, for the classes that differ from Llama's.
_VARIANTS = {
    "Gemma2RMSNorm": Replacement(_gemma_norm, "norm"),
    "Gemma3RMSNorm": Replacement(_gemma_norm, "norm"),
    "Phi3Attention": Replacement(_fused_attention, "rotary", (FUSED_QKV, OUTPUT)),
    "Phi3MLP": Replacement(_fused_mlp, "activation", (FUSED_GATE_UP, DOWN)),
    "DeepseekV3Attention": Replacement(_latent_attention, "rotary", (OUTPUT,)),
}
_AWQ = Replacement(_awq.forward, "AWQ linear")
_FP8 = {"FP8Linear": Replacement(_fp8.forward, "fp8 linear"), "FP8Experts": REPLACEMENTS["Experts"]}
_ALL = (*REPLACEMENTS.values(), *_VARIANTS.values(), *_FP8.values(), _AWQ)
_BY_FORWARD = {each.forward: each for each in _ALL}


def replacement_of(module: nn.Module) -> Replacement | None:
    """The replacement that the module has now."""
    forward = module.__dict__.get("forward")
    return _BY_FORWARD.get(forward.func) if isinstance(forward, partial) else None


def _has_decoder(module: Any) -> bool:
    return getattr(module.__dict__.get("forward"), "func", None) is _decoder


def replace(module: nn.Module, replacement: Replacement, parent: nn.Module | None) -> None:
    if replacement is _AWQ:
        _awq.repack(module)
    if replacement.forward is not _angles:
        patch(module, "forward", Method(replacement.forward, module))
        return
    patch(module, "forward", Method(_angles, module, _model=parent))
    if hasattr(parent, "layers") and ("forward" not in vars(parent) or _has_decoder(parent)):
        assert parent is not None
        forward = Method(_decoder, parent)
        # generate and others read the signature.
        vars(forward).update(__wrapped__=MethodType(type(parent).forward, parent))
        patch(parent, "forward", forward)


def restore(module: nn.Module) -> None:
    if _awq.is_awq(module):
        _awq.restore(module)
    if replacement_of(module):
        del module.forward
    unpatch(module)


def attentions_of(model: Any) -> Iterator[tuple[nn.Module, str | None]]:
    """If this is a decoder, its replaced attentions, and why any cannot use `paged_attention`."""
    rotary = model._modules.get("rotary_emb")
    if rotary is None or not replacement_of(rotary) or not hasattr(model, "layers"):
        return
    shared = None
    if has_global_hooks():
        shared = "there is a global module hook"
    elif not _has_decoder(model):
        shared = "something else has replaced its decoder's forward"
    elif _shows_inputs(model):
        shared = "hooks may see its mask or its angles"
    for layer in model.layers:
        module = layer._modules.get("self_attn")
        if module is not None and replacement_of(module):
            hooked = _hooked_inside(module)
            own = f"{hooked} is hooked or wrapped" if hooked else None
            if "get_interface" not in inspect.unwrap(type(module).forward).__code__.co_names:
                own = "its forward does not call get_interface"
            yield module, shared or own or _paged.obstacle(module, next(model.parameters()))


def obstacle_of(module: Any) -> str | None:
    """Why a replaced module cannot use our op at present."""
    if module.forward.func is _awq.forward:
        return _awq.obstacle(module)
    if has_global_hooks():
        return "there is a global module hook"
    if module.forward.func is _fp8.forward:
        return _fp8.obstacle(module)
    if module.forward.func is _angles:
        shown = is_hooked(module) or _shows_inputs(module.forward.keywords.get("_model"))
        return "hooks may see its output, so every attention keeps its rotary" if shown else None
    if module.forward.func is _routed:
        return _experts.obstacle(module)
    if not getattr(module, "use_rope", True):
        return "this layer has no rotary"
    name = _hooked_inside(module)
    return name and f"{name} is hooked or wrapped"


def is_quantised(module: Any) -> bool:
    """Whether it is a layer of a scheme that we know."""
    kind = type(module)
    return _awq.is_awq(module) or (kind.__module__ == _fp8.ORIGIN and kind.__name__ in _FP8)


def _choose_quantised(module: Any) -> Replacement | str:
    if "forward" in module.__dict__:
        return "something else has replaced its forward"
    replacement = _FP8.get(type(module).__name__, _AWQ)
    if replacement.forward is _routed:
        return _experts.layout_obstacle(module) or replacement
    return replacement


def choose(module: Any) -> Replacement | str | None:
    """The module's replacement, or why it can have none, or None if it is of no concern."""
    if is_quantised(module):
        return _choose_quantised(module)
    kind = type(module)
    if kind.__name__ == "Mxfp4GptOssExperts":
        return "transformers holds its mxfp4 weights in the layout of its own kernels"
    ending = next(filter(kind.__name__.endswith, REPLACEMENTS), None)
    if ending is None or kind.__name__.endswith("GptOssMLP"):  # only a router and experts
        return None
    family = kind.__name__.removesuffix(ending)
    if family not in FAMILIES or not kind.__module__.startswith("transformers.models."):
        return f"{kind.__name__} is not one of transformers' {', '.join(FAMILIES)} classes"
    if "forward" in module.__dict__:
        return "something else has replaced its forward"
    if ending == "MLP":
        activation = type(module.activation_fn if family == "Phi3" else module.act_fn).__name__
        if activation not in _GATES:
            return f"there is no op for {activation}"
    if ending == "Experts" and (obstacle := _experts.layout_obstacle(module)):
        return obstacle
    if ending == "Attention" and _ROTARY not in inspect.unwrap(kind.forward).__code__.co_names:
        return f"its forward does not call {_ROTARY}"
    return _VARIANTS.get(kind.__name__, REPLACEMENTS[ending])
