"""Writes the checks that an op's signature states, as Python or as C++.

Both come from the same statements, so they refuse the same calls with the same words.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ._checks import FUNCTIONS, dtype_word
from ._signature import In, Must, Parameter, Shares, Size


class Language(NamedTuple):
    statement: str
    when: str
    each: str
    end: str
    require: str
    operators: dict[str, str]


PYTHON = Language(
    statement="{}",
    when="if {}:",
    each="for i in range(len({})):",
    end="",
    require="if not holds({}): refuse(op, {}, join({}), join({}))",
    operators={},
)
CPP = Language(
    statement="{};",
    when="if ({}) {{",
    each="for (i = 0; i < len({}); ++i) {{",
    end="}",
    require="if (!({})) refuse(op, {}, {{{}}}, {{{}}});",
    operators={" & ": " && ", " | ": " || ", " // ": " / "},
)

_NAME = re.compile(r"(?<![\w.])[a-z_]\w*")
_PRODUCT = re.compile(r"\w+( \* \w+)?")


def _names_in(*expressions: str) -> set[str]:
    return {name for text in expressions for name in _NAME.findall(text)} - {*FUNCTIONS, "not"}


class Checks:
    """`lines` check a call. They assign to `sizes` and to `outer`, which the caller declares."""

    def __init__(self, parameters: list[Parameter], language: Language) -> None:
        self.lines: list[str] = []
        self.sizes = {"i"}
        self._language, self._depth = language, 0
        self._known = {"it", "i", *(p.name for p in parameters if not p.tensor)}
        self._first_list = next((p.name for p in parameters if p.kind == "Tensor[]"), "")

        # A rule runs as soon as all that it names is known, so it guards what later shapes compute.
        singles = [p for p in parameters if p.kind != "Tensor[]"]
        steps = [(p, mark) for p in singles for mark in p.marked(Must, Size, Shares)]
        tensors = sorted(parameters, key=lambda p: (p.kind == "Tensor?", p.written))
        steps += [(p, p.tensor) for p in tensors if p.tensor]
        while steps:
            step = next((step for step in steps if self._needs(*step) <= self._known), None)
            if step is None:
                unknown = sorted(self._needs(*steps[-1]) - self._known)
                raise TypeError(f"the rules of {steps[-1][0].name} name the unknown {unknown}")
            steps.remove(step)
            parameter, mark = step
            with self._block(language.when, parameter.name if parameter.kind == "Tensor?" else ""):
                if parameter.kind == "Tensor[]":
                    self._list(parameter, mark)
                else:
                    self._step(parameter.name, mark, bool(parameter.tensor))
            self._known.add(parameter.name)

    def _needs(self, parameter: Parameter, mark: In | Must | Size | Shares) -> set[str]:
        if isinstance(mark, In):
            computed = (d for d in re.split(r", | \| ", mark.shape) if not _PRODUCT.fullmatch(d))
            return _names_in(*computed, *(d for d in mark.dtypes if isinstance(d, str)))
        if isinstance(mark, Must):
            fields = re.findall(r"{(.*?)}", mark.expectation + mark.got)
            return _names_in(parameter.name, mark.condition, mark.when, *fields)
        return _names_in(parameter.name, mark.value if isinstance(mark, Size) else mark.call)

    def _step(self, it: str, mark: In | Must | Size | Shares, is_tensor: bool = True) -> None:
        if isinstance(mark, In):
            self._dtype(it, mark)
            self._shape(it, mark)
        elif isinstance(mark, Must):
            name = "it.name()" if is_tensor and not mark.name else json.dumps(mark.name or it)
            got = mark.got or ("shape {it.shape()}" if is_tensor else "{it}")
            parts = self._code(it, mark.condition), self._code(it, name)
            texts = self._text(it, mark.expectation), self._text(it, got)
            with self._block(self._language.when, self._code(it, mark.when)):
                self._add(self._language.require.format(*parts, *texts))
        elif isinstance(mark, Size):
            self._add(
                self._language.statement.format(self._code(it, f"{mark.name} = {mark.value}"))
            )
            self._known.add(mark.name)
            self.sizes |= {mark.name} - {"outer"}
        else:
            self._add(self._language.statement.format(self._code(it, mark.call)))

    def _dtype(self, it: str, tensor: In) -> None:
        values = [f"{d}.dtype()" if isinstance(d, str) else dtype_word(d) for d in tensor.dtypes]
        *others, last = [
            f"the dtype of {d} ({{{value}}})" if isinstance(d, str) else f"{{{value}}}"
            for d, value in zip(tensor.dtypes, values, strict=True)
        ]
        choices = f"{', '.join(others)} or {last}" if others else last
        noun = "" if isinstance(tensor.dtypes[0], str) else "dtype "
        condition = " | ".join(f"(it.dtype() == {value})" for value in values)
        self._step(it, Must(condition, f"have {noun}{choices}", got="{it.dtype()}"))

    def _shape(self, it: str, tensor: In) -> None:
        if tensor.shape == "*":
            return
        shapes = [shape.split(", ") for shape in tensor.shape.split(" | ")]
        expectation = "have shape " + " or ".join(map(self._shown, shapes))
        ranks = [f"it.dim() == {len(dims)}" for dims in shapes]
        if "..." in tensor.shape and "outer" in self._known:
            ranks = [f"{rank} - 1 + len(outer)" for rank in ranks]
        elif "..." in tensor.shape:
            ranks = ["({} <= it.dim()) & (it.dim() <= {})".format(*tensor.dims)]
            expectation += " of {} to {} dimensions".format(*tensor.dims)
        self._step(it, Must(" | ".join(f"({rank})" for rank in ranks), expectation))
        before = self._known
        for dims, rank in zip(shapes, ranks, strict=True):
            self._known = set(before)
            with self._block(self._language.when, self._code(it, rank) if shapes[1:] else ""):
                tests = [self._dimension(it, dims, place) for place in range(len(dims))]
                if condition := " & ".join(filter(None, tests)):
                    self._step(it, Must(condition, expectation))

    def _dimension(self, it: str, dims: list[str], place: int) -> str:
        """Gives any new name its value, and returns the test of this dimension."""
        dim, after = dims[place], len(dims) - 1 - place
        if dim == "...":
            if "outer" in self._known:
                return f"same(it.sizes({place}, {after}), outer)"
            self._step(it, Size("outer", f"it.sizes({place}, {after})"))
            return ""
        size = f"it.size({place if '...' in dims[place:] else -1 - after})"
        for name in _names_in(dim) - self._known:
            divisors = [factor for factor in dim.split(" * ") if factor != name]
            self._step(it, Size(name, " // ".join([size, *divisors])))
            return f"({size} % {divisors[0]} == 0)" if divisors else ""
        return f"({size} == {dim})"

    def _shown(self, dims: list[str]) -> str:
        """A shape for a message, with the values of all that is known."""

        def shown(dim: str) -> str:
            if dim != "..." and _names_in(dim) <= self._known:
                return f"{{{dim}}}"
            return _NAME.sub(lambda m: f"{{{m[0]}}}" if m[0] in self._known else m[0], dim)

        text = f"[{', '.join(map(shown, dims))}]"
        return text.replace("..., ", "{leading(outer)}") if "outer" in self._known else text

    def _list(self, parameter: Parameter, tensor: In) -> None:
        """All lists are as long as the first. Their first items give the sizes that all share."""
        name, first = parameter.name, self._first_list
        rule = Must("len(it) > 0", "hold at least one tensor", got="an empty list")
        if name != first:
            expectation = f"hold as many tensors as {first} ({{len({first})}})"
            rule = Must(f"len(it) == len({first})", expectation, got="{len(it)}")
        self._step(name, rule, is_tensor=False)
        self._step(name, Size("i", "0"))
        self._shape(f"{name}[i]", tensor)
        self._known.discard(tensor.each)
        with self._block(self._language.each, name):
            for mark in parameter.marked(In, Must):
                self._step(f"{name}[i]", mark)

    def _code(self, it: str, expression: str) -> str:
        for operator, replacement in self._language.operators.items():
            expression = expression.replace(operator, replacement)
        return re.sub(r"\bit\b", it, expression)

    def _text(self, it: str, message: str) -> str:
        pieces = enumerate(re.split(r"{(.*?)}", message))
        return ", ".join(self._code(it, p) if n % 2 else json.dumps(p) for n, p in pieces if p)

    def _add(self, line: str) -> None:
        self.lines.append("  " * self._depth + line)

    @contextmanager
    def _block(self, header: str, subject: str) -> Iterator[None]:
        """With no subject, the lines stand in no block."""
        if subject:
            self._add(header.format(subject))
        self._depth += bool(subject)
        yield
        self._depth -= bool(subject)
        if subject:
            self._add(self._language.end)
