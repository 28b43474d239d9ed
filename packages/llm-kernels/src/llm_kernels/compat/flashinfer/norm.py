"""Stands in for `flashinfer.norm`, whose signatures `sgl_kernel` shares."""

from torch import Tensor, float32

from .. import _sglang_layer
from .._sglang_layer import fused_add_rmsnorm, gemma_fused_add_rmsnorm, gemma_rmsnorm
from .._vllm_fusions import fused_add_rms_norm_static_fp8_quant, rms_norm_static_fp8_quant

__all__ = [
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "rmsnorm",
    "rmsnorm_quant",
]


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """As `llm_kernels.rms_norm`. `enable_pdl=False` makes the launch a plain one."""
    if backend != "auto":
        raise NotImplementedError(f"rmsnorm: backend must be 'auto', got {backend!r}")
    return _sglang_layer.rmsnorm(input, weight, eps, out, enable_pdl)


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Writes the fp8 codes of `rmsnorm(input) / scale`. `enable_pdl` has no effect."""
    rms_norm_static_fp8_quant(out, input, weight, _as_tensor(scale, input), eps)


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """Adds `input` to `residual`, and gives `out` the `rmsnorm_quant` of the sum."""
    fused_add_rms_norm_static_fp8_quant(out, input, residual, weight, _as_tensor(scale, input), eps)


def _as_tensor(scale: float | Tensor, input: Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        return scale.to(input.device, float32)
    return input.new_full((1,), scale, dtype=float32)
