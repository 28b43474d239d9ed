"""The registered ops as every wrapper calls them: all arguments given, by position."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from kernels_common import ALL_OPS, Op

from . import _checked, _dispatch, _settings
from ._gradients import forbid_backward
from ._schema import positions_of, tensors_in


def _bind(op: Op) -> Callable[..., None]:
    overload = _checked.define_twin(op) if _settings.CHECK else op.overload
    # Calling an overload only forwards to this, so `call` takes the place of that Python frame.
    dispatch = overload.op
    name, written = op.public_name, [i for i, p in enumerate(op.parameters) if p.written]
    singles = positions_of(op, "Tensor", "Tensor?")
    lists = positions_of(op, "Tensor[]")

    def guard(args: tuple[Any, ...]) -> None:
        outputs = [args[i] for i in written if args[i] is not None]
        forbid_backward(outputs, list(tensors_in(args)), name)

    def call(*args: Any) -> None:
        if is_dynamo_compiling():
            overload(*args)
            # Dynamo does not learn that an earlier guard made a tensor require grad.
            if is_grad_enabled():
                guard(args)
            return None
        dispatch(*args)
        if is_grad_enabled():
            for i in singles:
                tensor = args[i]
                if tensor is not None and tensor.requires_grad:
                    return guard(args)
            for i in lists:
                for tensor in args[i]:
                    if tensor.requires_grad:
                        return guard(args)
        return None

    call.__name__ = op.name
    return call


for _op in ALL_OPS.values():
    _dispatch.register(_op)
    _op.call = globals()[_op.name] = _bind(_op)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., None]: ...
