"""The ops' examples as the command runs them."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kernels_common import ALL_OPS, Op
from kernels_common._examples import Arguments, Data
from kernels_common._ops.fp8 import device_format
from kernels_common._tolerance import bits

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Case:
    op: Op
    name: str  # of a model or a variant
    tokens: int
    options: Arguments

    def __str__(self) -> str:
        return f"{self.name}, {self.tokens} tokens"

    def arguments(self, device: torch.device, made_on: torch.device | None = None) -> Arguments:
        """The same values in new tensors each time, in the fp8 format of `device`."""
        data = Data(made_on or device, fp8=device_format(device))
        return self.op.example(data, self.tokens, **self.options)

    def fault(self, device: torch.device, reference_on: torch.device = _CPU) -> str | None:
        """How the backend's result differs from the reference's, or the error that it raises.

        On an untried device, torch's own kernels would be as much in doubt as ours. So by default
        the data is made, and the reference runs, on the CPU.
        """

        def moved(tensor: Tensor) -> Tensor:
            source = bits(tensor)
            copy = torch.empty_strided(
                source.shape, source.stride(), dtype=source.dtype, device=device
            )
            return copy.copy_(source).view(tensor.dtype)

        try:
            want = self.arguments(device, made_on=reference_on)
            got = tree_map_only(Tensor, moved, want)
            self.op.overload(*got.values())
            self.op.reference(*want.values())
            return self.op.disagreement(got, want)
        except Exception as error:
            return f"{type(error).__name__}: {error}"


def model_cases(op: Op, token_counts: Sequence[int]) -> Iterator[Case]:
    for model, options in op.examples.models.items():
        yield from (
            Case(op, model, n, options) for n in token_counts if n <= op.examples.max_tokens
        )


def small_cases(op: Op, tokens: int) -> Iterator[Case]:
    for name, options in {"every option": {}, **op.examples.variants}.items():
        yield Case(op, name, tokens, options)


def add_op_argument(parser: argparse.ArgumentParser) -> None:
    names = sorted({name for op in ALL_OPS.values() for name in (op.name, op.public_name)})
    text = f"run only this function or op; may be repeated. One of: {', '.join(names)}"
    parser.add_argument("--op", action="append", choices=names, metavar="OP", help=text)


def chosen_ops(options: argparse.Namespace) -> list[Op]:
    wanted = set(options.op or ALL_OPS)
    return [op for op in ALL_OPS.values() if wanted & {op.name, op.public_name}]
