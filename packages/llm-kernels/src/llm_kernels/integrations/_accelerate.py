"""Switches one transformers or PEFT model to our ops, and back."""

import sys
import warnings
from collections import Counter

from torch import nn

from ._modules import Replacement, choose, forward_for, obstacle_of, replacement_of
from ._patches import patch, unpatch


class Acceleration:
    """What `accelerate` returns. It describes the model as it is now, later adapters included."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    @property
    def replaced(self) -> dict[str, str]:
        """What runs on our ops, by the name of the module, or `MODULE[ADAPTER]` for LoRA."""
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
            if replacement_of(module):
                del module.forward
            unpatch(module)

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
            if replacement := replacement_of(module):
                if obstacle := obstacle_of(module):
                    left[name] = obstacle
                else:
                    replaced[name] = replacement.what
            elif choice := choose(module):
                left[name] = choice if isinstance(choice, str) else "it is not accelerated"
        if _has_peft():
            from . import _peft

            served, unserved = _peft.report(self._model)
            return replaced | served, left | unserved
        return replaced, left


def _has_peft() -> bool:
    """No model can have PEFT's layers before PEFT is imported."""
    return sys.modules.get("peft") is not None


def accelerate(model: nn.Module) -> Acceleration:
    """Runs this model's norms, rotary, activations, experts and mixed-adapter batches on our ops.

    No other model changes. Calls in grad mode, under autocast or under `torch.compile` still run
    the model's own code, and so does whatever a hook must see. A copy or a pickle of the model is
    not accelerated. A second call does no harm. If nothing is replaced, a warning says why.

    Args:
        model: A Llama, Mistral, Ministral, Qwen2, Qwen3, Gemma 3, Phi-3, SmolLM3, Mixtral,
            Qwen3-MoE, DeepSeek-V3 or gpt-oss model of transformers, or a `PeftModel` around one.

    Returns:
        A report to print, with the dictionaries `replaced` and `left`, and the method `undo()`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    for module in model.modules():
        if isinstance(choice := replacement_of(module) or choose(module), Replacement):
            patch(module, "forward", forward_for(module, choice, parents.get(module)))
    if _has_peft():
        from . import _peft

        _peft.install(model)
    acceleration = Acceleration(model)
    replaced, left = acceleration._report()
    if not replaced:
        why = "; ".join(dict.fromkeys(left.values())) or "it has no module of a kind that we know"
        warnings.warn(f"accelerate replaced nothing in {type(model).__name__}: {why}", stacklevel=2)
    return acceleration
