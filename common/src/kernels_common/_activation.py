"""Gated activations: a function of the first half of each row, times the second half."""

import math

import torch
from torch import Tensor

from ._checks import Arg, holds
from ._op import Op


def gated_width(input: Arg) -> int:
    """Check the input, and return the width of the result."""
    input.expect_float_rows()
    if not holds(input.shape[-1] % 2 == 0):
        input.refuse_shape("have an even width")
    return input.shape[-1] // 2


def _check(out: Arg, input: Arg, *options: object) -> None:
    out.expect_rows_like(input, gated_width(input))


def _gate(input: Tensor) -> Tensor:
    return input[..., : input.shape[-1] // 2].float()


def _store(out: Tensor, activated: Tensor, input: Tensor) -> None:
    out.copy_(activated.to(out.dtype) * input[..., out.shape[-1] :])


def _silu(out: Tensor, input: Tensor) -> None:
    _store(out, torch.nn.functional.silu(_gate(input)), input)


def _gelu(out: Tensor, input: Tensor, tanh: bool) -> None:
    # torch's own GELU forms 1 + erf or 1 + tanh, which cancel in the negative tail.
    x = _gate(input)
    if tanh:
        share = torch.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    else:
        share = 0.5 * torch.erfc(x * -math.sqrt(0.5))
    _store(out, x * share, input)


SILU = Op("silu_and_mul", "Tensor(a!) out, Tensor input", check=_check, reference=_silu)
Op("gelu_and_mul", "Tensor(a!) out, Tensor input, bool tanh", check=_check, reference=_gelu)
