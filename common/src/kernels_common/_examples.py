"""An op's example calls, which the tests, `check`, `bench` and the benchmarks all use."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]  # by parameter name


@dataclass
class Data:
    """Makes the seeded random tensors of a call, in these types unless another is given."""

    device: torch.device
    seed: int = 0
    dtype: torch.dtype = torch.bfloat16
    index_type: torch.dtype = torch.int32
    fp8: torch.dtype = torch.float8_e4m3fn

    def __post_init__(self) -> None:
        self._generator = torch.Generator(self.device).manual_seed(self.seed)

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(shape, device=self.device).normal_(std=std, generator=self._generator)
        return values.to(dtype or self.dtype)

    def integers(self, low: int, end: int, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(shape, dtype=dtype or self.index_type, device=self.device)
        return values.random_(low, end, generator=self._generator)

    def permutation(self, count: int) -> Tensor:
        return self.normal(count, dtype=torch.float32).argsort().to(self.index_type)

    def output(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Filled with NaN or a large negative integer, which no op leaves there."""
        out = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        if out.numel():
            out.view(torch.uint8).fill_(0xFF if out.is_floating_point() else 0xA5)
        return out


@dataclass(frozen=True)
class Examples:
    """A builder of arguments, with the options to call it with.

    Attributes:
        build: Takes a `Data`, a number of tokens and options, and returns the arguments by name. It
            may return more, and so serve several ops. Its defaults give a small call with every
            optional tensor, on values at which a wrong formula shows.
        models: Options that give the shapes of a real model, by its name.
        variants: Options that give a small call on another path.
        max_tokens: Larger batches are not timed: they are not this op's job, or take a CPU long.
    """

    build: Callable[..., Arguments]
    models: Mapping[str, Arguments]
    variants: Mapping[str, Arguments] = field(default_factory=dict)
    max_tokens: int = 2**31

    @property
    def defaults(self) -> Arguments:
        options = list(inspect.signature(self.build).parameters.values())[2:]
        return {option.name: option.default for option in options}
