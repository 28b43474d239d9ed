"""One op of the spec: its registration, and the checks that every op shares."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from ._checks import Arg
from ._overlap import Footprint, may_overlap, may_overlap_itself

_NAMESPACE = "llm_kernels"
_LIBRARY = torch.library.Library(_NAMESPACE, "DEF")

OPS: dict[str, "Op"] = {}
"""Every op, by its registered name."""

# Runs one step of a fusion, given the op and its arguments.
Run = Callable[..., None]


class Op:
    """A registered op. It writes into tensors that it is given and returns nothing.

    Each method takes the schema's arguments by position; trailing defaults may be left out.

    Attributes:
        name: The name in torch's dispatcher.
        public_name: The function of llm_kernels that it serves, which its errors name.
        schema: The name and signature, in torch's schema language.
        overload: `torch.ops.llm_kernels.NAME.default`.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        *,
        check: Callable[..., None],
        reference: Callable[..., None],
        check_indices: Callable[..., None] | None = None,
        public_name: str | None = None,
    ) -> None:
        """Define the op. Its functions get every argument, and the checks get tensors as `Arg`."""
        self.name = name
        self.public_name = public_name or name
        self.schema = f"{name}({parameters}) -> ()"
        self._check, self._reference, self._check_indices = check, reference, check_indices

        _LIBRARY.define(self.schema, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        self.overload: torch._ops.OpOverload = getattr(getattr(torch.ops, _NAMESPACE), name).default
        torch.library.register_fake(self.overload, self.check, lib=_LIBRARY)

        arguments = self.overload._schema.arguments
        self._parameters = [(a.name, str(a.type), a.is_write) for a in arguments]
        self._defaults = tuple(a.default_value for a in arguments)
        self._required = sum(not a.has_default_value() for a in arguments)
        OPS[name] = self

    def __repr__(self) -> str:
        return f"Op({self.schema})"

    def check(self, *args: Any) -> None:
        """Raise RuntimeError for a bad call, as the C++ binding does. Reads no tensor's values."""
        self._checked(args)

    def check_indices(self, *args: Any) -> None:
        """Run `check`, then raise for the first index that kernels would skip, unless it is a -1
        that means none. Synchronises with the device."""
        named = self._checked(args)
        if self._check_indices:
            self._check_indices(*named)

    def reference(self, *args: Any) -> None:
        """Do the op in plain PyTorch, on any device, for arguments that pass `check`."""
        with torch.no_grad():
            self._reference(*map(_sliceable, self._completed(args)))

    def _completed(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self._required <= len(args) <= len(self._defaults):
            raise TypeError(f"{self.schema} was given {len(args)} arguments")
        return args + self._defaults[len(args) :]

    def _checked(self, args: tuple[Any, ...]) -> list[Any]:
        """Check a call, and return its arguments with each tensor as an `Arg`."""
        op = self.public_name
        named: list[Any] = []
        tensors: list[Arg] = []
        for (name, kind, written), value in zip(
            self._parameters, self._completed(args), strict=True
        ):
            if kind == "List[Tensor]":
                value = [Arg(op, f"{name}[{i}]", item, written) for i, item in enumerate(value)]
                tensors += value
            elif kind == "Tensor" or (kind == "Optional[Tensor]" and value is not None):
                value = Arg(op, name, value, written)
                tensors.append(value)
            named.append(value)
        _check_devices(tensors)
        self._check(*named)
        if all(_has_memory(arg.tensor) for arg in tensors):
            _check_overlaps(tensors)
        return named


class Fusion(Op):
    """An op that gives the same bits as a sequence of others.

    A backend need not implement it: llm-kernels then calls `unfused`.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        *,
        check: Callable[..., None],
        steps: Callable[..., None],
        check_indices: Callable[..., None] | None = None,
    ) -> None:
        """`steps` gets a `Run` and every argument. `check` refuses all that a step would."""
        reference = partial(steps, Op.reference)
        super().__init__(
            name, parameters, check=check, reference=reference, check_indices=check_indices
        )
        self._steps = steps
        # As an op, so that a native backend can put its binding's far quicker checks in its place.
        _LIBRARY.define(f"check_{self.schema}")
        _LIBRARY.impl(f"check_{name}", self.check, "CompositeExplicitAutograd")
        _LIBRARY.impl(f"check_{name}", torch.library.fallthrough_kernel, "Autograd")
        self._check_op = getattr(torch.ops.llm_kernels, f"check_{name}").default

    def unfused(self, *args: Any) -> None:
        """Check the call, then run each step on the backend of the tensors' device."""
        self._check_op(*args)
        self._steps(_dispatch, *self._completed(args))


def _dispatch(op: Op, *args: Any) -> None:
    op.overload(*args)


def _check_devices(args: list[Arg]) -> None:
    first_input = next((arg for arg in args if not arg.written), args[0])
    device = first_input.tensor.device
    for arg in args:
        if arg.tensor.device != device:
            arg.refuse(f"be on the device of {first_input.name} ({device})", arg.tensor.device)


def _sliceable(value: Any) -> Any:
    """An empty tensor may have strides so large that torch cannot slice it."""
    is_empty = isinstance(value, torch.Tensor) and value.numel() == 0
    return value.new_empty(value.shape) if is_empty else value


def _has_memory(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and (type(tensor) is torch.Tensor or not is_fake(tensor))


def _check_overlaps(args: list[Arg]) -> None:
    touched = [(a, _sliceable(a.tensor)[..., a.used] if a.used else a.tensor) for a in args]
    footprints = [(arg, Footprint.of(tensor)) for arg, tensor in touched if tensor.numel()]
    for output, footprint in footprints:
        if not output.written:
            continue
        if may_overlap_itself(footprint):
            output.refuse_strides("not overlap itself")
        for other, others_footprint in footprints:
            if other is output or (other is output.may_be and footprint == others_footprint):
                continue
            if may_overlap(footprint, others_footprint):
                output.refuse(f"not overlap {other.name}", "tensors that may share memory")
