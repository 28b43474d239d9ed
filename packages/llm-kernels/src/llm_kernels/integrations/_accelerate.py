"""Switches one transformers or PEFT model to our ops, and back."""

import sys
import warnings
from collections import Counter

from torch import nn

from ._replacements import (
    Replacement,
    attentions_of,
    choose,
    is_quantised,
    obstacle_of,
    replace,
    replacement_of,
    restore,
)


class Acceleration:
    """What `accelerate` returns. It describes the model as it is now, later adapters included."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    @property
    def replaced(self) -> dict[str, str]:
        """What runs on our ops, by module name, `MODULE[attention]` or `MODULE[ADAPTER]`."""
        return self._report()[0]

    @property
    def left(self) -> dict[str, str]:
        """Why each other norm, attention, MLP, set of experts and LoRA layer runs its own code."""
        return self._report()[1]

    def undo(self) -> None:
        """Gives the model its own code back."""
        if _has_peft():
            from . import _peft

            _peft.uninstall(self._model)
        for module in self._model.modules():
            restore(module)

    def __repr__(self) -> str:
        replaced, left = self._report()
        counts = [f"{count} x {what}" for what, count in Counter(replaced.values()).items()]
        lines = [f"Replaced: {', '.join(counts) or 'nothing'}"]
        for reason, count in Counter(left.values()).items():
            first = next(name for name in left if left[name] == reason)
            lines.append(f"Left {first}{f' and {count - 1} more' * (count > 1)}: {reason}")
        return "\n".join(lines)

    def _report(self) -> tuple[dict[str, str], dict[str, str]]:
        replaced, left = {}, {}
        for name, module in self._model.named_modules():
            if scheme := _unknown_scheme(module):
                left[f"{name}[quantization]"] = f"its layers are in {scheme}, not in AWQ or fp8"
            if replacement := replacement_of(module):
                if obstacle := obstacle_of(module):
                    left[name] = obstacle
                else:
                    replaced[name] = replacement.what
            elif choice := choose(module):
                left[name] = choice if isinstance(choice, str) else "it is not accelerated"
        names = {module: name for name, module in self._model.named_modules()}
        for module, obstacle in (each for model in names for each in attentions_of(model)):
            (left if obstacle else replaced)[f"{names[module]}[attention]"] = (
                obstacle or "attention"
            )
        if _has_peft():
            from . import _peft

            served, unserved = _peft.report(self._model)
            return replaced | served, left | unserved
        return replaced, left


def _unknown_scheme(module: nn.Module) -> str | None:
    """The `quant_method` that transformers loaded this model with, unless we serve it."""
    method = vars(module).get("quantization_method")
    method = getattr(method, "value", method)
    return None if method in ("awq", "fp8") else method


def _has_peft() -> bool:
    """No model can have PEFT's layers before PEFT is imported."""
    return sys.modules.get("peft") is not None


def _quantised_reasons(model: nn.Module, left: dict[str, str]) -> str:
    names = {name for name, module in model.named_modules() if is_quantised(module)}
    reasons = (why for name, why in left.items() if name in names or "[quantization]" in name)
    return "; ".join(dict.fromkeys(reasons))


def accelerate(model: nn.Module) -> Acceleration:
    """Runs this model's layers and mixed-adapter batches on our ops.

    That covers norms, rotary, attention, activations, experts, and AWQ and fp8 linear layers.
    No other model changes. Calls in grad mode, under autocast or under `torch.compile` still run
    the model's own code, and so does whatever a hook must see. A copy or a pickle of the model is
    not accelerated. A second call does no harm. A warning says why if nothing is replaced, or if
    quantised layers are not.

    Args:
        model: A Llama, Mistral, Ministral, Ministral 3, Qwen2, Qwen3, Gemma 2, Gemma 3, Phi-3,
            SmolLM3, Mixtral, Qwen3-MoE, DeepSeek-V3 or gpt-oss model of transformers, or a
            `PeftModel` around one.

    Returns:
        A report to print, with the dictionaries `replaced` and `left`, and the method `undo()`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    for module in model.modules():
        if isinstance(choice := replacement_of(module) or choose(module), Replacement):
            replace(module, choice, parents.get(module))
    if _has_peft():
        from . import _peft

        _peft.install(model)
    acceleration = Acceleration(model)
    replaced, left = acceleration._report()
    if not replaced:
        why = "; ".join(dict.fromkeys(left.values())) or "it has no module of a kind that we know"
        warnings.warn(f"accelerate replaced nothing in {type(model).__name__}: {why}", stacklevel=2)
    elif reasons := _quantised_reasons(model, left):
        warnings.warn(f"accelerate left quantised layers as they are: {reasons}", stacklevel=2)
    return acceleration
