"""What the benchmark needs to know about an op, beyond what the op's own module declares."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from kernels_common import ALL_OPS, Op
from kernels_common._examples import Arguments, Data

TOKENS = (1, 32, 512, 8192)

Shapes = Sequence[tuple[Any, ...]]


class Workload:
    """One example of an op, whose arguments are its attributes.

    A contender is a method that makes one call: `ours`, `compiled`, or one that peers.py names.
    It leaves its answer where `result` finds it, and so does `reference`.
    """

    name: ClassVar[str]  # of the op
    fields: ClassVar[str]  # the tokens, then the options of the op's builder that a shape gives
    shapes: ClassVar[Shapes]
    odd_shapes: ClassVar[Shapes]
    fixed: ClassVar[Arguments] = {}  # its other options
    device: ClassVar[torch.device] = torch.device("cuda")
    dtype: ClassVar[torch.dtype] = torch.bfloat16
    index_type: ClassVar[torch.dtype] = torch.int32
    peer_tolerance: ClassVar[float] = 2e-2  # relative; ours is the op's own
    # The op's tolerance is for results of unit size. Smaller ones must meet the relative one too.
    small_results: ClassVar[bool] = False

    def __init__(self, shape: Sequence[Any], seed: int = 0, *, timed: bool = True) -> None:
        self.timed = timed  # or else checked
        options = self.fixed | dict(zip(self.fields.split(", ")[1:], shape[1:], strict=False))
        self.data = Data(self.device, seed, self.dtype, self.index_type)
        self.op = self.choose(shape[0], options)
        self.call = self.build(shape[0], options)
        self.adapt()
        vars(self).update(self.call)

    if TYPE_CHECKING:

        def __getattr__(self, argument: str) -> Any: ...

    @classmethod
    def resized(cls, tokens: int) -> Shapes:
        """Shapes with this many tokens, to see how the time grows."""
        return [(tokens, *cls.shapes[-1][1:])]

    def choose(self, tokens: int, options: Arguments) -> Op:
        return ALL_OPS[self.name]

    def build(self, tokens: int, options: Arguments, /) -> Arguments:
        return self.op.example(self.data, tokens, **options)

    def adapt(self) -> None:
        """Changes `call` to what every contender takes."""

    def ours(self) -> None:
        self.op.call(*self.call.values())

    def reference(self) -> None:
        self.op.reference(*self.call.values())

    def result(self) -> Sequence[Tensor]:
        outputs = (getattr(self, p.name) for p in self.op.parameters if p.written)
        return [output.float().flatten() for output in outputs if output is not None]

    def problem(self, expected: "Workload") -> str | None:
        """What is wrong with the answer that `ours` left, given the reference's."""
        problem = self.op.disagreement(self.call, expected.call)
        if self.small_results:
            return problem or self.distance(expected, self.peer_tolerance)
        return problem

    def peer_problem(self, expected: "Workload") -> str | None:
        return self.distance(expected, self.peer_tolerance)

    def distance(self, expected: "Workload", tolerance: float) -> str | None:
        for got, wanted in zip(self.result(), expected.result(), strict=True):
            error = float((got.double() - wanted.double()).norm() / wanted.double().norm())
            if not error <= tolerance:
                return f"its result is off by {error:.2g}"
        return None

    def flops(self) -> int:
        """The fewest operations on the matrix units, if they can bound the op."""
        return 0

    def moved(self) -> int:
        """The fewest bytes that a call must read and write."""
        return self.op.bytes_moved(self.call)


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under torch.compile, specialised for each shape."""
    torch._dynamo.config.recompile_limit = 1000
    return torch.compile(function, fullgraph=True, dynamic=False)
