"""Stands in for `flashinfer.activation`. `enable_pdl=False` makes a launch a plain one."""

from collections.abc import Callable

from torch import Tensor

from .._layer import gate, ops_for, product_shape

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]


def silu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """As `llm_kernels.silu_and_mul`."""
    return _gated("silu_and_mul", ops_for(enable_pdl).silu_and_mul, input, out)


def gelu_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """As `llm_kernels.gelu_and_mul`."""
    return _gated("gelu_and_mul", ops_for(enable_pdl).gelu_and_mul, input, out, False)


def gelu_tanh_and_mul(
    input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """As `llm_kernels.gelu_and_mul` with `approximate="tanh"`."""
    return _gated("gelu_tanh_and_mul", ops_for(enable_pdl).gelu_and_mul, input, out, True)


def _gated(
    name: str, op: Callable[..., None], input: Tensor, out: Tensor | None, *options: bool
) -> Tensor:
    if out is None:
        out = input.new_empty(product_shape(input))
    gate(name, op, out, input, *options)
    return out
