"""Serves PEFT's mixed-adapter batches with `add_lora`.

PEFT enters one context for each call of `forward` or `generate`, which hands `adapter_names` to its
layers. Ours does the same, so any layer that is called gives PEFT's answer. It also checks the
adapters as they are now, and tells each attention and MLP which layers it need not call.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from peft.tuners.lora.model import _adapter_names_pre_forward_hook
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._graphs import is_capturing
from .._ops import add_lora
from ._banks import Bank, Banks, Pair, move, pairs_of
from ._hooks import has_global_hooks, is_hooked, next_hook_id
from ._patches import Patch, patch
from ._projections import PLAN, Group, Plan, Served, is_plain
from ._replacements import replacement_of

_CONTEXT = "_enable_peft_forward_hooks"
_BASE = "__base__"
_REMEMBERED_BATCHES = 256


class _Survey(NamedTuple):
    """A group of layers as it is now."""

    bases: list[nn.Module]
    pairs: list[Pair]
    refused: dict[str, str]  # why, by adapter
    obstacle: str | None  # why no adapter can be served


def _survey(owner: nn.Module, group: Group) -> _Survey:
    bases, pairs = [], []
    obstacle = "there is a global module hook" if has_global_hooks() else None
    refused: dict[str, str] = {}
    for position, name in enumerate(group):
        layer: Any = owner._modules[name]
        if type(layer) is lora.Linear:
            if layer.merged or layer.disable_adapters:
                obstacle = "its adapters are merged or disabled"
            elif is_hooked(layer):
                obstacle = f"{name} is hooked"
            found, reasons = pairs_of(layer, position)
            pairs += found
            refused |= reasons
            layer = layer.base_layer
        if not is_plain(layer):
            obstacle = f"{name} is hooked, or no plain linear layer"
        bases.append(layer)
    return _Survey(bases, pairs, refused, obstacle)


def _walk(module: Any, found: list[Any]) -> list[Any]:
    """Lists the modules, but for the thousands inside LoRA layers."""
    found.append(module)
    is_lora = isinstance(module, lora.LoraLayer)
    for child in (module.base_layer,) if is_lora else module._modules.values():
        if child is not None:
            _walk(child, found)
    return found


def _add_adapters(
    banks: Sequence[tuple[Bank, Tensor]], lengths: dict[Any, Tensor], out: Tensor, x: Tensor
) -> None:
    for (_, a, b, scale), indices in banks:
        tokens, sequences, seq_lens = x.shape[0], indices.shape[0], None
        if tokens != sequences and (seq_lens := lengths.get((tokens, x.device))) is None:
            seq_lens = lengths[tokens, x.device] = torch.full_like(indices, tokens // sequences)
        dtype = a[0].dtype
        if dtype == x.dtype:
            add_lora(out, x, a, b, indices, seq_lens, scale, 0)
        else:  # unless told otherwise, PEFT keeps a 16-bit model's adapters in fp32
            change = torch.zeros_like(out, dtype=dtype)
            add_lora(change, x.to(dtype), a, b, indices, seq_lens, scale, 0)
            out += change


class _Context(Patch):
    """Stands in for the context of one LoraModel."""

    def __init__(self, tuner: Any) -> None:
        self._tuner = tuner
        self._banks: dict[tuple[nn.Module, Group], Banks] = {}
        self._recent: dict[Any, Tensor] = {}
        self._captured: dict[Any, Tensor] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only version 1.0.0 pickled this, with `Banks` and with parameters that view them."""
        _Context.__init__(self, state["_tuner"])
        for owner, _ in state["_banks"]:
            for name, parameter in owner.named_parameters():
                if ".lora_" in name and parameter.is_contiguous():
                    move(parameter, parameter.detach())

    def release(self) -> None:
        for banks in self._banks.values():
            banks.release()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tuner, names = self._tuner, kwargs.get("adapter_names")
        special = tuner.training or kwargs.get("alora_offsets") is not None
        if names and isinstance(names, list | tuple) and not (special or is_compiling()):
            modules = _walk(tuner, [])
            known = {_BASE}.union(*(m.r for m in modules if isinstance(m, lora.LoraLayer)))
            if known.issuperset(names):
                beams = kwargs.get("num_beams") or 1
                if beams > 1:
                    names = [name for name in names for _ in range(beams)]
                return self._serve(modules, names)
        # PEFT has nothing to do, an error to raise, or a feature that we lack.
        return getattr(type(tuner), _CONTEXT)(tuner, *args, **kwargs)

    @contextmanager
    def _serve(self, modules: list[Any], names: Sequence[str]) -> Iterator[None]:
        plans = self._plan(modules, names)
        hook = partial(_adapter_names_pre_forward_hook, adapter_names=names)
        with ExitStack() as stack:
            for module in modules:
                if isinstance(module, lora.LoraLayer | AuxiliaryTrainingWrapper):
                    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            for owner, served in plans.items():
                owner.__dict__[PLAN] = Plan(served, next_hook_id())
                stack.callback(owner.__dict__.pop, PLAN, None)
            yield

    def _plan(self, modules: list[Any], names: Sequence[str]) -> dict[Any, dict[Group, Served]]:
        plans: dict[Any, dict[Group, Served]] = {}
        indices: dict[Any, Tensor] = {}
        lengths: dict[Any, Tensor] = {}
        wanted = set(names)
        for owner in modules:
            replacement = replacement_of(owner)
            for group in replacement.groups if replacement else ():
                bases, pairs, refused, obstacle = _survey(owner, group)
                if obstacle or not wanted.isdisjoint(refused):
                    continue
                used = []
                for bank in self._banks.setdefault((owner, group), Banks()).holding(pairs, bases):
                    if not wanted.isdisjoint(bank.slots):
                        key = (bank.a[0].device, *bank.slots)
                        if key not in indices:
                            slots = tuple(bank.slots.get(name, -1) for name in names)
                            indices[key] = self._on_device(slots, bank.a[0].device)
                        used.append((bank, indices[key]))
                add = partial(_add_adapters, used, lengths)
                plans.setdefault(owner, {})[group] = Served(len(names), bases, add)
        return plans

    def _on_device(self, slots: tuple[int, ...], device: torch.device) -> Tensor:
        """Copies from the host only for a new batch, so that a step can be captured in a graph."""
        key = (slots, device)
        indices = self._recent.pop(key, self._captured.get(key))
        if indices is None:
            indices = torch.tensor(slots, dtype=torch.int32, device=device)
        self._recent[key] = indices
        if len(self._recent) > _REMEMBERED_BATCHES:
            del self._recent[next(iter(self._recent))]
        if is_capturing(device):
            self._captured[key] = indices  # the graph will go on reading it
        return indices


def install(model: nn.Module) -> None:
    for module in _walk(model, []):
        if isinstance(module, lora.LoraModel) and hasattr(type(module), _CONTEXT):
            patch(module, _CONTEXT, module.__dict__.get(_CONTEXT) or _Context(module))


def _is_installed(module: nn.Module) -> bool:
    return isinstance(module.__dict__.get(_CONTEXT), _Context)


def uninstall(model: nn.Module) -> None:
    for tuner in filter(_is_installed, _walk(model, [])):
        tuner.__dict__.pop(_CONTEXT).release()


def report(model: nn.Module) -> tuple[dict[str, str], dict[str, str]]:
    """What is replaced and what is left, by `LAYER[ADAPTER]`."""
    surveys: dict[nn.Module, _Survey] = {}
    for tuner in filter(_is_installed, _walk(model, [])):
        for owner in _walk(tuner, []):
            replacement = replacement_of(owner)
            for group in replacement.groups if replacement else ():
                layers = (owner._modules[name] for name in group)
                surveys |= dict.fromkeys(layers, _survey(owner, group))
    elsewhere = "it is in no replaced attention or MLP of an accelerated PeftModel"
    replaced, left = {}, {}
    for path, layer in model.named_modules():
        for adapter in layer.r if isinstance(layer, lora.LoraLayer) else ():
            survey = surveys.get(layer)
            if reason := (survey.obstacle or survey.refused.get(adapter)) if survey else elsewhere:
                left[f"{path}[{adapter}]"] = reason
            else:
                replaced[f"{path}[{adapter}]"] = "LoRA"
    return replaced, left
