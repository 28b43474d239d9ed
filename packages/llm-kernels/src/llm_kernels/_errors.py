"""Refusals of arguments that a wrapper reads itself, in the words of the ops' own checks."""

from typing import NoReturn

from torch import Tensor

from kernels_common._checks import refuse

__all__ = ["refuse", "refuse_shape"]


def refuse_shape(op: str, argument: str, pattern: str, tensor: Tensor) -> NoReturn:
    refuse(op, argument, f"have shape {pattern}", f"shape {list(tensor.shape)}")
