"""One op: all that its module declares, and its definition in torch's dispatcher."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from typing_extensions import Required, Unpack

from . import _checks
from ._checks import Arg
from ._codegen import PYTHON, Checks
from ._examples import Arguments, Data, Examples
from ._overlap import check_overlaps
from ._signature import Values, parameters_of, schema_of
from ._tolerance import Close, difference

_LIBRARY = torch.library.Library("llm_kernels", "DEF")
# Under its default of exact strides, Inductor writes the wrong part of a tensor if it has removed
# the clone() in `op(tensor[1].clone())`. The ops take any outer strides.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)

# Sets whether this thread's kernels on the tensor's type of device may overlap their neighbours.
_LIBRARY.define("allow_early_launch(Tensor like, bool allowed) -> ()")
_LIBRARY.impl("allow_early_launch", lambda like, allowed: None, "CompositeExplicitAutograd")
_LIBRARY.impl("allow_early_launch", torch.library.fallthrough_kernel, "Autograd")

ALL_OPS: dict[str, "Op"] = {}
"""Every op, by its registered name."""

Function = Callable[..., None]
Run = Function  # runs one step of a fusion, given the op and its arguments


class Declaration(TypedDict, total=False):
    """What `op`, `composed` and `fusion` take. Only the first three are required."""

    args: Required[str]  # the struct that native kernels get, from csrc/launch
    examples: Required[Examples]
    flops: Required[str]  # an expression, as in _signature.py
    tolerance: Mapping[str, Close]  # by output; the others must have the reference's bits
    # Given a kernel's arguments and the reference's, moves the latter to an answer that is as good.
    settle: Callable[["Op", Arguments, Arguments], None]
    bytes: Callable[[Arguments], int]  # the fewest to move, unless that is each tensor once
    # For a backend with no kernel: by default the reference, which must not wait for the device.
    composite: Function | None
    public_name: str


class Op:
    """A registered op. It writes into tensors that it is given and returns nothing.

    `check`, `check_indices` and `reference` take the schema's arguments by position; trailing
    defaults may be left out. Backends may rely on those and on these attributes, and on no others.

    Attributes:
        name: The name in torch's dispatcher.
        public_name: The function of llm_kernels that it serves, which its errors name.
        schema: The name and signature, in torch's schema language.
        overload: `torch.ops.llm_kernels.NAME.default`.
    """

    def __init__(self, function: Function, declared: Declaration, skip: int = 0) -> None:
        self.name = name = function.__name__.lstrip("_")
        if name in ALL_OPS:
            raise ValueError(f"two ops are named {name}")
        self.public_name, self.args = declared.get("public_name", name), declared["args"]
        self._function, self._declared, self.examples = function, declared, declared["examples"]
        self.parameters = list(parameters_of(function, skip))
        self.composite = declared.get("composite", self.reference)
        self._signature = f"({schema_of(self.parameters)})"
        self.schema = f"{name}{self._signature} -> ()"

        self.overload = self._define(name)
        torch.library.register_fake(self.overload, self.check, lib=_LIBRARY)
        # A compiled backend with no native kernel registers these: see csrc/binding/tiers.h.
        self.quick_check = self._define(f"check_{name}")
        self.tuned = self._define(f"tuned_{name}", "bool")
        _LIBRARY.impl(self.quick_check, self.check, "CompositeExplicitAutograd")
        # How public functions run the op. llm_kernels adds checked mode and the guards of autograd.
        self.call: Function = self.overload

        arguments = self.overload._schema.arguments
        self._defaults = tuple(a.default_value for a in arguments)
        self._required = sum(not a.has_default_value() for a in arguments)
        ALL_OPS[name] = self

    def __repr__(self) -> str:
        return f"Op({self.schema})"

    def check(self, *args: Any) -> None:
        """Raise RuntimeError for a bad call, as the C++ binding does. Reads no tensor's values."""
        self._checked(args)

    def check_indices(self, *args: Any) -> None:
        """Run `check`, then raise for the first index that kernels would skip, unless it is a -1
        that means none. Synchronises with the device."""
        names = self._checked(args)
        for parameter in self.parameters:
            for values in parameter.marked(Values) if names[parameter.name] else ():
                values.check(names[parameter.name], names)

    def reference(self, *args: Any) -> None:
        """Do the op in plain PyTorch, on any device, for arguments that pass `check`."""
        with torch.no_grad():
            self._function(*map(_sliceable, self.completed(args)))

    def example(self, data: Data, tokens: int, **options: Any) -> Arguments:
        """A call's arguments, in the order of the schema."""
        built = self.examples.build(data, tokens, **options)
        return {p.name: built.get(p.name, p.default) for p in self.parameters}

    def disagreement(self, got: Arguments, want: Arguments) -> str | None:
        """How a kernel's outputs differ from the reference's by more than the op allows."""
        if settle := self._declared.get("settle"):
            settle(self, got, want)
        for name in (p.name for p in self.parameters if p.written and want[p.name] is not None):
            close = self._declared.get("tolerance", {}).get(name)
            if problem := difference(got[name], want[name], close, want):
                return f"{name}: {problem}"
        return None

    def bytes_moved(self, call: Arguments) -> int:
        if count := self._declared.get("bytes"):
            return count(call)
        given = ((p.tensor, call[p.name]) for p in self.parameters if call[p.name] is not None)
        return sum(value.nbytes * (role.reads + role.writes) for role, value in given if role)

    def flops(self, call: Arguments) -> int:
        names = self._checked(tuple(call.values()))
        return int(eval(self._declared["flops"], dict(_checks.FUNCTIONS), names))

    def _define(self, name: str, result: str = "()") -> torch._ops.OpOverload:
        _LIBRARY.define(f"{name}{self._signature} -> {result}", tags=_TAGS)
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        overload: torch._ops.OpOverload = getattr(torch.ops.llm_kernels, name).default
        return overload

    def completed(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self._required <= len(args) <= len(self._defaults):
            raise TypeError(f"{self.schema} was given {len(args)} arguments")
        return args + self._defaults[len(args) :]

    @cached_property
    def _rules(self) -> Callable[..., dict[str, Any]]:
        checks = Checks(self.parameters, PYTHON)
        body = [f"{' = '.join(checks.sizes)} = 0", *checks.lines, "return locals()"]
        header = f"def check(op, {', '.join(p.name for p in self.parameters)}):"
        dtypes = {_checks.dtype_word(d): d for d in vars(torch).values() if type(d) is torch.dtype}
        names: dict[str, Any] = vars(_checks) | _checks.FUNCTIONS | dtypes
        exec(compile("\n  ".join([header, *body]), f"<checks of {self.name}>", "exec"), names)
        rules: Callable[..., dict[str, Any]] = names["check"]
        return rules

    def _checked(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """Check a call. Returns its sizes and arguments by name, with each tensor as an `Arg`."""
        op = self.public_name
        named: list[Any] = []
        tensors: list[Arg] = []
        for each, value in zip(self.parameters, self.completed(args), strict=True):
            if each.kind == "Tensor[]":
                value = [Arg(op, f"{each.name}[{i}]", item, False) for i, item in enumerate(value)]
                tensors += value
            elif each.kind == "Tensor" or (each.kind == "Tensor?" and value is not None):
                value = Arg(op, each.name, value, each.written)
                tensors.append(value)
            named.append(value)
        _check_devices(tensors)
        names = self._rules(op, *named)
        if all(_has_memory(arg.tensor) for arg in tensors):
            check_overlaps(tensors)
        return names


class Composed(Op):
    """An op with steps that are other ops: their references in its own, else their kernels."""

    def __init__(self, steps: Function, declared: Declaration) -> None:
        super().__init__(steps, declared, skip=1)
        self._steps, self._function = steps, partial(steps, Op.reference)
        self.composite = partial(steps, lambda step, *args: step.overload(*args))


class Fusion(Composed):
    """An op that gives the same bits as a sequence of others, which are its composite."""

    def unfused(self, *args: Any) -> None:
        """Check the call, then run each step on the backend of the tensors' device."""
        self.quick_check(*args)
        assert self.composite
        self.composite(*self.completed(args))


def op(**declared: Unpack[Declaration]) -> Callable[[Function], Op]:
    """Declares an op by its reference, whose name and signature it takes."""
    return partial(Op, declared=declared)


def composed(**declared: Unpack[Declaration]) -> Callable[[Function], Composed]:
    """Declares an op by a function that gets a `Run` first: its reference and its composite."""
    return partial(Composed, declared=declared)


def fusion(**declared: Unpack[Declaration]) -> Callable[[Function], Fusion]:
    """Declares an op by its steps, which get a `Run` first. It refuses all that a step would."""
    return partial(Fusion, declared=declared)


def _check_devices(args: Sequence[Arg]) -> None:
    first_input = next((arg for arg in args if not arg.written), args[0])
    device = first_input.tensor.device
    for arg in args:
        if arg.tensor.device != device:
            arg.refuse(f"be on the device of {first_input.name()} ({device})", arg.tensor.device)


def _sliceable(value: Any) -> Any:
    """An empty tensor may have strides so large that torch cannot slice it."""
    is_empty = isinstance(value, Tensor) and value.numel() == 0
    return value.new_empty(value.shape) if is_empty else value


def _has_memory(tensor: Tensor) -> bool:
    return not tensor.is_meta and (type(tensor) is Tensor or not is_fake(tensor))
