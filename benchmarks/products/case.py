"""What a case is: the same inputs for every contender, and their answer in fp64."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .weights import Random, Weight, weight

Contenders = dict[str, Callable[[], Tensor]]


class Key(NamedTuple):
    op: str
    format: str
    sizes: tuple[int, ...]
    kind: str  # "standard" for the cases behind the headline figures, else what sets it apart
    tokens: int

    def __str__(self) -> str:
        sizes = "x".join(map(str, self.sizes))
        return f"{self.op} {self.format} {self.kind} tokens={self.tokens} {sizes}"


class Case:
    """One set of inputs.

    A contender makes one call and returns the result. A library that can do the work in several
    ways has a contender "library/way" for each, and the fastest counts.
    """

    device: ClassVar[torch.device] = torch.device("cuda")
    separated: ClassVar[bool] = True  # by a plain kernel between the timed calls

    def __init__(self, key: Key, seed: int = 0, *, timed: bool = True) -> None:
        self.key, self.seed, self.timed = key, seed, timed  # or else checked
        self.random = Random(self.device, seed)
        self.is_fp8 = key.format.startswith("fp8")
        self.build(key.tokens, *key.sizes)

    def weight_seed(self) -> int:
        return self.seed

    def weight(self, *shape: int) -> Weight:
        return weight(self.key.format, self.device, self.weight_seed(), *shape)

    def build(self, tokens: int, *sizes: int) -> None:
        raise NotImplementedError

    def contenders(self) -> Contenders:
        raise NotImplementedError

    def exact(self) -> Tensor:
        """In fp64, with nothing rounded or quantised on the way."""
        raise NotImplementedError

    def tolerance(self) -> float:
        """The relative error past which a result is wrong. Quantising an input to fp8 adds 3%."""
        return 0.1 if self.is_fp8 else 0.02

    def moved(self) -> int:
        """The fewest bytes that a call must read and write."""
        raise NotImplementedError

    def flops(self) -> int:
        raise NotImplementedError
