"""Stands in for `flashinfer.activation`. `enable_pdl` has no effect here."""

from torch import Tensor

from .. import _sglang_layer

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """As `llm_kernels.silu_and_mul`."""
    return _sglang_layer.silu_and_mul(input, out)


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """As `llm_kernels.gelu_and_mul`."""
    return _sglang_layer.gelu_and_mul(input, out)


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """As `llm_kernels.gelu_and_mul` with `approximate="tanh"`."""
    return _sglang_layer.gelu_tanh_and_mul(input, out)
