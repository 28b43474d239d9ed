"""Quantisation to fp8, with a static scale or one per tensor, token or group."""

import math
from functools import cache
from typing import Annotated

import torch
from torch import Tensor, contiguous_format, empty_like, float32

from .._backend import FP8_FORMATS
from .._checks import INT32_MAX, refuse, refuse_shape
from .._examples import Arguments, Data, Examples
from .._op import op
from .._signature import ONE_ELEMENT, In, Must, Out, finite, within
from .._tolerance import Close

__all__ = ["per_group_fp8_quant", "scaled_fp8_quant"]

# e4m3fnuz reaches 240, but engines clamp it at 224, which has the bits of e4m3fn's 448.
FMAX = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}
GROUP_EPS = 1e-10  # the default of `per_group_fp8_quant`, and launch/fp8.h's kGroupEps


@cache
def _ask_backend(device: torch.device) -> torch.dtype:
    ask = FP8_FORMATS.get(device.type)
    return ask(device) if ask else torch.float8_e4m3fn


def device_format(device: torch.device) -> torch.dtype:
    return _ask_backend(device)


# All that torch.compiler.assume_constant_result does, without its second of importing Dynamo.
device_format._dynamo_marked_constant = True  # type: ignore[attr-defined]


def codes_dtype(input: Tensor) -> torch.dtype:
    """The fp8 format of the device that holds `input`."""
    return device_format(input.device) if FP8_FORMATS else torch.float8_e4m3fn


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    *,
    per_token: bool = False,
    scale_ub: Tensor | None = None,
    block: tuple[int, int] | None = None,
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
        block: The rows and columns that each element of a 2-D `scale` covers, as in a checkpoint.
            The last block of each side may then be partial.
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
    if block is not None and scale is None:
        refuse("scaled_fp8_quant", "block", "be None without scale", block)
    if per_token:
        if scale is not None:
            refuse("scaled_fp8_quant", "scale", "be None with per_token", "a tensor")
        if input.dim() != 2:
            refuse_shape("scaled_fp8_quant", "input", "[tokens, hidden]", input)
        scale = input.new_empty(input.shape[0], 1, dtype=float32)
        _fp8_quant_per_token.call(out, scale, input, scale_ub)
    elif scale_ub is not None:
        refuse("scaled_fp8_quant", "scale_ub", "be None without per_token", "a tensor")
    elif scale is None:
        scale = input.new_empty(1, dtype=float32)
        _fp8_quant_per_tensor.call(out, scale, input)
    elif block is None:
        _fp8_quant_static.call(out, input, scale)
    else:
        block_rows, block_columns = block
        _fp8_quant_blocks.call(out, input, scale, block_rows, block_columns)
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
    _per_group_fp8_quant.call(out, scales, input, group_size, eps, power_of_two_scales)
    return out, scales


def code_outputs(data: Data, tokens: int, hidden: int, bounded: bool) -> Arguments:
    """The example's arguments for a scale per token. About half of normal rows reach the bound."""
    out, scale = data.output(tokens, hidden, dtype=data.fp8), data.output(tokens, 1, dtype=float32)
    return dict(out=out, scale=scale, scale_ub=scale.new_full((1,), 3.4) if bounded else None)


def _dynamic(data: Data, tokens: int, hidden: int = 1024, bounded: bool = True) -> Arguments:
    return code_outputs(data, tokens, hidden, bounded) | dict(input=data.normal(tokens, hidden))


def _one_scale(data: Data, tokens: int, hidden: int = 1024) -> Arguments:
    """The largest magnitude is that of a negative value."""
    call = _dynamic(data, tokens, hidden)
    return call | dict(input=call["input"] - 0.5, scale=data.output(1, dtype=float32))


def _given_scale(data: Data, tokens: int, hidden: int = 1024, blocks: int = 8) -> Arguments:
    scale = data.normal(*((max(tokens, 1), blocks) if blocks else (1,)), dtype=float32)
    return _dynamic(data, tokens, hidden) | dict(scale=scale.abs() / 100 + 0.005)


def _block_scales(
    data: Data, tokens: int, hidden: int = 1000, block_rows: int = 3, block_columns: int = 128
) -> Arguments:
    scale = data.normal(-(-tokens // block_rows), -(-hidden // block_columns), dtype=float32)
    sizes = dict(block_rows=block_rows, block_columns=block_columns)
    return _dynamic(data, tokens, hidden) | sizes | dict(scale=scale.abs() / 100 + 0.005)


def grouped_example(
    data: Data,
    tokens: int,
    hidden: int = 1024,
    group_size: int = 128,
    eps: float = 2.7,
    power_of_two: bool = False,
) -> Arguments:
    scales = data.output(tokens, hidden // group_size, dtype=float32)
    options = dict(group_size=group_size, eps=eps, power_of_two=power_of_two)
    return _dynamic(data, tokens, hidden) | options | dict(scales=scales)


# Where the values to quantise may themselves differ by a rounding, a few codes move by a step.
NEAR_CODES = Close(atol=2**-9, share=0.25)

Matrix = Annotated[Tensor, In("tokens, hidden")]
Codes = Annotated[Tensor, Out("tokens, hidden", tuple(FMAX))]
TokenScales = Annotated[Tensor, Out("tokens | tokens, 1", float32, "any")]
Bound = Annotated[Tensor, In("*", float32, "any"), ONE_ELEMENT]
GroupScales = Annotated[Tensor, Out("tokens, hidden // group_size", float32, "any")]
GroupSize = Annotated[
    int,
    within(1, INT32_MAX),
    Must("hidden % it == 0", "divide the {hidden} columns to quantise"),
]
# The least whose scale, and that scale's reciprocal, are normal numbers with room to spare.
GroupEps = Annotated[float, finite(1e-30)]
_BLOCKS = "have one element or two sizes that divide [{tokens}, {hidden}]"
StaticScale = Annotated[
    Tensor,
    In("*", float32, "any"),
    Must("divides(it.size(0), tokens) & divides(it.size(1), hidden)", _BLOCKS, "it.dim() == 2"),
    Must("it.numel() == 1", _BLOCKS, when="it.dim() != 2"),
]


def _store(out: Tensor, scaled: Tensor) -> None:
    """Write the codes of fp32 values, which are clobbered."""
    top = FMAX[out.dtype]
    out.copy_(scaled.nan_to_num_(nan=top).clamp_(-top, top))


def _row_amax(input: Tensor) -> Tensor:
    if input.shape[1] == 0:
        return input.new_zeros(input.shape[0], 1, dtype=torch.float32)
    return input.abs().nan_to_num_(nan=0.0, posinf=math.inf).amax(1, keepdim=True).float()


def _scale_for(amax: Tensor, out: Tensor) -> Tensor:
    # The divisor is a tensor: on GPUs torch multiplies by the reciprocal of a Python number.
    return amax / torch.full_like(amax, FMAX[out.dtype])


def _over(values: Tensor, scale: Tensor) -> Tensor:
    """`values * (1 / scale)`, by way of a power of two where that reciprocal is out of range."""
    size = scale.reciprocal().abs()
    lift = torch.full_like(scale, 2.0**-64).masked_fill_(size >= torch.finfo(float32).tiny, 1.0)
    lift.masked_fill_(size == math.inf, 2.0**64)
    scaled = (values * lift).mul_((scale * lift).reciprocal())
    return torch.where((values == 0) & (lift != 1), values, scaled)


@op(
    args="Fp8StaticArgs",
    examples=Examples(
        _given_scale, {"Llama-3-8B": dict(hidden=4096, blocks=0)}, {"one": dict(blocks=0)}
    ),
    flops="input.numel()",
    public_name="scaled_fp8_quant",
)
def _fp8_quant_static(out: Codes, input: Matrix, scale: StaticScale) -> None:
    if input.numel() == 0:
        return
    down, across = scale.shape if scale.dim() == 2 else (1, 1)
    blocks = input.float().reshape(down, input.shape[0] // down, across, -1)
    _store(out, _over(blocks, scale.reshape(down, 1, across, 1)).reshape(input.shape))


@op(
    args="Fp8BlocksArgs",
    examples=Examples(_block_scales, {"DeepSeek-V2-Lite": dict(hidden=10944, block_rows=128)}),
    flops="input.numel()",
    public_name="scaled_fp8_quant",
)
def _fp8_quant_blocks(
    out: Codes,
    input: Matrix,
    scale: Annotated[
        Tensor,
        In(
            "(tokens + block_rows - 1) // block_rows, "
            "(hidden + block_columns - 1) // block_columns",
            float32,
            "any",
        ),
    ],
    block_rows: Annotated[int, within(1, INT32_MAX)],
    block_columns: Annotated[int, within(1, INT32_MAX)],
) -> None:
    if input.numel() == 0:
        return
    rows, columns = (torch.arange(size, device=input.device) for size in input.shape)
    scales = scale[rows // block_rows][:, columns // block_columns]
    _store(out, _over(input.float(), scales))


@op(
    args="Fp8PerTensorArgs",
    examples=Examples(_one_scale, {"Llama-3-8B": dict(hidden=4096)}),
    flops="2 * input.numel()",
    public_name="scaled_fp8_quant",
)
def _fp8_quant_per_tensor(
    out: Codes, scale: Annotated[Tensor, Out("*", float32, "any"), ONE_ELEMENT], input: Matrix
) -> None:
    if input.numel() == 0:
        scale.zero_()
        return
    found = _scale_for(_row_amax(input).amax(), out)
    scale.copy_(found)
    _store(out, _over(input.float(), found))


@op(
    args="Fp8PerTokenArgs",
    examples=Examples(
        _dynamic, {"Llama-3-8B": dict(hidden=4096, bounded=False)}, {"free": dict(bounded=False)}
    ),
    flops="2 * input.numel()",
    public_name="scaled_fp8_quant",
)
def _fp8_quant_per_token(
    out: Codes, scale: TokenScales, input: Matrix, scale_ub: Bound | None
) -> None:
    amax = _row_amax(input)
    if scale_ub is not None:
        amax = torch.fmin(amax, scale_ub.reshape(()))
    found = _scale_for(amax, out).clamp_(min=1 / (FMAX[out.dtype] * 512))
    scale.copy_(found.view(scale.shape))
    _store(out, input.float() / found)


@op(
    args="Fp8PerGroupArgs",
    examples=Examples(
        grouped_example,
        {"DeepSeek-V3": dict(hidden=7168, eps=1e-10)},
        {"ue8m0": dict(power_of_two=True)},
    ),
    flops="2 * input.numel()",
)
def _per_group_fp8_quant(
    out: Codes,
    scales: GroupScales,
    input: Matrix,
    group_size: GroupSize,
    eps: GroupEps,
    power_of_two: bool,
) -> None:
    groups = input.reshape(scales.numel(), group_size)
    found = _scale_for(_row_amax(groups).clamp_(min=eps), out)
    if power_of_two:  # any fraction bit carries into the exponent; log2 would round
        found = ((found.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    scales.copy_(found.view(scales.shape))
    _store(out, (groups.float() * found.reciprocal()).reshape(out.shape))
