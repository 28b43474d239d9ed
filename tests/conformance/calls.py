"""A call of an op, held as data so that tests can move, guard, repeat and reroute it."""

import copy
from dataclasses import dataclass, replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from kernels_common import ALL_OPS

from .compare import bits


@dataclass(frozen=True, repr=False)
class Arg:
    """A tensor argument: its values before the call, and what the op may do with it."""

    values: torch.Tensor
    written: bool = False
    strides: str = "rows"  # "rows": the last stride must be 1; "any"; "dense": contiguous only
    around: int | None = None  # the byte to surround it with, where the default would go unseen

    def __repr__(self):
        return f"{str(self.values.dtype).removeprefix('torch.')}{list(self.values.shape)}"

    def copy_to(self, device):
        tensor = torch.empty(self.values.shape, dtype=self.values.dtype, device=device)
        bits(tensor).copy_(bits(self.values))
        return tensor


def free(values):
    """An optional input that may have any strides."""
    return None if values is None else Arg(values, strides="any")


def in_place(values):
    return None if values is None else Arg(values, written=True)


class Call:
    """`function(*args, **kwargs)`, where a bare tensor stands for an input `Arg`."""

    def __init__(self, function, /, *args, **kwargs):
        self.function = function
        leaves, self._structure = tree_flatten((args, kwargs))
        self._leaves = [Arg(leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        self.args = [leaf for leaf in self._leaves if isinstance(leaf, Arg)]

    def __str__(self):
        args, kwargs = self.bind(self.args)
        words = [*map(repr, args), *(f"{name}={value}" for name, value in kwargs.items())]
        return f"{self.function.__name__}({', '.join(words)})"

    def bind(self, tensors):
        """The positional and keyword arguments, with `tensors` in the places of `self.args`."""
        tensors = iter(tensors)
        leaves = [next(tensors) if isinstance(leaf, Arg) else leaf for leaf in self._leaves]
        return tree_unflatten(leaves, self._structure)

    def with_values(self, position, values):
        changed = copy.copy(self)
        changed.args = list(self.args)
        changed.args[position] = replace(self.args[position], values=values)
        return changed

    def tensors(self, device):
        """Fresh contiguous copies of the tensor arguments."""
        return [arg.copy_to(device) for arg in self.args]

    def written(self, tensors):
        return [tensor for arg, tensor in zip(self.args, tensors, strict=True) if arg.written]

    def __call__(self, tensors):
        """Runs on `tensors`. Returns those written to, then those that the function allocated."""
        args, kwargs = self.bind(tensors)
        returned, _ = tree_flatten(self.function(*args, **kwargs))
        given = {id(None), *map(id, tensors)}
        return self.written(tensors) + [tensor for tensor in returned if id(tensor) not in given]


class Intercept(TorchDispatchMode):
    """Hands each registered op to `handler(op, args)` instead of a backend."""

    def __init__(self, handler):
        super().__init__()
        self.handler = handler
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "llm_kernels":
            return func(*args, **(kwargs or {}))
        self.count += 1
        return self.handler(ALL_OPS[func._opname.removeprefix("checked_")], args)

    def __exit__(self, kind, *details):
        super().__exit__(kind, *details)
        assert kind or self.count, "no registered op was called"


def use_composite():
    return Intercept(lambda op, args: op.composite(*op.completed(args)))


def use_reference():
    return Intercept(lambda op, args: op.reference(*args))
