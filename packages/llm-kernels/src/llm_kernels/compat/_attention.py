"""Checks that the drop-ins for attention and the KV cache share."""

from typing import NoReturn

from torch import Tensor

from kernels_common._checks import INDICES, refuse, refuse_shape
from kernels_common._ops.fp8 import FMAX

from ._shared import expect

FP8 = tuple(FMAX)


def lack(op: str, what: str) -> NoReturn:
    raise NotImplementedError(f"{op}: {what} is not supported")


def expect_dims(op: str, name: str, tensor: Tensor | None, dims: str) -> Tensor:
    """`tensor`, which must have one dimension for each of the comma-separated `dims`."""
    if not isinstance(tensor, Tensor):
        refuse(op, name, "be a tensor", None if tensor is None else type(tensor).__name__)
    if tensor.dim() != dims.count(",") + 1:
        refuse_shape(op, name, f"[{dims}]", tensor)
    return tensor


def expect_indices(op: str, name: str, tensor: Tensor | None, length: int, beside: Tensor) -> None:
    if tensor is not None:
        expect(op, name, tensor, [length], INDICES, beside)


def count_sequences(op: str, name: str, starts: Tensor | None, beside: Tensor) -> int:
    """How many sequences these cumulative lengths describe."""
    sequences = max(len(expect_dims(op, name, starts, "sequences + 1")) - 1, 0)
    expect_indices(op, name, starts, sequences + 1, beside)
    return sequences


def expect_table(op: str, table: Tensor, rows: int | None, beside: Tensor) -> None:
    """A block table, with any number of `rows` if that is None."""
    found, width = expect_dims(op, "block_table", table, "sequences, pages").shape
    expect(op, "block_table", table, [found if rows is None else rows, width], INDICES, beside)
