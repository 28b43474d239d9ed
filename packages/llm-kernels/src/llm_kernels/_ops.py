"""The registered ops as every wrapper calls them, by name: all arguments given, by position."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _increment_version
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from kernels_common import ALL_OPS, Op

from . import _dispatch, _settings
from ._gradients import guard_backward, mark_written, refuse_tangents
from ._graphs import is_capturing
from ._schema import define_twin, device_of, positions_of
from ._tracing import define_traced
from ._types import refuse_wrong_types

Function = Callable[..., None]

_HINTS: dict[str, Any] = {"Tensor": Tensor, "Tensor?": Tensor | None, "Tensor[]": list[Tensor]}
_HINTS |= {"int": int, "float": float, "bool": bool}


def _bind(op: Op, overload: Any) -> Function:
    """Adds to `overload`, which is the op's or a twin's, what autograd and tracing need."""
    # Calling an overload only forwards to this, so `call` takes the place of that Python frame.
    dispatch = overload.op
    written = [i for i, parameter in enumerate(op.parameters) if parameter.written]
    singles, lists = positions_of(op, "Tensor", "Tensor?"), positions_of(op, "Tensor[]")

    def call(*args: Any, traces: bool = True) -> None:
        if is_compiling() and traces:
            traced(*args)
            return None
        if forward_ad._current_level >= 0:
            refuse_tangents(op, args)
        try:
            dispatch(*args)
        except RuntimeError:
            typed = zip(op.parameters, args, strict=False)
            refuse_wrong_types(op.public_name, ((p.name, _HINTS[p.kind], v) for p, v in typed))
            raise
        for i in written:
            tensor = args[i]
            if tensor is not None and not tensor.is_inference():
                mark_written(tensor) if tensor.requires_grad else _increment_version((tensor,))
        if is_grad_enabled():
            for i in singles:
                tensor = args[i]
                if tensor is not None and tensor.requires_grad:
                    return guard_backward(op, args)
            for i in lists:
                for tensor in args[i]:
                    if tensor.requires_grad:
                        return guard_backward(op, args)
        return None

    traced = define_traced(op, overload._opname, overload, partial(call, traces=False))
    call.__name__ = op.name
    return call


def _checked(op: Op) -> Any:
    """Checked mode's twin, which reads the indices first. As an op it stays in a compiled graph."""

    def kernel(*args: Any) -> None:
        # Reading a value needs a sync, which would spoil a graph capture.
        if not is_capturing(device_of(args)):
            op.check_indices(*args)
        op.overload(*args)

    return define_twin(op, f"checked_{op.name}", kernel)


def _serial(op: Op) -> Function:
    def kernel(*args: Any) -> None:
        torch.ops.llm_kernels.allow_early_launch(args[0], False)
        try:
            op.overload(*args)
        finally:
            torch.ops.llm_kernels.allow_early_launch(args[0], True)

    return _bind(op, define_twin(op, f"serial_{op.name}", kernel))


def without_pdl(name: str) -> Function:
    """A norm whose kernel overlaps neither the one before it nor the one after."""
    return _SERIAL[name]


for _op in ALL_OPS.values():
    _dispatch.register(_op)
    _op.call = globals()[_op.name] = _bind(_op, _checked(_op) if _settings.CHECK else _op.overload)

_SERIAL = {name: _serial(op) for name, op in ALL_OPS.items() if name.endswith("rms_norm")}

if TYPE_CHECKING:

    def __getattr__(name: str) -> Function: ...
