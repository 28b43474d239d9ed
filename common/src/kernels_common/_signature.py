"""How an op's signature states its rules, each in the `Annotated` metadata of a parameter.

An expression is text that means the same in Python and in C++. It may name the op's parameters,
the sizes that their shapes introduce, and `it` for the parameter that it stands on. It has
arithmetic with `//`, comparisons, `&` and `|` between parenthesised comparisons, and the functions
and tensor methods of _checks.py. In a message, `{...}` holds an expression.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

import torch

from ._checks import FLOAT32_MAX, FLOATS, Arg

Dtype = torch.dtype | str  # a string names the parameter whose dtype is meant


@dataclass(frozen=True)
class In:
    """A tensor that the op reads.

    Attributes:
        shape: Such as "tokens, 2 * width". A new name takes its value from the first tensor that
            has it: inputs come before outputs, and optional tensors last. `|` separates shapes of
            different ranks, `...` stands for outer dimensions, and "*" for any shape.
        dtype: One, or a tuple to choose from.
        strides: With "rows", the last stride must be 1.
        dims: The fewest and the most dimensions of the first tensor that has a `...`.
        each: In a list of tensors, the size in which the items may differ.
    """

    shape: str
    dtype: Dtype | tuple[Dtype, ...] = FLOATS
    strides: Literal["rows", "any"] = "rows"
    dims: tuple[int, int] = (1, 4)
    each: str = ""
    reads: ClassVar[bool] = True
    writes: ClassVar[bool] = False

    @property
    def dtypes(self) -> tuple[Dtype, ...]:
        return self.dtype if isinstance(self.dtype, tuple) else (self.dtype,)


class Out(In):
    """A tensor that the op overwrites."""

    reads, writes = False, True


class InOut(In):
    """A tensor that the op updates."""

    writes = True


@dataclass(frozen=True)
class Must:
    """Unless `condition` holds, the call is refused: "NAME must `expectation`, got `got`".

    By default NAME is the parameter's, and `got` its shape or value. `when` limits the rule to
    calls that have, or do `not` have, an optional tensor, or to a number of dimensions.
    """

    condition: str
    expectation: str
    when: str = ""
    got: str = ""
    name: str = ""


@dataclass(frozen=True)
class Size:
    """Names the value of an expression."""

    name: str
    value: str


@dataclass(frozen=True)
class Shares:
    """Lets an output share memory, by a call of `may_be`, `may_begin` or `use_columns` on `it`."""

    call: str


@dataclass(frozen=True)
class Values:
    """What checked mode demands of an index tensor. `check` gets it, and the sizes by name.

    With `distinct`, the result is not specified for an index in range that comes twice.
    """

    check: Callable[[Arg, dict[str, Any]], None]
    distinct: bool = False


def within(low: int | str, high: int | str, size: str = "it", name: str = "") -> Must:
    """Bounds an integer parameter, or a size that the public function takes as `name`."""
    condition = f"({low} <= {size}) & ({size} <= {high})"
    return Must(condition, f"be from {{{low}}} to {{{high}}}", got=f"{{{size}}}", name=name)


def limit(size: str, low: int | str, high: int | str) -> Must:
    """Bounds one of a tensor's sizes."""
    span = f"from {{{low}}} to {{{high}}}"
    expectation = f"have {span} {size}" if size.endswith("s") else f"have a {size} {span}"
    return Must(within(low, high, size).condition, expectation)


def finite(low: float = -FLOAT32_MAX) -> Must:
    """A number is finite in fp32, and at least `low`."""
    bound = {-FLOAT32_MAX: "", 0: " and not negative"}.get(low, f" and at least {low:g}")
    return Must(f"({low!r} <= it) & (it <= {FLOAT32_MAX!r})", f"be finite{bound}")


def entries(low: int, end: str = "", when: str = "") -> Values:
    """Indices start at `low`. They lie below the size `end`, if the tensor `when` is there."""
    return Values(
        lambda arg, sizes: arg.expect_entries(
            low, sizes[end] - 1 if end and sizes.get(when, True) else None
        )
    )


ONE_ELEMENT = Must("it.numel() == 1", "have one element")
_ROWS = Must(
    "(it.stride(-1) == 1) | (it.size(-1) <= 1) | (it.numel() == 0)",
    "have a last stride of 1",
    got="shape {it.shape()} with strides {it.strides()}",
)
Scale = Annotated[float, finite()]


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Literal["Tensor", "Tensor?", "Tensor[]", "int", "float", "bool"]
    default: Any
    marks: tuple[Any, ...]

    @property
    def tensor(self) -> In | None:
        return next(iter(self.marked(In)), None)

    @property
    def written(self) -> bool:
        return self.tensor is not None and self.tensor.writes

    @property
    def distinct(self) -> bool:
        return any(values.distinct for values in self.marked(Values))

    def marked(self, *kinds: type) -> list[Any]:
        return [mark for mark in self.marks if isinstance(mark, kinds)]


_KINDS: dict[Any, Any] = {torch.Tensor: "Tensor", list[torch.Tensor]: "Tensor[]"}


def parameters_of(function: Callable[..., None], skip: int = 0) -> Iterator[Parameter]:
    for found in list(inspect.signature(function).parameters.values())[skip:]:
        hint, marks = found.annotation, []
        if optional := type(None) in get_args(hint):
            hint = get_args(hint)[0]
        if get_origin(hint) is Annotated:
            hint, *marks = get_args(hint)
        marks = [one for mark in marks for one in (mark if type(mark) is tuple else [mark])]
        if any(isinstance(mark, In) and mark.strides == "rows" for mark in marks):
            marks.append(_ROWS)
        kind = _KINDS.get(hint, hint.__name__) + "?" * optional
        yield Parameter(found.name, kind, found.default, tuple(marks))


def schema_of(parameters: list[Parameter]) -> str:
    """The parameters in torch's schema language."""
    aliases, parts = iter("abcdefghijklmnopqrstuvwxyz"), []
    for each in parameters:
        kind = (
            each.kind.replace("Tensor", f"Tensor({next(aliases)}!)") if each.written else each.kind
        )
        default = "" if each.default is inspect.Parameter.empty else f"={each.default}"
        parts.append(f"{kind} {each.name}{default}")
    return ", ".join(parts)
