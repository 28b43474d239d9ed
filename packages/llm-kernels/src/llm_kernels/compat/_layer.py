"""Norms and gated activations on tensors of any rank."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kernels_common._checks import FLOATS

from .. import _ops
from ._shared import as_rows, expect_output, write_back

# The most dimensions that the ops take.
MAX_DIMS = 4


def ops_for(enable_pdl: bool | None) -> Any:
    """The argument `ops` below: `_ops`, or what stands in for it with plain launches."""
    return _ops if enable_pdl is None or enable_pdl else _ops.WITHOUT_PDL


def norm(
    ops: Any, out: Tensor, input: Tensor, weight: Tensor | None, eps: float, offset: float
) -> None:
    if input.dim() > MAX_DIMS:
        expect_output("rms_norm", "out", out, input.shape, FLOATS, input)
        rows = as_rows(out)
        norm(ops, rows, as_rows(input), weight, eps, offset)
        write_back(out, rows)
    elif offset or (weight is not None and weight.dtype != input.dtype):
        ops.offset_rms_norm(out, input, weight, eps, offset)
    else:
        ops.rms_norm(out, input, weight, eps)


def add_norm(
    ops: Any, input: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float
) -> None:
    if input.dim() > MAX_DIMS:
        for name, tensor in (("input", input), ("residual", residual)):
            expect_output("fused_add_rms_norm", name, tensor, input.shape, FLOATS, input)
        rows, sums = as_rows(input), as_rows(residual)
        add_norm(ops, rows, sums, weight, eps, offset)
        write_back(input, rows)
        write_back(residual, sums)
    elif offset or (weight is not None and weight.dtype != input.dtype):
        ops.offset_add_rms_norm(input, residual, weight, eps, offset)
    else:
        ops.fused_add_rms_norm(input, residual, weight, eps)


def product_shape(input: Tensor) -> list[int]:
    shape = list(input.shape)
    if shape:  # the op refuses a scalar
        shape[-1] //= 2
    return shape


def gate(name: str, op: Callable[..., None], out: Tensor, input: Tensor, *options: bool) -> None:
    if input.dim() > MAX_DIMS:
        gate_rows(name, op, out, input, *options)
    else:
        op(out, input, *options)


def gate_rows(
    name: str, op: Callable[..., None], out: Tensor, input: Tensor, *options: bool
) -> None:
    expect_output(name, "out", out, product_shape(input), FLOATS, input)
    rows = as_rows(out)
    op(rows, as_rows(input), *options)
    write_back(out, rows)
