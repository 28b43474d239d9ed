"""Gated activations, per-group fp8, and the two fused."""

from collections.abc import Callable

import torch
from torch import Tensor, float8_e4m3fn, float32
from torch.nn.functional import gelu, silu

import llm_kernels as K
from kernels_common import OPS

from .base import TOKENS, Workload, compiled, normal, output, size_of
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
    tolerance = 1e-3

    def __init__(self, tokens: int, width: int) -> None:
        self.x, self.out = normal(tokens, 2 * width), output(tokens, width)

    def result(self) -> list[Tensor]:
        return [self.out]

    def moved(self) -> int:
        return size_of(self.x, self.out)


class Silu(_Gated):
    name = "silu_and_mul"

    def ours(self) -> None:
        K.silu_and_mul(self.x, out=self.out)

    def vllm(self) -> None:
        torch.ops._C.silu_and_mul(self.out, self.x)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.silu_and_mul(self.out, self.x)

    def compiled(self) -> None:
        self.out = compiled(_gated)(silu, self.x)

    def reference(self) -> None:
        OPS[self.name].reference(self.out, self.x)


class Gelu(_Gated):
    name = "gelu_and_mul"

    def ours(self) -> None:
        K.gelu_and_mul(self.x, out=self.out)

    def vllm(self) -> None:
        torch.ops._C.gelu_and_mul(self.out, self.x)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.gelu_and_mul(self.out, self.x)

    def compiled(self) -> None:
        self.out = compiled(_gated)(gelu, self.x)

    def reference(self) -> None:
        OPS[self.name].reference(self.out, self.x, False)


class _Grouped(Workload):
    fields = "tokens, width, group"
    odd_shapes = ((7, 2880, 64), (200, 1536, 128), (3000, 8960, 128))

    parts = 1  # of the input, each as wide as the output

    def __init__(self, tokens: int, width: int, group: int) -> None:
        self.x = normal(tokens, self.parts * width)
        self.out, self.group = output(tokens, width, dtype=float8_e4m3fn), group
        self.scales = output(tokens, width // group, dtype=float32)

    def reference(self) -> None:
        OPS[self.name].reference(self.out, self.scales, self.x, self.group, _EPS, False)

    def result(self) -> list[Tensor]:
        return [self.out.float(), self.scales]

    def moved(self) -> int:
        return size_of(self.x, self.out, self.scales)


class PerGroup(_Grouped):
    name = "per_group_fp8_quant"
    shapes = tuple((tokens, 7168, 128) for tokens in TOKENS)

    def ours(self) -> None:
        _, self.scales = K.per_group_fp8_quant(self.x, self.group, out=self.out)

    def vllm(self) -> None:
        torch.ops._C.per_token_group_fp8_quant(*self._arguments(), False, False)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.sgl_per_token_group_quant_8bit_v2(*self._arguments(), False, None)

    def compiled(self) -> None:
        self.out, self.scales = compiled(_per_group)(self.x, self.group)

    def _arguments(self) -> tuple[object, ...]:
        return self.x, self.out, self.scales, self.group, _EPS, -FP8_MAX, FP8_MAX, False


class SiluFp8(_Grouped):
    name = "silu_and_mul_fp8_quant"
    shapes = tuple((tokens, 14336, 128) for tokens in TOKENS)
    # A last bit of the activation can move a code by a whole step.
    tolerance, peer_tolerance = 5e-3, 5e-2

    parts = 2

    def ours(self) -> None:
        _, self.scales = K.silu_and_mul_fp8_quant(self.x, self.group, out=self.out)

    def vllm(self) -> None:
        torch.ops._C.silu_and_mul_per_block_quant(self.out, self.x, self.scales, self.group)
