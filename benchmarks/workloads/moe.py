"""Routing tokens to experts, and summing what the experts return."""

from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor, float32, int32

from kernels_common import Op
from kernels_common._examples import Arguments

from .base import TOKENS, Shapes, Workload, compiled


class _Topk(Workload):
    fields = "tokens, experts, k"
    odd_shapes: ClassVar[Shapes] = (
        (7, 60, 4),
        (200, 384, 8),
        (3000, 60, 4),
        (3000, 384, 8),
        (5000, 64, 6),
    )
    fixed = dict(extras=False)
    dtype = float32
    ids: Tensor

    @cached_property
    def rows(self) -> Tensor:
        return torch.empty_like(self.ids)

    def result(self) -> list[Tensor]:
        """By weight and by rank, since near ties may fall either way and some peers do not sort."""
        ranks = self.logits if self.bias is None else self.logits.sigmoid() + self.bias
        return [self.weights.sort().values, ranks.gather(1, self.ids.long()).sort().values]

    def vllm_softmax(self) -> None:
        torch.ops._moe_C.topk_softmax(
            self.weights, self.ids, self.rows, self.logits, True, None, None
        )

    def sglang_softmax(self) -> None:
        torch.ops.sgl_kernel.topk_softmax(self.weights, self.ids, self.logits, True, 0.0, None)

    def vllm_grouped(self) -> None:
        choice = self.num_groups, self.kept_groups, self.ids.size(1)
        self.weights, self.ids = torch.ops._moe_C.grouped_topk(
            self.logits, *choice, True, self.scale, self.bias, 1
        )

    def sglang_grouped(self) -> None:
        choice = self.num_groups, self.kept_groups, self.ids.size(1)
        self.weights, self.ids = torch.ops.sgl_kernel.moe_fused_gate(
            self.logits, self.bias, *choice, 0, self.scale, True
        )


class TopkSoftmax(_Topk):
    name = "topk_softmax"
    shapes = tuple((tokens, *routing) for tokens in TOKENS for routing in ((8, 2), (256, 8)))
    fixed = dict(extras=False, biased=False)
    vllm, sglang = _Topk.vllm_softmax, _Topk.sglang_softmax


class Sigmoid(_Topk):
    name = "topk_sigmoid"
    shapes = tuple((tokens, 256, 8) for tokens in TOKENS)

    def adapt(self) -> None:
        self.call["scale"] = 1.0

    def vllm(self) -> None:
        torch.ops._moe_C.topk_sigmoid(
            self.weights, self.ids, self.rows, self.logits, True, self.bias, 1.0, None
        )

    def sglang(self) -> None:
        torch.ops.sgl_kernel.topk_sigmoid(self.weights, self.ids, self.logits, True, self.bias)


class Grouped(_Topk):
    name = "grouped_topk"
    fields = "tokens, experts, k, num_groups, kept_groups"
    shapes = tuple((tokens, 256, 8, 8, 4) for tokens in TOKENS)
    odd_shapes = ((7, 128, 6, 8, 3), (200, 160, 6, 8, 3), (3000, 128, 8, 4, 2))
    vllm, sglang = _Topk.vllm_grouped, _Topk.sglang_grouped


class _Aligning(Workload):
    def make_room(self, ids: Tensor, experts: int) -> None:
        """Gives the lists the lengths that SGLang's callers do, which are enough for all."""
        n, block, self.experts = ids.numel(), self.call["block_size"], experts
        size = min(n * block, n + (experts + 1) * (block - 1))
        size += -size % 4
        for name, length in dict(sorted_ids=size, block_experts=-(-size // block)).items():
            self.call[name] = self.data.output(length, dtype=int32)
        self.lists = [self.call[name] for name in ("sorted_ids", "block_experts", "padded_count")]
        self.scratch = self.data.output(experts + 2, dtype=int32)

    def vllm_align(self, ids: Tensor) -> None:
        torch.ops._moe_C.moe_align_block_size(ids, self.experts, self.block_size, *self.lists, None)

    def sglang_align(self, ids: Tensor) -> None:
        sizes = self.experts + 1, self.block_size
        torch.ops.sgl_kernel.moe_align_block_size(ids, *sizes, *self.lists, self.scratch, True)

    def slot_experts(self) -> Tensor:
        used: Tensor = self.block_experts[: int(self.padded_count) // self.block_size]
        return used.repeat_interleave(self.block_size)


class Align(_Aligning):
    name = "moe_align_block_size"
    fields = "tokens, experts, k, block_size"
    shapes = tuple((*shape, 16 if shape[0] <= 32 else 64) for shape in TopkSoftmax.shapes)
    odd_shapes = ((7, 60, 4, 16), (200, 384, 8, 32), (3000, 60, 4, 64), (3000, 384, 8, 128))
    fixed = dict(mapped=False)
    peer_tolerance = 0.0

    def adapt(self) -> None:
        self.make_room(self.call["topk_ids"], self.call["num_experts"])

    def vllm(self) -> None:
        self.vllm_align(self.topk_ids)

    def sglang(self) -> None:
        self.sglang_align(self.topk_ids)

    def result(self) -> list[Tensor]:
        """Each expert's tokens as a set: the peers promise no order."""
        experts = self.slot_experts()
        keys = experts.long() * (self.topk_ids.numel() + 1) + self.sorted_ids[: len(experts)]
        return [keys.sort().values, experts]


class Route(_Topk, _Aligning):
    """Against each peer's two ops. With groups, the routing is DeepSeek-V3's."""

    name = "moe_route"
    fields = Grouped.fields
    shapes = tuple(
        (tokens, *routing)
        for tokens in (1, 8, 32)
        for routing in ((8, 2), (256, 8), (256, 8, 8, 4))
    )
    odd_shapes = ((7, 60, 4), (20, 384, 8), (13, 128, 8))

    def choose(self, tokens: int, options: Arguments) -> Op:
        if "num_groups" not in options:
            options |= dict(num_groups=1, kept_groups=1, scoring="softmax", biased=False)
        return super().choose(tokens, options)

    def adapt(self) -> None:
        self.make_room(self.call["ids"], self.call["logits"].size(1))
        if self.call["bias"] is None:
            self.call["scale"] = 1.0

    def vllm(self) -> None:
        (self.vllm_softmax if self.bias is None else self.vllm_grouped)()
        self.vllm_align(self.ids)

    def sglang(self) -> None:
        (self.sglang_softmax if self.bias is None else self.sglang_grouped)()
        self.sglang_align(self.ids)

    def result(self) -> list[Tensor]:
        """Of the alignment, only the blocks' experts: slots depend on the order of the choice."""
        return [*super().result(), self.slot_experts()]


def _sum_slots(x: Tensor) -> Tensor:
    return x.sum(1)


class Sum(Workload):
    name = "moe_sum"
    fields = "tokens, k, hidden"
    shapes = tuple((tokens, 8, 7168) for tokens in TOKENS)
    odd_shapes = ((7, 4, 2880), (200, 8, 1536), (3000, 4, 2880))
    fixed = dict(experts=0)

    def adapt(self) -> None:
        self.call["scale"] = 1.0

    def vllm(self) -> None:
        torch.ops._moe_C.moe_sum(self.input, self.out)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.moe_sum_reduce(self.input, self.out, 1.0)

    def compiled(self) -> None:
        self.out = compiled(_sum_slots)(self.input)
