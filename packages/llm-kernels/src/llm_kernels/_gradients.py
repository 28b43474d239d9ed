"""Makes a backward pass through an op's result raise, where it would else lose a gradient.

Autograd does not see the registered ops. So after a call in grad mode, `forbid_backward` plants an
error in the history of each tensor that the call wrote. Both it and the error are ops, which lets
torch.compile trace the first without raising, and keep the second in the backward graph.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ._schema import LIBRARY


def _raise(gradient: Tensor, name: str) -> Tensor:
    raise RuntimeError(
        f"{name}: a backward pass reached a tensor that this op wrote, and llm_kernels' ops have "
        "no gradient. Detach the result, or call the op under torch.no_grad()."
    )


@cache
def _hook_for(name: str) -> Callable[[Tensor | None], Tensor | None]:
    return lambda gradient: None if gradient is None else _no_gradient(gradient, name)


class _Depend(torch.autograd.Function):
    """Gives `written` a history that leads to `sources`, without touching its values."""

    @staticmethod
    def forward(context: Any, written: Tensor, name: str, *sources: Tensor) -> Tensor:
        context.mark_dirty(written)
        context.op_name = name
        context.sources = [(source.shape, source.dtype) for source in sources]
        return written

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Every gradient derives from the error, or a compiler would drop it as dead code.
        error = _no_gradient(gradient, context.op_name).float().sum()
        return None, None, *(error.to(dtype).expand(shape) for shape, dtype in context.sources)


def _forbid_backward(written: list[Tensor], arguments: list[Tensor], name: str) -> None:
    sources = [tensor for tensor in arguments if tensor.requires_grad]
    if not sources:
        return
    for tensor in written:
        if tensor.requires_grad:
            _add_hook(tensor, name)
        elif tensor.is_floating_point():
            _add_history(tensor, name, sources)


def _add_hook(tensor: Tensor, name: str) -> None:
    """Autograd refuses to rewrite the history of a leaf, or of a view from split(): hook it."""
    hook = _hook_for(name)
    for target in (tensor, tensor._base):
        if target is None or not target.requires_grad:
            continue
        if hook not in (target._backward_hooks or {}).values():
            target.register_hook(hook)


def _add_history(tensor: Tensor, name: str, sources: list[Tensor]) -> None:
    try:
        _Depend.apply(tensor, name, *sources)  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        warnings.warn(
            f"{name}: an argument requires grad, but no gradient will reach it, and autograd "
            f"cannot track the output to say so in the backward pass: {error}",
            RuntimeWarning,
            stacklevel=1,
        )


LIBRARY.define("no_gradient(Tensor gradient, str name) -> Tensor")
LIBRARY.impl("no_gradient", _raise, "CompositeExplicitAutograd")
LIBRARY.impl("no_gradient", lambda gradient, name: torch.empty_like(gradient), "Meta")
_no_gradient = torch.ops.llm_kernels.no_gradient.default

LIBRARY.define("forbid_backward(Tensor(a!)[] written, Tensor[] arguments, str name) -> ()")
LIBRARY.impl("forbid_backward", _forbid_backward, "CompositeImplicitAutograd")
forbid_backward = torch.ops.llm_kernels.forbid_backward.default
