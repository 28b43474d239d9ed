"""Linear layers, with their adapters."""

from typing import Literal, NamedTuple

from torch import Tensor

import llm_kernels as K

from .adapter import Adapter
from .batch import Batch
from .checkpoint import Checkpoint
from .weights import Stored, Weight, read_bias, read_weight


class Product(NamedTuple):
    weight: Weight
    bias: Tensor | None = None
    input_scale: Tensor | None = None

    def __call__(
        self, x: Tensor, activation: Literal["silu"] | None = None, out: Tensor | None = None
    ) -> Tensor:
        weight, bias, scale = self
        return K.linear(x, weight, bias, input_scale=scale, activation=activation, out=out)


def read_products(checkpoint: Checkpoint, hidden: int, widths: dict[str, int]) -> list[Product]:
    """Neighbours are joined, unless they differ in format, act-order or input scale."""
    runs: list[Stored] = []
    for name, width in widths.items():
        stored = read_weight(checkpoint, name, width, hidden)
        runs.append(runs.pop().join(stored) if runs and runs[-1].can_join(stored) else stored)
    bias = read_bias(checkpoint, widths)
    biases = [None] * len(runs) if bias is None else bias.split([run.rows for run in runs])
    return [Product(run.pack(), b, run.input_scale) for run, b in zip(runs, biases, strict=True)]


class Linear:
    """The checkpoint's modules that share an input, such as q, k and v. Most are one product."""

    def __init__(
        self, checkpoint: Checkpoint, adapters: list[Adapter], hidden: int, widths: dict[str, int]
    ) -> None:
        self.products = read_products(checkpoint, hidden, widths)
        self.widths = [product.weight.shape[0] for product in self.products]

        modules = widths.items()
        entries = [[each.take(name, hidden, width) for name, width in modules] for each in adapters]
        self.lora = None
        if any(map(any, entries)):
            sizes, dtype, device = list(widths.values()), checkpoint.dtype, checkpoint.device
            self.lora = K.stack_lora(entries, hidden, sizes, dtype=dtype, device=device)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if len(self.products) == 1:
            out = self.products[0](x)
        else:
            out = x.new_empty(len(x), sum(self.widths))
            for product, columns in zip(self.products, out.split(self.widths, 1), strict=True):
                product(x, out=columns)
        if self.lora and batch.adapters is not None:
            K.add_lora(out, x, *self.lora, batch.adapters, seq_lens=batch.query_lens)
        return out

    def gated(self, x: Tensor, batch: Batch) -> Tensor:
        """`silu(gate) * up`. The product applies it, unless an adapter must add to them first."""
        if len(self.products) > 1 or (self.lora and batch.adapters is not None):
            return K.silu_and_mul(self(x, batch))
        return self.products[0](x, "silu")


def read_head(checkpoint: Checkpoint, embedding: Tensor) -> Product:
    """The output layer, which may share the embedding's weight."""
    if checkpoint.config.tied and not any(key.startswith("lm_head.") for key in checkpoint.tensors):
        return Product(embedding)
    return read_products(checkpoint, embedding.shape[1], {"lm_head": len(embedding)})[0]
