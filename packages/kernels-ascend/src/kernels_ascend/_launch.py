"""How kernels are declared and launched.

A kernel is compiled once for each set of tensor dtypes and constexpr arguments, and for nothing
else: its integers are all declared `tl.int64`, and Triton may not specialise on a value or on an
address. A launch has at most one program per core, and each program loops over items of work.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Tile(NamedTuple):
    """What a core works on at once. With its temporaries it must fit the 192 KB unified buffer."""

    rows: int
    columns: int

    def needed_for(self, rows: int, columns: int) -> int:
        """How many tiles cover a matrix."""
        return tiles_in(rows, self.rows) * tiles_in(columns, self.columns)


def tiles_in(size: int, tile: int) -> int:
    return -(-size // tile)


def piece(function: Callable[..., Any]) -> Any:
    """Declares a function that kernels call."""
    return triton.jit(function)


class Kernel:
    """Declares a kernel. `kernel[programs](*args)` launches it on the current stream."""

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        variables = [each.name for each in parameters if each.annotation is not tl.constexpr]
        self._jitted = triton.jit(function, do_not_specialize=variables)

    def __getitem__(self, programs: int) -> Any:
        return self._jitted[(programs,)]


def vector_programs(items: int) -> int:
    return min(items, _properties()["num_vectorcore"])


def cube_programs(items: int) -> int:
    """For a kernel with a `tl.dot`, whose every program takes a cube core and its vector cores."""
    return min(items, _properties()["num_aicore"])


def matrix(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The arguments for rows whose elements are adjacent."""
    return tensor, tensor.stride(0)


def unused(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Stands in for a tensor that a flag tells the kernel to ignore. None would recompile it."""
    return like.new_empty(1, dtype=dtype)


def optional(vector: torch.Tensor | None, like: torch.Tensor) -> tuple[torch.Tensor, int, bool]:
    """The arguments for fp32 values or None: a tensor, its stride, and whether it is given.

    A single value has a stride of 0, and so serves any index.
    """
    if vector is None:
        return unused(like, torch.float32), 0, False
    return vector, vector.stride(0) if vector.numel() > 1 else 0, True


@cache
def _properties() -> dict[str, int]:
    """A machine's NPUs are all alike."""
    driver = triton.runtime.driver.active
    properties: dict[str, int] = driver.utils.get_device_properties(driver.get_current_device())
    return properties
