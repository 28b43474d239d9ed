"""What the benchmark needs to know about an op."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

TOKENS = (1, 32, 512, 8192)

Shapes = Sequence[tuple[Any, ...]]


class Workload(ABC):
    """One set of random inputs for one shape, with its output buffers.

    A contender is a method that makes one call: `ours`, `vllm`, `sglang` or `compiled`. It leaves
    its answer where `result` finds it, and so does `reference`.
    """

    name: ClassVar[str]
    fields: ClassVar[str]  # what the numbers of a shape mean; the first sets the plot's x
    shapes: ClassVar[Shapes]
    odd_shapes: ClassVar[Shapes]
    # The relative error that our result may have. Peers round differently, and get more.
    tolerance: ClassVar[float] = 0.0
    peer_tolerance: ClassVar[float] = 2e-2

    @classmethod
    def resized(cls, tokens: int) -> Shapes:
        """Shapes with this many tokens, to see how the time grows."""
        return [(tokens, *cls.shapes[-1][1:])]

    @abstractmethod
    def __init__(self, *shape: Any) -> None: ...

    @abstractmethod
    def ours(self) -> None: ...

    @abstractmethod
    def reference(self) -> None: ...

    @abstractmethod
    def result(self) -> Sequence[Tensor]: ...

    @abstractmethod
    def moved(self) -> int:
        """The fewest bytes that a call must read and write."""


def normal(*shape: int, std: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda").normal_(std=std)


def integers(high: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.randint(high, shape, dtype=dtype, device="cuda")


def output(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Filled with bytes that spoil the result if a call leaves them there."""
    buffer = torch.empty(shape, dtype=dtype, device="cuda")
    buffer.view(torch.uint8).fill_(0x7E)
    return buffer


def size_of(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under torch.compile, specialised for each shape."""
    torch._dynamo.config.recompile_limit = 1000
    return torch.compile(function, fullgraph=True, dynamic=False)
