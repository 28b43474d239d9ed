"""The vocabulary of argument checks. csrc/binding/tensor.h has the same one, with the same text.

Every refusal is a RuntimeError reading "OP: ARGUMENT must EXPECTATION, got WHAT CAME".

Under tracing a size may be symbolic. Conditions on sizes therefore go through `holds` and combine
with `&` and `|`: they then neither specialise a size nor fail on one that depends on data.
"""

from collections.abc import Iterable, Sequence
from typing import NoReturn

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)
EXPERT_IDS = (*INDICES, torch.uint32)
INT32_MAX = 2**31 - 1
_FLOAT32_MAX = torch.finfo(torch.float32).max


def refuse(op: str, name: str, expectation: str, got: object) -> NoReturn:
    raise RuntimeError(f"{op}: {name} must {expectation}, got {got}")


def holds(condition: bool | torch.SymBool) -> bool:
    """The truth of a condition. One that tracing cannot decide is asserted at run time."""
    if isinstance(condition, bool):
        return condition
    # Imported here as it brings in sympy, which a symbolic size has loaded already.
    from torch.fx.experimental.symbolic_shapes import expect_true

    return expect_true(condition)


def at_least(value: int, least: int) -> int:
    """`max` that leaves a symbolic size symbolic."""
    larger: int = torch.sym_max(value, least)
    return larger


def divides(parts: int, whole: int) -> bool:
    """Whether `whole` splits evenly into `parts`. Only nothing splits into no parts."""
    return (whole % at_least(parts, 1) == 0) & ((parts > 0) | (whole == 0))


def expect_range(op: str, name: str, value: int, low: int, high: int) -> None:
    if not holds((low <= value) & (value <= high)):
        refuse(op, name, f"be from {low} to {high}", value)


def expect_finite(op: str, name: str, value: float, least: float = -_FLOAT32_MAX) -> None:
    """A number is finite in fp32, and at least `least`."""
    if not least <= value <= _FLOAT32_MAX:
        bound = {-_FLOAT32_MAX: "", 0: " and not negative"}.get(least, f" and at least {least:g}")
        refuse(op, name, f"be finite{bound}", f"{value:g}")


def _listed(numbers: Iterable[int]) -> str:
    return f"[{', '.join(map(str, numbers))}]"


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Arg:
    """A tensor argument that can say what is wrong with it."""

    __slots__ = ("may_be", "name", "op", "shape", "tensor", "used", "written")

    def __init__(self, op: str, name: str, tensor: torch.Tensor, written: bool) -> None:
        if not isinstance(tensor, torch.Tensor):
            refuse(op, name, "be a tensor", None if tensor is None else type(tensor).__name__)
        if tensor.is_nested:
            refuse(op, name, "have a strided layout", "a nested tensor")
        if tensor.layout != torch.strided:
            refuse(op, name, "have a strided layout", tensor.layout)
        self.op, self.name, self.tensor, self.written = op, name, tensor, written
        self.shape: Sequence[int] = tensor.shape
        self.used: slice | None = None  # the columns that the op touches, if not all
        self.may_be: Arg | None = None  # an input that this output may be, element for element

    def refuse(self, expectation: str, got: object) -> NoReturn:
        refuse(self.op, self.name, expectation, got)

    def refuse_shape(self, expectation: str) -> NoReturn:
        self.refuse(expectation, f"shape {_listed(self.shape)}")

    def refuse_strides(self, expectation: str) -> NoReturn:
        strides = _listed(self.tensor.stride())
        self.refuse(expectation, f"shape {_listed(self.shape)} with strides {strides}")

    def expect_dtype(self, *dtypes: torch.dtype) -> None:
        if self.tensor.dtype not in dtypes:
            *others, last = map(_dtype_name, dict.fromkeys(dtypes))
            choices = f"{', '.join(others)} or {last}" if others else last
            self.refuse(f"have dtype {choices}", _dtype_name(self.tensor.dtype))

    def expect_dtype_of(self, other: "Arg") -> None:
        if self.tensor.dtype != other.tensor.dtype:
            expectation = f"have the dtype of {other.name} ({_dtype_name(other.tensor.dtype)})"
            self.refuse(expectation, _dtype_name(self.tensor.dtype))

    def expect_dims(self, least: int, most: int, pattern: str) -> None:
        if not least <= len(self.shape) <= most:
            self.refuse_shape(f"have shape {pattern}")

    def expect_shape(self, *sizes: int) -> None:
        if len(sizes) != len(self.shape) or not all(
            holds(got == size) for got, size in zip(self.shape, sizes, strict=True)
        ):
            self.refuse_shape(f"have shape {_listed(sizes)}")

    def expect_count(self, count: int, low: int, high: int, noun: str) -> None:
        if not holds((low <= count) & (count <= high)):
            self.refuse_shape(f"have from {low} to {high} {noun}")

    def expect_one_element(self) -> None:
        if not holds(self.tensor.numel() == 1):
            self.refuse_shape("have one element")

    def expect_rows(self) -> None:
        """The last dimension's elements are adjacent."""
        unit = self.tensor.stride(-1) == 1
        if unit is not True and not holds(
            unit | (self.shape[-1] <= 1) | (self.tensor.numel() == 0)
        ):
            self.refuse_strides("have a last stride of 1")

    def expect_matrix(self, rows: int, columns: int) -> None:
        self.expect_shape(rows, columns)
        self.expect_rows()

    def expect_float_rows(self) -> None:
        self.expect_dtype(*FLOATS)
        self.expect_dims(1, 4, "[..., hidden] of 1 to 4 dimensions")
        self.expect_rows()

    def expect_rows_like(self, other: "Arg", width: int) -> None:
        """It has the dtype and the outer sizes of `other`."""
        self.expect_dtype_of(other)
        self.expect_shape(*other.shape[:-1], width)
        self.expect_rows()

    def expect_entries(self, low: int, high: int | None) -> None:
        """Every index lies from `low` to `high`. Synchronises with the device."""
        values = signed(self.tensor).long()
        if high is None:
            self.refuse_first(values < low, f"be at least {low}")
        else:
            self.refuse_first((values < low) | (values > high), f"be from {low} to {high}")

    def refuse_first(self, bad: torch.Tensor, expectation: str) -> None:
        """Name the first entry that `bad` marks, if any. Synchronises with the device."""
        for place in bad.nonzero()[:1].tolist():
            value = self.tensor[tuple(place)].item()
            refuse(self.op, f"{self.name}{_listed(place)}", expectation, value)


def signed(ids: torch.Tensor) -> torch.Tensor:
    """Indices as kernels see them: uint32 is taken for int32, so that all ones means -1."""
    return ids.view(torch.int32) if ids.dtype == torch.uint32 else ids
