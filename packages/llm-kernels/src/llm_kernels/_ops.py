"""The registered ops as every wrapper calls them, by name: all arguments given, by position."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kernels_common import ALL_OPS, Op

from . import _dispatch, _settings
from ._gradients import guard_backward, mark_written, refuse_tangents
from ._graphs import is_capturing
from ._schema import define_twin, device_of
from ._source import define
from ._tracing import define_traced
from ._types import refuse_wrong_types

Function = Callable[..., None]

_HINTS: dict[str, Any] = {"Tensor": Tensor, "Tensor?": Tensor | None, "Tensor[]": list[Tensor]}
_HINTS |= {"int": int, "float": float, "bool": bool}


_CALL = """
if (is_dynamo_compiling() or compiler._is_compiling_flag) and traces:
    traced({args})
    return
if forward_ad._current_level >= 0:
    refuse_tangents(op, ({args},))
try:
    dispatch({args})
except RuntimeError:
    explain({args})
    raise
{marks}
if is_grad_enabled() and ({any_requires_grad}):
    guard_backward(op, ({args},))
"""
_MARK = """
if {0} is not None and not {0}.is_inference():
    mark_written({0}) if {0}.requires_grad else increment_version(({0},))
"""
_REQUIRES_GRAD = {
    "Tensor": "{0}.requires_grad",
    "Tensor?": "{0} is not None and {0}.requires_grad",
    "Tensor[]": "any_requires_grad(*{0})",
}
_HELPERS = dict(
    any_requires_grad=torch._C._any_requires_grad,
    compiler=torch.compiler,
    forward_ad=torch.autograd.forward_ad,
    guard_backward=guard_backward,
    increment_version=torch._C._increment_version,
    is_dynamo_compiling=torch.compiler.is_dynamo_compiling,
    is_grad_enabled=torch.is_grad_enabled,
    mark_written=mark_written,
    refuse_tangents=refuse_tangents,
)


def _bind(op: Op, overload: Any) -> Function:
    """Adds to `overload`, which is the op's or a twin's, what autograd and tracing need."""

    def explain(*args: Any) -> None:
        typed = zip(op.parameters, args, strict=True)
        refuse_wrong_types(op.public_name, ((p.name, _HINTS[p.kind], v) for p, v in typed))

    def eager(*args: Any) -> None:
        call(*args, False)

    named = {f"{p.name}_": p for p in op.parameters}  # apart from the body's own names
    args = ", ".join(named)
    body = _CALL.format(
        args=args,
        marks="".join(_MARK.format(name) for name, p in named.items() if p.written),
        any_requires_grad=" or ".join(
            _REQUIRES_GRAD[p.kind].format(name) for name, p in named.items() if "Tensor" in p.kind
        ),
    )
    traced = define_traced(op, overload._opname, overload, eager)
    # Calling an overload only forwards to its `op`, so `call` takes the place of that Python frame.
    own = dict(op=op, dispatch=overload.op, traced=traced, explain=explain)
    call = define(op.name, f"{args}, traces=True", body, **own, **_HELPERS)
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


for _op in ALL_OPS.values():
    _dispatch.register(_op)
    _op.call = globals()[_op.name] = _bind(_op, _checked(_op) if _settings.CHECK else _op.overload)

# The ops behind a drop-in's `enable_pdl`, as kernels that overlap neither of their neighbours.
_SWITCHED = "rms_norm", "_and_mul", "fp8_quant_static"
WITHOUT_PDL = SimpleNamespace(
    **{name: _serial(op) for name, op in ALL_OPS.items() if name.endswith(_SWITCHED)}
)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Function: ...
