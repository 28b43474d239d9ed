"""RMS norm, alone, after a residual add, and ahead of per-token fp8."""

from typing import ClassVar

import torch
from torch import Tensor, float8_e4m3fn, float32

import llm_kernels as K
from kernels_common import OPS

from .base import TOKENS, Shapes, Workload, compiled, normal, output, size_of

_EPS = 1e-6


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + _EPS).rsqrt() * weight).to(x.dtype)


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _norm(total, weight), total


class _Norm(Workload):
    fields = "tokens, hidden"
    shapes = tuple((tokens, 4096) for tokens in TOKENS)
    odd_shapes: ClassVar[Shapes] = ((7, 2880), (200, 1536), (3000, 7168))
    tolerance = 1e-3

    def __init__(self, tokens: int, hidden: int) -> None:
        self.x, self.weight = normal(tokens, hidden), normal(hidden, std=0.1) + 1


class Norm(_Norm):
    name = "rms_norm"
    odd_shapes = (*_Norm.odd_shapes, (20000, 128))

    def __init__(self, tokens: int, hidden: int) -> None:
        super().__init__(tokens, hidden)
        self.out = output(tokens, hidden)

    def ours(self) -> None:
        K.rms_norm(self.x, self.weight, _EPS, out=self.out)

    def vllm(self) -> None:
        torch.ops._C.rms_norm(self.out, self.x, self.weight, _EPS)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.rmsnorm(self.out, self.x, self.weight, _EPS, True)

    def compiled(self) -> None:
        self.out = compiled(_norm)(self.x, self.weight)

    def reference(self) -> None:
        OPS["rms_norm"].reference(self.out, self.x, self.weight, _EPS)

    def result(self) -> list[Tensor]:
        return [self.out]

    def moved(self) -> int:
        return size_of(self.x, self.weight, self.out)


class AddNorm(_Norm):
    name = "fused_add_rms_norm"

    def __init__(self, tokens: int, hidden: int) -> None:
        super().__init__(tokens, hidden)
        self.arguments = self.x, normal(tokens, hidden), self.weight
        self.outputs = self.arguments[:2]

    def ours(self) -> None:
        K.fused_add_rms_norm(*self.arguments, _EPS)

    def vllm(self) -> None:
        torch.ops._C.fused_add_rms_norm(*self.arguments, _EPS)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.fused_add_rmsnorm(*self.arguments, _EPS, True)

    def compiled(self) -> None:
        self.outputs = compiled(_add_norm)(*self.arguments)

    def reference(self) -> None:
        OPS["fused_add_rms_norm"].reference(*self.arguments, _EPS)

    def result(self) -> tuple[Tensor, Tensor]:
        return self.outputs

    def moved(self) -> int:
        return size_of(*self.arguments, *self.outputs)


class AddNormFp8(_Norm):
    name = "fused_add_rms_norm_fp8_quant"
    # A last bit of the norm can move a code by a whole step.
    tolerance, peer_tolerance = 5e-3, 5e-2

    def __init__(self, tokens: int, hidden: int) -> None:
        super().__init__(tokens, hidden)
        self.residual = normal(tokens, hidden)
        self.out = output(tokens, hidden, dtype=float8_e4m3fn)
        self.scale = output(tokens, 1, dtype=float32)

    def ours(self) -> None:
        _, self.scale = K.fused_add_rms_norm_fp8_quant(
            self.x, self.residual, self.weight, _EPS, out=self.out
        )

    def vllm(self) -> None:
        torch.ops._C.rms_norm_dynamic_per_token_quant(
            self.out, self.x, self.weight, self.scale, _EPS, None, self.residual
        )

    def reference(self) -> None:
        OPS[self.name].reference(
            self.out, self.scale, self.x, self.residual, self.weight, _EPS, None
        )

    def result(self) -> list[Tensor]:
        return [self.out.float(), self.scale, self.residual]

    def moved(self) -> int:
        return size_of(self.x, self.residual, self.residual, self.weight, self.out)
