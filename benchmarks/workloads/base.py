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

    A contender is a method that makes one call: `ours`, `vllm`, `sglang` or `compiled`. It leaves
    its answer where `result` finds it, and so does `reference`.
    """

    name: ClassVar[str]  # of the op
    fields: ClassVar[str]  # the tokens, then the options of the op's builder that a shape gives
    shapes: ClassVar[Shapes]
    odd_shapes: ClassVar[Shapes]
    fixed: ClassVar[Arguments] = {}  # its other options
    dtype: ClassVar[torch.dtype] = torch.bfloat16
    index_type: ClassVar[torch.dtype] = torch.int32
    peer_tolerance: ClassVar[float] = 2e-2  # relative; ours is the op's own

    def __init__(self, shape: Sequence[Any], seed: int = 0) -> None:
        options = self.fixed | dict(zip(self.fields.split(", ")[1:], shape[1:], strict=False))
        self.data = Data(torch.device("cuda"), seed, self.dtype, self.index_type)
        self.op = self.choose(shape[0], options)
        self.call = self.op.example(self.data, shape[0], **options)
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

    def adapt(self) -> None:
        """Changes `call` to what every contender takes."""

    def ours(self) -> None:
        self.op.call(*self.call.values())

    def reference(self) -> None:
        self.op.reference(*self.call.values())

    def result(self) -> Sequence[Tensor]:
        outputs = (getattr(self, p.name) for p in self.op.parameters if p.written)
        return [output.float().flatten() for output in outputs if output is not None]

    def moved(self) -> int:
        """The fewest bytes that a call must read and write."""
        return self.op.bytes_moved(self.call)


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under torch.compile, specialised for each shape."""
    torch._dynamo.config.recompile_limit = 1000
    return torch.compile(function, fullgraph=True, dynamic=False)
