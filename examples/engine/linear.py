"""Linear layers. No other module knows how their weights are stored or multiplied."""

import os

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

import llm_kernels as K

from .adapter import Adapter
from .batch import Batch
from .checkpoint import Checkpoint

BATCH_INVARIANT = os.environ.get("LLM_KERNELS_BATCH_INVARIANT") == "1"
BLOCK_ROWS = 64


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch chooses a kernel, and with it the order of the sums, by the number of rows. So under
    batch invariance it always gets the same number."""
    if not BATCH_INVARIANT:
        return linear(x, weight, bias)
    blocks = (pad(rows, (0, 0, 0, BLOCK_ROWS - len(rows))) for rows in x.split(BLOCK_ROWS))
    return torch.cat([linear(block, weight, bias) for block in blocks])[: len(x)]


class Linear:
    """The checkpoint's modules that share an input, such as q, k and v, as one product."""

    def __init__(
        self, checkpoint: Checkpoint, adapters: list[Adapter], hidden: int, widths: dict[str, int]
    ) -> None:
        modules, take = widths.items(), checkpoint.take
        self.weight = torch.cat([take(f"{name}.weight", width, hidden) for name, width in modules])
        self.bias = None
        if any(f"{name}.bias" in checkpoint.tensors for name in widths):
            self.bias = torch.cat([take(f"{name}.bias", width) for name, width in modules])

        entries = [[each.take(name, hidden, width) for name, width in modules] for each in adapters]
        self.lora = None
        if any(map(any, entries)):
            sizes, dtype, device = list(widths.values()), checkpoint.dtype, checkpoint.device
            self.lora = K.stack_lora(entries, hidden, sizes, dtype=dtype, device=device)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out = multiply(x, self.weight, self.bias)
        if self.lora and batch.adapters is not None:
            K.add_lora(out, x, *self.lora, batch.adapters, seq_lens=batch.query_lens)
        return out


class Head:
    """The output layer, which may share the embedding's weight."""

    def __init__(self, checkpoint: Checkpoint, embedding: Tensor) -> None:
        tied = checkpoint.config.tied and "lm_head.weight" not in checkpoint.tensors
        self.weight = embedding if tied else checkpoint.take("lm_head.weight", *embedding.shape)

    def __call__(self, x: Tensor) -> Tensor:
        return multiply(x, self.weight)
