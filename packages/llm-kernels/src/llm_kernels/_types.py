"""Names an argument of the wrong Python type, once a call has failed: a good call pays nothing."""

from collections.abc import Callable, Iterable, Sequence
from functools import update_wrapper
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from torch import SymFloat, SymInt, Tensor

from kernels_common._checks import refuse
from kernels_common._ops.experts import ExpertLora
from kernels_common._ops.packing import PackedWeight

from ._source import define

# For each annotation: its name in a message, and what torch takes for it.
_SIMPLE: dict[Any, tuple[str, tuple[type, ...]]] = {
    Tensor: ("a tensor", (Tensor,)),
    PackedWeight: ("a PackedWeight", (PackedWeight,)),
    ExpertLora: ("an ExpertLora", (ExpertLora,)),
    int: ("an integer", (Integral, SymInt, Tensor)),
    float: ("a number", (Real, SymInt, SymFloat, Tensor)),
    bool: ("a bool", (Real, Tensor, NoneType)),
    NoneType: ("None", (NoneType,)),
}


def _lack(hint: Any, value: object) -> str | None:
    """What `value` should be, unless it is."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        lacks = [_lack(part, value) for part in parts]
        return " or ".join(map(str, lacks)) if all(lacks) else None
    if origin in (list, tuple, Sequence):
        fits = isinstance(value, (list, tuple)) and not any(_lack(parts[0], v) for v in value)
        if origin is tuple and not (fits and len(parts) == len(value)):  # type: ignore[arg-type]
            return f"a tuple of {len(parts)} {_SIMPLE[parts[0]][0].split()[-1]}s"
        return None if fits else f"a list in which each is {_SIMPLE[parts[0]][0]}"
    name, types = _SIMPLE.get(hint, ("", (object,)))
    is_numpy_bool = hint is bool and type(value).__name__ == "bool"
    return None if isinstance(value, types) or is_numpy_bool else name


def refuse_wrong_types(op: str, arguments: Iterable[tuple[str, Any, object]]) -> None:
    """Takes each argument's name, annotation and value."""
    for name, hint, value in arguments:
        if lack := _lack(hint, value):
            try:
                refuse(op, name, f"be {lack}", None if value is None else type(value).__name__)
            except RuntimeError as error:
                raise error from None  # the first error speaks of torch's internals


_WRAPPER = """
try:
    return _function({passed})
except (AttributeError, RuntimeError, TypeError, ValueError):
    _explain({given},)
    raise
"""


def exported(function: Callable[..., Any]) -> Callable[..., Any]:
    """A public function as llm_kernels gives it. A class stays as it is."""
    if isinstance(function, type):
        return function
    code, hints = function.__code__, function.__annotations__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    positional, keywords = names[: code.co_argcount], names[code.co_argcount :]

    def explain(*values: Any) -> None:
        refuse_wrong_types(
            function.__name__, zip(names, map(hints.get, names), values, strict=True)
        )

    parameters = ", ".join((*positional, "*", *keywords) if keywords else positional)
    passed = ", ".join((*positional, *(f"{name}={name}" for name in keywords)))
    body = _WRAPPER.format(passed=passed, given=", ".join(names))
    wrapper = define(function.__name__, parameters, body, _function=function, _explain=explain)
    wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    update_wrapper(wrapper, function)
    wrapper.__module__ = "llm_kernels"
    return wrapper
