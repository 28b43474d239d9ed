"""Says whether something would notice that a module was skipped, or its output overwritten."""

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from ._patches import Method


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def is_hooked(module: nn.Module) -> bool:
    """Whether a call of the module runs more than its class's `forward`, or ours."""
    own = module.__dict__
    if own["_forward_hooks"] or own["_forward_pre_hooks"]:
        return True
    return "forward" in own and type(own["forward"]) is not Method


def shows_keywords(module: Any) -> bool:
    """Whether something but the module sees the keyword arguments of its calls."""
    if module._forward_hooks_with_kwargs or module._forward_pre_hooks_with_kwargs:
        return True
    return "forward" in module.__dict__ and type(module.forward) is not Method


def next_hook_id() -> int:
    """torch numbers all hooks in one sequence, so while this stays the same none was added."""
    return RemovableHandle.next_id


def is_hooked_since(hook_id: int, root: nn.Module) -> bool:
    """Whether `root`, or a module inside it, has a hook of this number or a later one."""
    ids = (key for m in root.modules() for key in (*m._forward_hooks, *m._forward_pre_hooks))
    return any(key >= hook_id for key in ids)
