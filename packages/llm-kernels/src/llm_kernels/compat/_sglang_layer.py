"""SGLang's norms and activations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, contiguous_format, empty_like
from torch.compiler import is_dynamo_compiling

from kernels_common._checks import FLOATS, INDICES, refuse, refuse_shape

from .. import _ops
from ._layer import MAX_DIMS, add_norm, gate, norm, ops_for, product_shape
from ._shared import expect, expect_output, write_rows


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: Any = 1e-6,
    out: Any = None,
    enable_pdl: bool | None = None,
    *,
    cast_x_before_out_mul: bool = False,
) -> Tensor:
    """As `llm_kernels.rms_norm`. `enable_pdl=False` makes the launch a plain one.

    By position it also takes SGLang's own order `(input, weight, out, eps)`, in which an `out` of
    None stands for `input`. `cast_x_before_out_mul` rounds before the weight's product.
    """
    if type(eps) is not float and (eps is None or (isinstance(eps, Tensor) and eps.dim())):
        eps, out = 1e-6 if out is None else out, input if eps is None else eps
    if out is None:
        out = empty_like(input, memory_format=contiguous_format)
    if cast_x_before_out_mul:
        expect("rmsnorm", "weight", weight, input.shape[-1:], FLOATS, input)
        norm(ops_for(enable_pdl), out, input, None, eps, 0.0)
        out.mul_(weight)
    else:
        norm(ops_for(enable_pdl), out, input, weight, eps, 0.0)
    return out  # type: ignore[no-any-return]


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """`rmsnorm` with the factor `1 + weight`."""
    if out is None:
        out = empty_like(input, memory_format=contiguous_format)
    norm(ops_for(enable_pdl), out, input, weight, eps, 1.0)
    return out


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
    *,
    cast_x_before_out_mul: bool = False,
) -> None:
    """As `llm_kernels.fused_add_rms_norm`. `enable_pdl=False` makes the launch a plain one.

    `cast_x_before_out_mul` normalises the unrounded sum, and rounds before the weight's product.
    """
    ops = ops_for(enable_pdl)
    if not cast_x_before_out_mul:
        if not is_dynamo_compiling():
            try:
                ops.fused_add_rms_norm(input, residual, weight, eps)
                return
            except RuntimeError:
                if input.dim() <= MAX_DIMS and (weight is None or weight.dtype == input.dtype):
                    raise
        add_norm(ops, input, residual, weight, eps, 0.0)
        return
    expect("fused_add_rmsnorm", "residual", residual, input.shape, [input.dtype], input)
    expect("fused_add_rmsnorm", "weight", weight, input.shape[-1:], FLOATS, input)
    total = (input.float() + residual).contiguous()
    norm(ops, total, total, None, eps, 0.0)
    add_norm(ops, input, residual, weight, eps, 0.0)  # checks the rest, and stores the sum
    input.copy_(total.to(input.dtype) * weight)


def gemma_fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """`fused_add_rmsnorm` with the factor `1 + weight`."""
    ops = ops_for(enable_pdl)
    add_norm(ops, input, residual, weight, eps, 1.0)


def _activation(name: str, op_name: str, *options: bool) -> Callable[..., Tensor]:
    def activation(
        input: Tensor,
        out: Tensor | None = None,
        expert_ids: Tensor | None = None,
        expert_step: int = 1,
        *,
        sorted_token_ids: Tensor | None = None,
        num_tokens_post_padded: Tensor | None = None,
        num_valid_tokens: int = 0,
    ) -> Tensor:
        """As `llm_kernels.silu_and_mul` or `gelu_and_mul`.

        Row `t` of `out` is left alone if `expert_ids[t // expert_step]` is -1, or if the two lists
        of alignment are given and make it padding.
        """
        op = getattr(_ops, op_name)
        if out is None:
            out = input.new_empty(product_shape(input))
        if expert_ids is not None:
            expect_output(name, "out", out, product_shape(input), [input.dtype], input)
            lists = sorted_token_ids, num_tokens_post_padded, num_valid_tokens
            live = _routed_rows(name, input, expert_ids, expert_step, *lists)
            write_rows(out, activation(input), live)
        else:
            gate(name, op, out, input, *options)
        return out

    activation.__name__ = activation.__qualname__ = name
    return activation


def _routed_rows(
    op: str,
    input: Tensor,
    expert_ids: Tensor,
    step: int,
    sorted_ids: Tensor | None,
    padded_count: Any,
    valid_count: int,
) -> Tensor:
    if step < 1:
        refuse(op, "expert_step", "be at least 1", step)
    rows = 1
    for size in input.shape[:-1]:
        rows = rows * size
    row = torch.arange(rows, device=input.device)
    experts = _entries(op, "expert_ids", expert_ids, (rows + step - 1) // step, input)
    live = experts[row // step] != -1
    if sorted_ids is not None:
        expect(op, "num_tokens_post_padded", padded_count, None, INDICES, input)
        token = _entries(op, "sorted_token_ids", sorted_ids, 0, input)
        # Rows past the list lie past its padded count too.
        token = torch.nn.functional.pad(token, (0, rows), value=-1)[row]
        live = live & (row < padded_count.reshape(())) & (token >= 0) & (token < valid_count)
    return live.view(input.shape[:-1])


def _entries(op: str, name: str, ids: Tensor, least: int, input: Tensor) -> Tensor:
    expect(op, name, ids, ids.shape, (*INDICES, torch.int16, torch.int8), input)
    if ids.numel() < least:
        refuse_shape(op, name, f"[at least {least}]", ids)
    return ids.flatten()


silu_and_mul = _activation("silu_and_mul", "silu_and_mul")
gelu_and_mul = _activation("gelu_and_mul", "gelu_and_mul", False)
gelu_tanh_and_mul = _activation("gelu_tanh_and_mul", "gelu_and_mul", True)
