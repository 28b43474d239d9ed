"""SGLang's quantisation."""

import torch
from torch import Tensor, float32, int8, int32
from torch.compiler import is_dynamo_compiling

from kernels_common._checks import INDICES, refuse, refuse_shape
from kernels_common._ops.fp8 import FMAX, group_outputs

from .. import _ops
from . import _vllm_fp8
from ._groups import LEAST_EPS, expect_codes, expect_rows_of, quantise_groups, quantise_within
from ._sglang_layer import silu_and_mul
from ._shared import as_rows, expect, expect_output, write_back, write_rows


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    use_per_token_if_dynamic: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `llm_kernels.scaled_fp8_quant`, with zero rows added up to `num_token_padding`."""
    return _vllm_fp8.scaled_fp8_quant(
        input, scale, num_token_padding, None, use_per_token_if_dynamic
    )


def per_tensor_quant_fp8(
    input: Tensor, output_q: Tensor, output_s: Tensor, is_static: bool = False
) -> None:
    """Quantises a tensor of any shape into the first elements of `output_q`.

    The scale `output_s` is read if `is_static`, else written.
    """
    if input.dim() == 2 and not is_dynamo_compiling():
        try:
            if is_static:
                return _ops.fp8_quant_static(output_q, input, output_s)
            return _ops.fp8_quant_per_tensor(output_q, output_s, input)
        except RuntimeError:
            pass
    rows, whole = as_rows(input), as_rows(output_q)
    codes = whole
    if whole.shape != rows.shape:
        if whole.numel() < rows.numel():
            expected = f"{list(input.shape)}, or any as large"
            refuse_shape("per_tensor_quant_fp8", "output_q", expected, output_q)
        codes = whole.view(-1)[: rows.numel()].view(rows.shape)
    if is_static:
        _ops.fp8_quant_static(codes, rows, output_s)
    else:
        expect_output("per_tensor_quant_fp8", "output_q", output_q, output_q.shape, [*FMAX], input)
        _ops.fp8_quant_per_tensor(codes, output_s, rows)
    return write_back(output_q, whole)


def per_token_quant_fp8(input: Tensor, output_q: Tensor, output_s: Tensor) -> None:
    """Quantises into `output_q`, and writes each row's scale to `[tokens]` or `[tokens, 1]`.

    The outputs may have further rows, which are left alone.
    """
    if not is_dynamo_compiling():
        try:
            return _ops.fp8_quant_per_token(output_q, output_s, input, None)
        except RuntimeError:
            pass
    op, rows = "per_token_quant_fp8", as_rows(input)
    expect_rows_of(op, "output_q", output_q, input)
    expect_output(op, "output_s", output_s, output_s.shape, [float32], input)
    codes, scales = as_rows(output_q), as_rows(output_s)
    tokens = rows.shape[0]
    if scales.numel() != codes.shape[0] and scales.numel() != tokens:
        refuse_shape(op, "output_s", f"[{codes.shape[0]}] or [{codes.shape[0]}, 1]", output_s)
    _ops.fp8_quant_per_token(codes[:tokens], scales.view(-1)[:tokens], rows, None)
    write_back(output_q, codes)
    return write_back(output_s, scales)


def sgl_per_token_group_quant_8bit(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Tensor | None = None,
    enable_v2: bool | None = None,
) -> None:
    """As `llm_kernels.per_group_fp8_quant` or `silu_and_mul_fp8_quant`, into the two outputs.

    The codes are fp8, or truncated int8. The scales have any strides, and are fp32, or with
    `scale_ue8m0` int32 that hold four exponents each. With `masked_m`, only the first `masked_m[e]`
    rows of each expert `e` are written. `enable_v2` only chooses among SGLang's own kernels.
    """
    name, dtype = "sgl_per_token_group_quant_8bit", output_q.dtype
    op = _ops.silu_and_mul_fp8_quant if fuse_silu_and_mul else _ops.per_group_fp8_quant
    options = group_size, eps or LEAST_EPS, scale_ue8m0
    native = dtype in FMAX and fp8_max == FMAX[dtype] == -fp8_min
    packed = scale_ue8m0 and output_s.dtype == int32
    if native and masked_m is None and not packed:
        quantise_groups(name, op, output_q, output_s, input, *options)
        return

    expect_codes(name, "output_q", dtype)
    live = None if masked_m is None else _masked_rows(name, input, masked_m)
    rows = as_rows(input)
    if native:
        parts = 2 if fuse_silu_and_mul else 1
        codes = rows.new_empty(rows.shape[0], rows.shape[1] // parts, dtype=dtype)
        _, scales = group_outputs(name, rows, parts, group_size, False, codes)
        op(codes, scales, rows, *options)
    else:
        _expect_limits(name, dtype, fp8_min, fp8_max)
        values = silu_and_mul(rows) if fuse_silu_and_mul else rows
        codes, scales = quantise_within(name, values, *options, dtype, (fp8_min, fp8_max))
    if packed:
        scales = _pack_exponents(scales)
    for argument, out, found in (("output_q", output_q, codes), ("output_s", output_s, scales)):
        flat = out.dim() == 2 and live is None
        shape = found.shape if flat else (*input.shape[:-1], found.shape[1])
        expect_output(name, argument, out, shape, [found.dtype], input)
    write_rows(output_q, codes, live)
    write_rows(output_s, scales, live)


def _expect_limits(op: str, dtype: torch.dtype, low: float, high: float) -> None:
    info = torch.iinfo(dtype) if dtype == int8 else torch.finfo(dtype)
    if not info.min <= low <= 0 < high <= info.max:
        expected = f"lie on either side of 0, from {info.min} to {info.max}"
        refuse(op, "fp8_min and fp8_max", expected, f"{low} and {high}")


def _masked_rows(op: str, input: Tensor, masked_m: Tensor) -> Tensor:
    if input.dim() != 3:
        refuse_shape(op, "input", "[experts, tokens, hidden] with masked_m", input)
    expect(op, "masked_m", masked_m, input.shape[:1], INDICES, input)
    return torch.arange(input.shape[1], device=input.device) < masked_m[:, None]


def _pack_exponents(scales: Tensor) -> Tensor:
    """Four to a word, the first in its lowest byte. Zeros fill a row's last word."""
    words = (scales.shape[1] + 3) // 4
    exponents = scales.view(int32) >> 23
    exponents = torch.nn.functional.pad(exponents, (0, 4 * words - scales.shape[1]))
    shifts = torch.arange(0, 32, 8, dtype=int32, device=scales.device)
    return (exponents.view(scales.shape[0], words, 4) << shifts).sum(2, dtype=int32)
