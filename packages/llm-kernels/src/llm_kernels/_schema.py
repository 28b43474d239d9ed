"""Finds the tensors among the arguments of a registered op."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from kernels_common import Op

# Holds every registration of this package.
LIBRARY = torch.library.Library("llm_kernels", "FRAGMENT")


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


def positions_of(op: Op, *kinds: str) -> tuple[int, ...]:
    return tuple(i for i, parameter in enumerate(op.parameters) if parameter.kind in kinds)
