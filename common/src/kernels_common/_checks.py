"""What the rules of a signature may use in Python. csrc/binding has the same in C++.

Every refusal is a RuntimeError reading "OP: ARGUMENT must EXPECTATION, got WHAT CAME".
"""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any, NoReturn

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)
EXPERT_IDS = (*INDICES, torch.uint32)
INT32_MAX = 2**31 - 1
FLOAT32_MAX = torch.finfo(torch.float32).max


def refuse(op: str, name: str, expectation: str, got: object) -> NoReturn:
    raise RuntimeError(f"{op}: {name} must {expectation}, got {got}")


def refuse_shape(op: str, name: str, pattern: str, tensor: Tensor) -> NoReturn:
    refuse(op, name, f"have shape {pattern}", f"shape {list(tensor.shape)}")


def holds(condition: Any) -> bool:
    """Whether a condition may be true. One on symbolic sizes is left for the op to check when it
    runs, since deciding it here would specialise the trace."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    # Imported here as it brings in sympy, which a symbolic size has loaded already.
    from torch.fx.experimental.symbolic_shapes import statically_known_false

    return not statically_known_false(condition)


def dtype_word(dtype: torch.dtype) -> str:
    """A dtype's name in an expression."""
    return "boolean" if dtype == torch.bool else join(dtype)


def join(*pieces: object) -> str:
    def shown(piece: object) -> str:
        if isinstance(piece, tuple):
            return f"[{', '.join(map(str, piece))}]"
        return f"{piece:g}" if isinstance(piece, float) else str(piece).removeprefix("torch.")

    return "".join(map(shown, pieces))


class Arg:
    """A tensor argument."""

    __slots__ = ("_name", "alias", "op", "tensor", "used", "wider", "written")

    def __init__(self, op: str, name: str, tensor: Tensor, written: bool) -> None:
        if not isinstance(tensor, Tensor):
            refuse(op, name, "be a tensor", None if tensor is None else type(tensor).__name__)
        if tensor.is_nested:
            refuse(op, name, "have a strided layout", "a nested tensor")
        if tensor.layout != torch.strided:
            refuse(op, name, "have a strided layout", tensor.layout)
        self.op, self._name, self.tensor, self.written = op, name, tensor, written
        self.used: slice | None = None
        self.alias: Arg | None = None
        self.wider: Arg | None = None

    def name(self) -> str:
        return self._name

    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def item_size(self) -> int:
        return self.tensor.itemsize

    def dim(self) -> int:
        return self.tensor.dim()

    def numel(self) -> int:
        return self.tensor.numel()

    def size(self, dim: int) -> int:
        return self.tensor.shape[dim]

    def stride(self, dim: int) -> int:
        return self.tensor.stride(dim)

    def shape(self) -> Sequence[int]:
        return self.tensor.shape

    def strides(self) -> Sequence[int]:
        return self.tensor.stride()

    def sizes(self, front: int, back: int) -> Sequence[int]:
        """The shape, less this many dimensions at either end."""
        return self.tensor.shape[front : self.dim() - back]

    def may_be(self, input: "Arg") -> None:
        """This output may be `input`, element for element."""
        self.alias = input

    def may_begin(self, wider: "Arg") -> None:
        """This output may be the first columns of another, which is written before it."""
        self.wider = wider

    def use_columns(self, first: int, count: int) -> None:
        """The op touches only these columns, so that the others may overlap anything."""
        self.used = slice(first, first + count)

    def refuse(self, expectation: str, got: object) -> NoReturn:
        refuse(self.op, self._name, expectation, got)

    def expect_entries(self, low: int, high: int | None) -> None:
        """Every index lies from `low` to `high`. Synchronises with the device."""
        values = signed(self.tensor).long()
        if high is None:
            self.refuse_first(values < low, f"be at least {low}")
        else:
            self.refuse_first((values < low) | (values > high), f"be from {low} to {high}")

    def expect_distinct(self) -> None:
        """No index of a vector comes twice, unless it is negative. Synchronises with the device."""
        ordered, order = self.tensor.sort(stable=True)
        again = (ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0)
        bad = again.new_zeros(len(order)).index_put_((order[1:],), again)
        self.refuse_first(bad, "differ from the entries before it")

    def refuse_first(self, bad: Tensor, expectation: str) -> None:
        """Name the first entry that `bad` marks, if any. Synchronises with the device."""
        for place in map(tuple, bad.nonzero()[:1].tolist()):
            refuse(self.op, join(self._name, place), expectation, self.tensor[place].item())


FUNCTIONS: dict[str, Any] = {
    "len": len,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "same": lambda a, b: reduce(and_, (x == y for x, y in zip(a, b, strict=True)), True),
    "leading": lambda sizes: "".join(f"{size}, " for size in sizes),
    "total": lambda tensors, dim: sum(tensor.size(dim) for tensor in tensors),
    # Whether `whole` splits evenly into `parts`. Only nothing splits into no parts.
    "divides": lambda parts, whole: (
        (whole % torch.sym_max(parts, 1) == 0) & ((parts > 0) | (whole == 0))
    ),
}


def signed(ids: Tensor) -> Tensor:
    """Indices as kernels see them: uint32 is taken for int32, so that all ones means -1."""
    return ids.view(torch.int32) if ids.dtype == torch.uint32 else ids
