"""Sigmoid and grouped routing with a correction bias, and routing fused with alignment."""

from typing import Any

import torch
from torch import Tensor, float32

import llm_kernels as K
from kernels_common import OPS

from .base import TOKENS, Workload, normal
from .moe import Align, TopkSoftmax

_SCALE = 2.5
_SIGMOID = 1  # as vLLM and the spec number the scoring functions


class _Biased(TopkSoftmax):
    tolerance = 1e-5

    def __init__(self, tokens: int, experts: int, k: int, *groups: int) -> None:
        super().__init__(tokens, experts, k)
        self.bias, self.k, self.groups = normal(experts, std=0.1, dtype=float32), k, groups

    def result(self) -> list[Tensor]:
        """By weight and by rank, since some peers give the experts in no order."""
        ranks = (self.logits.sigmoid() + self.bias).gather(1, self.ids.long())
        return [self.weights.sort().values, ranks.sort().values]


class Sigmoid(_Biased):
    name = "topk_sigmoid"
    shapes = tuple((tokens, 256, 8) for tokens in TOKENS)

    def ours(self) -> None:
        out = self.weights, self.ids
        K.topk_sigmoid(self.logits, self.k, renormalize=True, bias=self.bias, out=out)

    def vllm(self) -> None:
        torch.ops._moe_C.topk_sigmoid(
            self.weights, self.ids, self.rows, self.logits, True, self.bias, 1.0, None
        )

    def sglang(self) -> None:
        torch.ops.sgl_kernel.topk_sigmoid(self.weights, self.ids, self.logits, True, self.bias)

    def reference(self) -> None:
        OPS[self.name].reference(self.weights, self.ids, self.logits, True, self.bias, 1.0)


class Grouped(_Biased):
    name = "grouped_topk"
    fields = "tokens, experts, k, groups, kept"
    shapes = tuple((tokens, 256, 8, 8, 4) for tokens in TOKENS)
    odd_shapes = ((7, 128, 6, 8, 3), (200, 160, 6, 8, 3), (3000, 128, 8, 4, 2))

    def ours(self) -> None:
        K.grouped_topk(
            self.logits,
            self.k,
            num_groups=self.groups[0],
            kept_groups=self.groups[1],
            renormalize=True,
            bias=self.bias,
            scale=_SCALE,
            out=(self.weights, self.ids),
        )

    def vllm(self) -> None:
        self.weights, self.ids = torch.ops._moe_C.grouped_topk(
            self.logits, *self.groups, self.k, True, _SCALE, self.bias, _SIGMOID
        )

    def sglang(self) -> None:
        self.weights, self.ids = torch.ops.sgl_kernel.moe_fused_gate(
            self.logits, self.bias, *self.groups, self.k, 0, _SCALE, True
        )

    def reference(self) -> None:
        OPS[self.name].reference(
            self.weights, self.ids, self.logits, True, self.bias, _SCALE, _SIGMOID, *self.groups
        )


class Route(Workload):
    """Against each peer's two ops. With groups, the routing is DeepSeek-V3's."""

    name = "moe_route"
    fields = "tokens, experts, k, groups, kept"
    shapes = tuple(
        (tokens, *routing)
        for tokens in (1, 8, 32)
        for routing in ((8, 2), (256, 8), (256, 8, 8, 4))
    )
    odd_shapes = ((7, 60, 4), (20, 384, 8), (13, 128, 8))
    tolerance = 1e-5

    def __init__(self, tokens: int, experts: int, k: int, *groups: int) -> None:
        self.topk = (Grouped if groups else TopkSoftmax)(tokens, experts, k, *groups)
        self.align = Align(tokens, experts, k, 16)
        self.options: dict[str, Any] = {}
        if isinstance(self.topk, Grouped):
            self.options = {
                "scoring": "sigmoid",
                "num_groups": groups[0],
                "kept_groups": groups[1],
                "bias": self.topk.bias,
                "scale": _SCALE,
            }

    def ours(self) -> None:
        topk = self.topk
        out = topk.weights, topk.ids, *self.align.outputs
        K.moe_route(
            topk.logits, topk.ids.size(1), block_size=16, renormalize=True, out=out, **self.options
        )

    def vllm(self) -> None:
        self._in_turn("vllm")

    def sglang(self) -> None:
        self._in_turn("sglang")

    def reference(self) -> None:
        self._in_turn("reference")

    def result(self) -> list[Tensor]:
        """Of the alignment, only the blocks' experts: slots depend on the order of the choice."""
        return [*self.topk.result(), self.align.result()[1]]

    def moved(self) -> int:
        return self.topk.moved() + self.align.moved()

    def _in_turn(self, contender: str) -> None:
        getattr(self.topk, contender)()
        self.align.ids = self.topk.ids
        getattr(self.align, contender)()
