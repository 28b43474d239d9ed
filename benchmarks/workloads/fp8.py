"""fp8 quantisation in its three modes."""

import torch
from torch import Tensor, float8_e4m3fn, float32

import llm_kernels as K
from kernels_common import OPS

from .base import TOKENS, Workload, compiled, normal, output, size_of

FP8_MAX = 448.0


def codes(scaled: Tensor) -> Tensor:
    return scaled.clamp(-FP8_MAX, FP8_MAX).to(float8_e4m3fn)


def _static(x: Tensor, scale: Tensor) -> Tensor:
    return codes(x.float() * (1 / scale))


def _per_tensor(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax().float().view(1) / FP8_MAX
    return _static(x, scale), scale


def _per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax(-1, keepdim=True).float() / FP8_MAX).clamp(min=1 / (FP8_MAX * 512))
    return codes(x.float() / scale), scale


class _Quantise(Workload):
    fields = "tokens, hidden"
    shapes = tuple((tokens, 4096) for tokens in TOKENS)
    odd_shapes = ((7, 2880), (200, 1536), (3000, 2880), (16384, 7168))

    def __init__(self, tokens: int, hidden: int) -> None:
        self.x, self.out = normal(tokens, hidden), output(tokens, hidden, dtype=float8_e4m3fn)
        self.scale = torch.full((1,), 0.01, device="cuda")

    def result(self) -> list[Tensor]:
        return [self.out.float(), self.scale]

    def moved(self) -> int:
        return size_of(self.x, self.out)


class Static(_Quantise):
    name = "fp8_static"

    def ours(self) -> None:
        K.scaled_fp8_quant(self.x, self.scale, out=self.out)

    def vllm(self) -> None:
        torch.ops._C.static_scaled_fp8_quant(self.out, self.x, self.scale, None)

    def compiled(self) -> None:
        self.out = compiled(_static)(self.x, self.scale)

    def reference(self) -> None:
        OPS["fp8_quant_static"].reference(self.out, self.x, self.scale)


class PerTensor(_Quantise):
    name = "fp8_per_tensor"

    def ours(self) -> None:
        self.scale = K.scaled_fp8_quant(self.x, out=self.out)[1]

    def vllm(self) -> None:
        torch.ops._C.dynamic_scaled_fp8_quant(self.out, self.x, self.scale)

    def compiled(self) -> None:
        self.out, self.scale = compiled(_per_tensor)(self.x)

    def reference(self) -> None:
        OPS["fp8_quant_per_tensor"].reference(self.out, self.scale, self.x)

    def moved(self) -> int:
        """An input that the cache cannot hold is read again once the scale is known."""
        cache: int = torch.cuda.get_device_properties().L2_cache_size
        return super().moved() + (self.x.nbytes if self.x.nbytes > cache else 0)


class PerToken(_Quantise):
    name = "fp8_per_token"

    def __init__(self, tokens: int, hidden: int) -> None:
        super().__init__(tokens, hidden)
        self.scale = output(tokens, 1, dtype=float32)

    def ours(self) -> None:
        self.scale = K.scaled_fp8_quant(self.x, per_token=True, out=self.out)[1]

    def vllm(self) -> None:
        torch.ops._C.dynamic_per_token_scaled_fp8_quant(self.out, self.x, self.scale, None)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.sgl_per_token_quant_fp8(self.x, self.out, self.scale)

    def compiled(self) -> None:
        self.out, self.scale = compiled(_per_token)(self.x)

    def reference(self) -> None:
        OPS["fp8_quant_per_token"].reference(self.out, self.scale, self.x, None)
