"""Conversions that both drop-in modules make."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernels_common._checks import refuse_shape
from kernels_common._ops.fp8 import FMAX


def fp32_bias(bias: Tensor | None) -> Tensor | None:
    """A 16-bit bias costs a launch here. Any other wrong dtype is left for the op to refuse."""
    if bias is not None and bias.dtype in (torch.float16, torch.bfloat16):
        return bias.float()
    return bias


def expect_fp8(op: str, argument: str, dtype: torch.dtype) -> None:
    if dtype not in FMAX:
        raise NotImplementedError(f"{op}: {argument} of {dtype} is not implemented")


def quantise_groups(
    name: str,
    op: Callable[..., None],
    codes: Tensor,
    scales: Tensor,
    input: Tensor,
    *options: object,
) -> None:
    """Runs a per-group op, which takes matrices, on tensors with further outer dimensions."""
    if input.dim() <= 2:
        op(codes, scales, input, *options)
        return
    for argument, tensor in (("the codes", codes), ("the scales", scales)):
        if tensor.shape[:-1] != input.shape[:-1]:
            refuse_shape(name, argument, f"{list(input.shape[:-1])} but for the last size", tensor)
    if codes.is_contiguous() and scales.is_contiguous():
        op(codes.flatten(0, -2), scales.flatten(0, -2), input.flatten(0, -2), *options)
    else:
        for i in range(input.shape[0]):
            quantise_groups(name, op, codes[i], scales[i], input[i], *options)
