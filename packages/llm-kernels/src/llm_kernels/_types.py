"""Names an argument of the wrong Python type, once a call has failed: a good call pays nothing."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from torch import SymFloat, SymInt, Tensor

from kernels_common._checks import refuse

# For each annotation: its name in a message, and what torch takes for it.
_SIMPLE: dict[Any, tuple[str, tuple[type, ...]]] = {
    Tensor: ("a tensor", (Tensor,)),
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
            return f"a tuple of {len(parts)} tensors"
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


def exported(function: Callable[..., Any]) -> Callable[..., Any]:
    """A public function as llm_kernels gives it."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            signature, hints = inspect.signature(function), function.__annotations__
            given = dict(zip(signature.parameters, args, strict=False)) | kwargs
            refuse_wrong_types(function.__name__, ((n, hints.get(n), v) for n, v in given.items()))
            raise

    # torch.compile counts its recompilations by code object.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    wrapper.__module__ = "llm_kernels"
    return wrapper
