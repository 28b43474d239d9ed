"""Quantisation to fp8."""

from functools import cache

import torch
from torch import Tensor, contiguous_format, empty_like, float32

from . import _ops
from ._backends import SERVING
from ._errors import refuse, refuse_shape

_DEVICE_DECIDES = any(backend.fp8_dtype is not None for backend in SERVING.values())


@cache
def _ask_backend(device: torch.device) -> torch.dtype:
    backend = SERVING.get(device.type)
    if backend is None or backend.fp8_dtype is None:
        return torch.float8_e4m3fn
    return backend.fp8_dtype(device)


def _device_format(device: torch.device) -> torch.dtype:
    return _ask_backend(device)


# All that torch.compiler.assume_constant_result does, without its second of importing Dynamo.
_device_format._dynamo_marked_constant = True  # type: ignore[attr-defined]


def codes_dtype(input: Tensor) -> torch.dtype:
    """The fp8 format of the device that holds `input`."""
    return _device_format(input.device) if _DEVICE_DECIDES else torch.float8_e4m3fn


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    *,
    per_token: bool = False,
    scale_ub: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantises to fp8, so that `codes * scale` approximates `input`.

    Values are clamped to FMAX: 448 in float8_e4m3fn, and 224 in float8_e4m3fnuz. NaN becomes FMAX.

    Args:
        input: `[tokens, hidden]`.
        scale: A static fp32 scale: one element, or `[a, b]` for a grid of a x b equal blocks.
            Without it, the scale is the largest magnitude over FMAX.
        per_token: Find a scale for each row, of at least 1 / (FMAX * 512).
        scale_ub: One fp32 element that caps each row's largest magnitude. Needs `per_token`.
        out: `[tokens, hidden]` for the codes, in either format. The default format is the
            device's: e4m3fnuz on gfx94x, else e4m3fn.

    Returns:
        The codes, and the scale: the static one itself, else fp32 `[1]` or `[tokens, 1]`.

    >>> codes, scale = scaled_fp8_quant(torch.tensor([[1.0, -896.0]]))
    >>> codes.float(), scale
    (tensor([[   0.5000, -448.0000]]), tensor([2.]))
    """
    if out is None:
        out = empty_like(input, dtype=codes_dtype(input), memory_format=contiguous_format)
    if per_token:
        if scale is not None:
            refuse("scaled_fp8_quant", "scale", "be None with per_token", "a tensor")
        if input.dim() != 2:
            refuse_shape("scaled_fp8_quant", "input", "[tokens, hidden]", input)
        scale = input.new_empty(input.shape[0], 1, dtype=float32)
        _ops.fp8_quant_per_token(out, scale, input, scale_ub)
    elif scale_ub is not None:
        refuse("scaled_fp8_quant", "scale_ub", "be None without per_token", "a tensor")
    elif scale is None:
        scale = input.new_empty(1, dtype=float32)
        _ops.fp8_quant_per_tensor(out, scale, input)
    else:
        _ops.fp8_quant_static(out, input, scale)
    return out, scale


def group_outputs(
    op: str, input: Tensor, parts: int, group_size: int, column_major: bool, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The codes and scales for one of the `parts` that lie side by side in `input`."""
    if input.dim() != 2:
        refuse_shape(op, "input", "[tokens, hidden]", input)
    tokens, hidden = input.shape
    hidden //= parts
    if out is None:
        out = input.new_empty(tokens, hidden, dtype=codes_dtype(input))
    groups = hidden // group_size if group_size > 0 else 0  # the op refuses a bad size
    if column_major:
        return out, input.new_empty_strided((tokens, groups), (1, tokens), dtype=float32)
    return out, input.new_empty(tokens, groups, dtype=float32)


def per_group_fp8_quant(
    input: Tensor,
    group_size: int = 128,
    *,
    eps: float = 1e-10,
    column_major_scales: bool = False,
    power_of_two_scales: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantises to fp8, with the scale `max(amax, eps) / FMAX` for each group of columns in a row.

    The formats, FMAX and NaN are as in `scaled_fp8_quant`.

    Args:
        input: `[tokens, hidden]`.
        group_size: Divides `hidden`.
        eps: At least 1e-30.
        column_major_scales: Give the scales the strides `(1, tokens)`.
        power_of_two_scales: Round each scale up to a power of two (UE8M0).
        out: `[tokens, hidden]` for the codes, in either format.

    Returns:
        The codes, and fp32 scales `[tokens, hidden / group_size]`.

    >>> codes, scales = per_group_fp8_quant(torch.tensor([[1.0, -896.0, 224.0, 1.0]]), 2)
    >>> codes.float().tolist(), scales.tolist()
    ([[0.5, -448.0, 448.0, 2.0]], [[2.0, 0.5]])
    """
    op = "per_group_fp8_quant"
    out, scales = group_outputs(op, input, 1, group_size, column_major_scales, out)
    _ops.per_group_fp8_quant(out, scales, input, group_size, eps, power_of_two_scales)
    return out, scales
