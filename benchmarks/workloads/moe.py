"""Routing tokens to experts, and summing what the experts return."""

from typing import ClassVar

import torch
from torch import Tensor, float32, int32

import llm_kernels as K
from kernels_common import OPS

from .base import TOKENS, Shapes, Workload, compiled, normal, output, size_of


def _sum_slots(x: Tensor) -> Tensor:
    return x.sum(1)


class TopkSoftmax(Workload):
    name = "topk_softmax"
    fields = "tokens, experts, k"
    shapes = tuple((tokens, *routing) for tokens in TOKENS for routing in ((8, 2), (256, 8)))
    odd_shapes: ClassVar[Shapes] = (
        (7, 60, 4),
        (200, 384, 8),
        (3000, 60, 4),
        (3000, 384, 8),
        (5000, 64, 6),
    )
    tolerance = 1e-6

    def __init__(self, tokens: int, experts: int, k: int) -> None:
        self.logits = normal(tokens, experts, dtype=float32)
        self.weights = output(tokens, k, dtype=float32)
        self.ids, self.rows = output(tokens, k, dtype=int32), output(tokens, k, dtype=int32)

    def ours(self) -> None:
        K.topk_softmax(
            self.logits, self.ids.size(1), renormalize=True, out=(self.weights, self.ids)
        )

    def vllm(self) -> None:
        torch.ops._moe_C.topk_softmax(
            self.weights, self.ids, self.rows, self.logits, True, None, None
        )

    def sglang(self) -> None:
        torch.ops.sgl_kernel.topk_softmax(self.weights, self.ids, self.logits, True, 0.0, None)

    def reference(self) -> None:
        OPS["topk_softmax"].reference(self.weights, self.ids, self.logits, True, None)

    def result(self) -> list[Tensor]:
        """The chosen logits stand for the ids, since a near tie may fall either way."""
        return [self.weights, self.logits.gather(1, self.ids.long())]

    def moved(self) -> int:
        return size_of(self.logits, self.weights, self.ids)


class Align(Workload):
    name = "moe_align_block_size"
    fields = "tokens, experts, k, block"
    shapes = tuple((*shape, 16 if shape[0] <= 32 else 64) for shape in TopkSoftmax.shapes)
    odd_shapes = ((7, 60, 4, 16), (200, 384, 8, 32), (3000, 60, 4, 64), (3000, 384, 8, 128))
    peer_tolerance = 0.0

    def __init__(self, tokens: int, experts: int, k: int, block: int) -> None:
        self.ids = normal(tokens, experts, dtype=float32).topk(k).indices.int()
        self.experts, self.block = experts, block
        # What SGLang's callers allocate, which is enough for all contenders.
        size = min(tokens * k * block, tokens * k + (experts + 1) * (block - 1))
        size += -size % 4
        self.outputs = (
            output(size, dtype=int32),
            output(-(-size // block), dtype=int32),
            output(1, dtype=int32),
        )
        self.scratch = output(experts + 2, dtype=int32)

    def ours(self) -> None:
        K.moe_align_block_size(
            self.ids, num_experts=self.experts, block_size=self.block, out=self.outputs
        )

    def vllm(self) -> None:
        torch.ops._moe_C.moe_align_block_size(
            self.ids, self.experts, self.block, *self.outputs, None
        )

    def sglang(self) -> None:
        torch.ops.sgl_kernel.moe_align_block_size(
            self.ids, self.experts + 1, self.block, *self.outputs, self.scratch, True
        )

    def reference(self) -> None:
        OPS["moe_align_block_size"].reference(
            *self.outputs, self.ids, self.experts, self.block, None
        )

    def result(self) -> list[Tensor]:
        """Each expert's tokens as a set: the peers promise no order."""
        sorted_ids, block_experts, count = self.outputs
        experts = block_experts[: int(count) // self.block].repeat_interleave(self.block)
        keys = experts.long() * (self.ids.numel() + 1) + sorted_ids[: int(count)]
        return [keys.sort().values, experts]

    def moved(self) -> int:
        return size_of(self.ids, *self.outputs)


class Sum(Workload):
    name = "moe_sum"
    fields = "tokens, k, hidden"
    shapes = tuple((tokens, 8, 7168) for tokens in TOKENS)
    odd_shapes = ((7, 4, 2880), (200, 8, 1536), (3000, 4, 2880))
    tolerance = 1e-3

    def __init__(self, tokens: int, k: int, hidden: int) -> None:
        self.x, self.out = normal(tokens, k, hidden), output(tokens, hidden)

    def ours(self) -> None:
        K.moe_sum(self.x, out=self.out)

    def vllm(self) -> None:
        torch.ops._moe_C.moe_sum(self.x, self.out)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.moe_sum_reduce(self.x, self.out, 1.0)

    def compiled(self) -> None:
        self.out = compiled(_sum_slots)(self.x)

    def reference(self) -> None:
        OPS["moe_sum"].reference(self.out, self.x, 1.0, None, None)

    def result(self) -> list[Tensor]:
        return [self.out]

    def moved(self) -> int:
        return size_of(self.x, self.out)
