"""Gated activations: a function of the first half of each row, times the second half."""

import math
from typing import Annotated, Literal

import torch
from torch import Tensor

from .._checks import refuse
from .._examples import Arguments, Data, Examples
from .._op import Run, fusion, op
from .._signature import In, Out
from .._tolerance import Close
from . import fp8
from .fp8 import group_outputs

__all__ = ["gelu_and_mul", "silu_and_mul", "silu_and_mul_fp8_quant"]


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
    _silu_and_mul.call(out, input)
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
    _gelu_and_mul.call(out, input, approximate == "tanh")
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
    _silu_and_mul_fp8_quant.call(out, scales, input, group_size, eps, power_of_two_scales)
    return out, scales


def _example(data: Data, tokens: int, width: int = 256, tanh: bool = False) -> Arguments:
    input = data.normal(tokens, 2 * width, std=2.0)
    return dict(out=data.output(tokens, width), input=input, tanh=tanh)


def _fp8_example(
    data: Data, tokens: int, hidden: int = 1024, group_size: int = 128, eps: float = 9.0
) -> Arguments:
    input = data.normal(tokens, 2 * hidden, std=2.0)
    return fp8.grouped_example(data, tokens, hidden, group_size, eps) | dict(input=input)


Halves = Annotated[Tensor, In("..., 2 * width")]
Product = Annotated[Tensor, Out("..., width", "input")]
_TWO_ROUNDINGS = {"out": Close(ulps=2)}


def _gate(input: Tensor) -> Tensor:
    return input[..., : input.shape[-1] // 2].float()


def _store(out: Tensor, activated: Tensor, input: Tensor) -> None:
    out.copy_(activated.to(out.dtype) * input[..., out.shape[-1] :])


@op(
    args="GatedArgs",
    examples=Examples(_example, {"Llama-3-8B": dict(width=14336)}),
    flops="5 * out.numel()",
    tolerance=_TWO_ROUNDINGS,
)
def _silu_and_mul(out: Product, input: Halves) -> None:
    _store(out, torch.nn.functional.silu(_gate(input)), input)


@op(
    args="GatedArgs",
    examples=Examples(
        _example, {"Gemma-2-9B": dict(width=14336, tanh=True)}, {"tanh": dict(tanh=True)}
    ),
    flops="10 * out.numel()",
    tolerance=_TWO_ROUNDINGS,
)
def _gelu_and_mul(out: Product, input: Halves, tanh: bool) -> None:
    # torch's own GELU forms 1 + erf or 1 + tanh, which cancel in the negative tail.
    x = _gate(input)
    if tanh:
        share = torch.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    else:
        share = 0.5 * torch.erfc(x * -math.sqrt(0.5))
    _store(out, x * share, input)


@fusion(
    args="SiluFp8Args",
    examples=Examples(_fp8_example, {"DeepSeek-V3": dict(hidden=18432, eps=1e-10)}),
    flops="7 * out.numel()",
    tolerance={"out": fp8.NEAR_CODES, "scales": Close(ulps=2, atol=1e-7, of="input")},
)
def _silu_and_mul_fp8_quant(
    run: Run,
    out: fp8.Codes,
    scales: fp8.GroupScales,
    input: Annotated[Tensor, In("tokens, 2 * hidden")],
    group_size: fp8.GroupSize,
    eps: fp8.GroupEps,
    power_of_two: bool,
) -> None:
    gated = input.new_empty(out.shape)
    run(_silu_and_mul, gated, input)
    run(fp8._per_group_fp8_quant, out, scales, gated, group_size, eps, power_of_two)
