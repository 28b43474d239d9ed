"""Sets attributes on one module in such a way that its copies and pickles lack them."""

from functools import partial
from typing import Any

from torch import nn


class Patch:
    """The base of whatever we put into a module's `__dict__`."""


class Method(partial[Any], Patch):
    """A function bound to a module."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        vars(self)  # until it has a __dict__, a partial around it takes out our function

    def __reduce__(self) -> tuple[Any, ...]:
        """Another library may hold this, to wrap it. In a copy it then holds the class's method."""
        return getattr, (self.args[0], "__getstate__" if self.func is _state else "forward")


def _state(module: nn.Module) -> dict[str, Any]:
    state = type(module).__getstate__(module)
    return {name: value for name, value in state.items() if not isinstance(value, Patch)}


def patch(module: nn.Module, name: str, value: Patch) -> None:
    # copy and pickle look for __getstate__ on the instance, so the class can stay as it is.
    module.__dict__.update({name: value, "__getstate__": Method(_state, module)})


def unpatch(module: nn.Module) -> None:
    for name in [name for name, value in module.__dict__.items() if isinstance(value, Patch)]:
        del module.__dict__[name]
