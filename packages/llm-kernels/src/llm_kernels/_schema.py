"""Finds the tensors among an op's arguments, and defines other ops that take the same."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from kernels_common import Op

# Holds every registration of this package.
LIBRARY = torch.library.Library("llm_kernels", "FRAGMENT")


def define_twin(op: Op, name: str, kernel: Callable[..., None], decomposes: bool = False) -> Any:
    """Unless it decomposes, the twin stays in a trace as the op would."""
    LIBRARY.define(name + op.schema.removeprefix(op.name), tags=op.overload.tags)
    LIBRARY.impl(name, kernel, f"Composite{'Implicit' if decomposes else 'Explicit'}Autograd")
    if not decomposes:
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"llm_kernels::{name}", op.check, lib=LIBRARY)
    return getattr(torch.ops.llm_kernels, name).default


def tensors_in(args: Iterable[Any]) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, (list, tuple)):
            yield from tensors_in(arg)


def device_of(args: Iterable[Any]) -> torch.device:
    """The device that torch dispatches a call to, where any other wins over the CPU."""
    devices = (tensor.device for tensor in tensors_in(args))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
