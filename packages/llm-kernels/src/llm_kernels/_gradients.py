"""Makes autograd raise where it would else give a wrong gradient: it does not see the ops.

A write raises the tensor's version, which protects whatever saved the old values. After a call in
grad mode, an error is planted in the history of each tensor that the call wrote. The error is an
op, which lets torch.compile keep it in the backward graph.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernels_common import Op

from ._schema import LIBRARY, tensors_in


def refuse_tangents(op: Op, args: Sequence[Any]) -> None:
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors_in(args)):
        raise RuntimeError(
            f"{op.public_name}: an argument has a forward-mode tangent, and llm_kernels' ops have "
            "no gradient. Detach the argument."
        )


def mark_written(tensor: Tensor) -> None:
    """Raises the version of a tensor that requires grad, unless it may be or have a view from
    split(): autograd would refuse any later use of those, even in a forward pass."""
    autograd = torch._C._autograd
    if (
        tensor._is_view()
        and autograd._get_creation_meta(tensor) == autograd.CreationMeta.MULTI_OUTPUT_NODE
    ):
        return
    storage = tensor.untyped_storage()
    other_views = torch._C._storage_Use_Count(storage._cdata) - 2 - tensor._is_view()
    if not (other_views and torch.is_grad_enabled()):  # else the hook of guard_backward must do
        torch.autograd.graph.increment_version(tensor)


def guard_backward(op: Op, args: Sequence[Any]) -> None:
    pairs = zip(op.parameters, args, strict=False)
    written = [tensor for parameter, tensor in pairs if parameter.written and tensor is not None]
    _forbid_backward(written, list(tensors_in(args)), op.public_name)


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

# Programs that the first release exported call this.
LIBRARY.define("forbid_backward(Tensor(a!)[] written, Tensor[] arguments, str name) -> ()")
LIBRARY.impl("forbid_backward", _forbid_backward, "CompositeImplicitAutograd")
