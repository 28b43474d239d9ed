"""Root-mean-square normalisation, alone or after adding a residual."""

import torch
from torch import Tensor

from ._checks import Arg, expect_finite
from ._op import Op


def check_norm(input: Arg, residual: Arg | None, weight: Arg | None, eps: float) -> None:
    input.expect_float_rows()
    if residual:
        residual.expect_rows_like(input, input.shape[-1])
    if weight:
        weight.expect_dtype_of(input)
        weight.expect_shape(input.shape[-1])
        weight.expect_rows()
    expect_finite(input.op, "eps", eps, 0)


def _check_plain(out: Arg, input: Arg, weight: Arg | None, eps: float) -> None:
    check_norm(input, None, weight, eps)
    out.expect_rows_like(input, input.shape[-1])
    out.may_be = input


def _plain(out: Tensor, input: Tensor, weight: Tensor | None, eps: float) -> None:
    x = input.float()
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    out.copy_(x if weight is None else x.mul_(weight))


def _with_residual(input: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> None:
    _plain(input, residual.add_(input), weight, eps)


RMS_NORM = Op(
    "rms_norm",
    "Tensor(a!) out, Tensor input, Tensor? weight, float eps",
    check=_check_plain,
    reference=_plain,
)
ADD_RMS_NORM = Op(
    "fused_add_rms_norm",
    "Tensor(a!) input, Tensor(b!) residual, Tensor? weight, float eps",
    check=check_norm,
    reference=_with_residual,
)
