"""Gated activations, per-group fp8, and the two fused."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from .base import TOKENS, Workload, compiled
from .fp8 import FP8_MAX, codes

_EPS = 1e-10


def _gated(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return activation(gate) * up


def _per_group(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(1, (-1, group))
    scales = groups.abs().amax(-1).clamp(min=_EPS) / FP8_MAX
    return codes(groups / scales[..., None]).flatten(1), scales


class _Gated(Workload):
    fields = "tokens, width"
    shapes = tuple((tokens, 14336) for tokens in TOKENS)
    odd_shapes = ((7, 2880), (200, 1536), (3000, 8960))


class Silu(_Gated):
    name = "silu_and_mul"

    def vllm(self) -> None:
        torch.ops._C.silu_and_mul(self.out, self.input)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.silu_and_mul(self.out, self.input)

    def compiled(self) -> None:
        self.out = compiled(_gated)(silu, self.input)


class Gelu(_Gated):
    name = "gelu_and_mul"

    def vllm(self) -> None:
        torch.ops._C.gelu_and_mul(self.out, self.input)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.gelu_and_mul(self.out, self.input)

    def compiled(self) -> None:
        self.out = compiled(_gated)(gelu, self.input)


class _Grouped(Workload):
    fields = "tokens, hidden, group_size"
    fixed = dict(eps=_EPS)
    odd_shapes = ((7, 2880, 64), (200, 1536, 128), (3000, 8960, 128))


class PerGroup(_Grouped):
    name = "per_group_fp8_quant"
    shapes = tuple((tokens, 7168, 128) for tokens in TOKENS)

    def vllm(self) -> None:
        torch.ops._C.per_token_group_fp8_quant(*self._arguments(), False, False)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.sgl_per_token_group_quant_8bit_v2(*self._arguments(), False, None)

    def compiled(self) -> None:
        self.out, self.scales = compiled(_per_group)(self.input, self.group_size)

    def _arguments(self) -> tuple[object, ...]:
        return self.input, self.out, self.scales, self.group_size, _EPS, -FP8_MAX, FP8_MAX, False


class SiluFp8(_Grouped):
    name = "silu_and_mul_fp8_quant"
    shapes = tuple((tokens, 14336, 128) for tokens in TOKENS)
    # A last bit of the activation can move a code by a whole step.
    peer_tolerance = 5e-2

    def vllm(self) -> None:
        torch.ops._C.silu_and_mul_per_block_quant(
            self.out, self.input, self.scales, self.group_size
        )
