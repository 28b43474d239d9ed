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
