"""fp8 quantisation in its three modes."""

import torch
from torch import Tensor, float8_e4m3fn

from .base import TOKENS, Workload, compiled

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


class Static(_Quantise):
    name = "fp8_quant_static"
    fixed = dict(blocks=0)

    def vllm(self) -> None:
        torch.ops._C.static_scaled_fp8_quant(self.out, self.input, self.scale, None)

    def compiled(self) -> None:
        self.out = compiled(_static)(self.input, self.scale)


class PerTensor(_Quantise):
    name = "fp8_quant_per_tensor"

    def vllm(self) -> None:
        torch.ops._C.dynamic_scaled_fp8_quant(self.out, self.input, self.scale)

    def compiled(self) -> None:
        self.out, self.scale = compiled(_per_tensor)(self.input)

    def moved(self) -> int:
        """An input that the cache cannot hold is read again once the scale is known."""
        cache: int = torch.cuda.get_device_properties().L2_cache_size
        return super().moved() + (self.input.nbytes if self.input.nbytes > cache else 0)


class PerToken(_Quantise):
    name = "fp8_quant_per_token"
    fixed = dict(bounded=False)

    def vllm(self) -> None:
        torch.ops._C.dynamic_per_token_scaled_fp8_quant(self.out, self.input, self.scale, None)

    def sglang(self) -> None:
        torch.ops.sgl_kernel.sgl_per_token_quant_fp8(self.input, self.out, self.scale)

    def compiled(self) -> None:
        self.out, self.scale = compiled(_per_token)(self.input)
