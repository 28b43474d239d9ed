"""Gated activations: a function of the first half of each row, times the second half."""

from typing import Literal

from torch import Tensor

from . import _ops
from ._errors import refuse
from ._fp8 import group_outputs


def _half_as_wide(input: Tensor) -> Tensor:
    shape = list(input.shape)
    if shape:  # the op refuses a scalar
        shape[-1] //= 2
    return input.new_empty(shape)


def silu_and_mul(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Returns `silu(input[..., :width]) * input[..., width:]`.

    As in that expression, the activation is rounded to the dtype ahead of the product.

    Args:
        input: `[..., 2 * width]`, of 1 to 4 dimensions.
        out: `[..., width]` for the result.

    >>> silu_and_mul(torch.tensor([[0.0, 1.0, 5.0, 2.0]]))
    tensor([[0.0000, 1.4621]])
    """
    if out is None:
        out = _half_as_wide(input)
    _ops.silu_and_mul(out, input)
    return out


def gelu_and_mul(
    input: Tensor, *, approximate: Literal["none", "tanh"] = "none", out: Tensor | None = None
) -> Tensor:
    """As `silu_and_mul`, with GELU: its erf form, or with `approximate="tanh"` its tanh form.

    >>> gelu_and_mul(torch.tensor([[0.0, 1.0, 5.0, 2.0]]))
    tensor([[0.0000, 1.6827]])
    """
    if approximate not in ("none", "tanh"):
        refuse("gelu_and_mul", "approximate", "be 'none' or 'tanh'", repr(approximate))
    if out is None:
        out = _half_as_wide(input)
    _ops.gelu_and_mul(out, input, approximate == "tanh")
    return out


def silu_and_mul_fp8_quant(
    input: Tensor,
    group_size: int = 128,
    *,
    eps: float = 1e-10,
    column_major_scales: bool = False,
    power_of_two_scales: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`silu_and_mul`, then `per_group_fp8_quant`, with the same bits in one call.

    `input` is `[tokens, 2 * width]`, and `group_size` divides `width`.

    >>> input = torch.tensor([[32.0, 32.0, 1.0, -7.0]])
    >>> codes, scales = silu_and_mul_fp8_quant(input, 2)
    >>> codes.float().tolist(), scales.tolist()
    ([[64.0, -448.0]], [[0.5]])
    """
    op = "silu_and_mul_fp8_quant"
    out, scales = group_outputs(op, input, 2, group_size, column_major_scales, out)
    _ops.silu_and_mul_fp8_quant(out, scales, input, group_size, eps, power_of_two_scales)
    return out, scales
