"""RMS norm, alone, after a residual add, and ahead of per-token fp8."""

from typing import ClassVar

import torch
from torch import Tensor

from .base import TOKENS, Shapes, Workload, compiled


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _norm(total, weight, eps), total


class _Norm(Workload):
    fields = "tokens, hidden"
    shapes = tuple((tokens, 4096) for tokens in TOKENS)
    odd_shapes: ClassVar[Shapes] = ((7, 2880), (200, 1536), (3000, 7168))


class Norm(_Norm):
    name = "rms_norm"
    odd_shapes = (*_Norm.odd_shapes, (20000, 128))

    def vllm(self) -> None:
        torch.ops._C.rms_norm(self.out, self.input, self.weight, self.eps)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.rmsnorm(self.out, self.input, self.weight, self.eps, True)

    def compiled(self) -> None:
        self.out = compiled(_norm)(self.input, self.weight, self.eps)


class AddNorm(_Norm):
    name = "fused_add_rms_norm"

    def vllm(self) -> None:
        torch.ops._C.fused_add_rms_norm(*self.call.values())

    def sglang(self) -> None:
        torch.ops.sgl_kernel.fused_add_rmsnorm(*self.call.values(), True)

    def compiled(self) -> None:
        self.input, self.residual = compiled(_add_norm)(*self.call.values())


class AddNormFp8(_Norm):
    name = "fused_add_rms_norm_fp8_quant"
    fixed = dict(bounded=False)
    # A last bit of the norm can move a code by a whole step.
    peer_tolerance = 5e-2

    def vllm(self) -> None:
        torch.ops._C.rms_norm_dynamic_per_token_quant(
            self.out, self.input, self.weight, self.scale, self.eps, None, self.residual
        )
