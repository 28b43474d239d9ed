"""Root-mean-square normalisation: alone, after adding a residual, and ahead of fp8.

Each has a second op, for a weight that has an offset or is in fp32.
"""

import math
from functools import partial
from typing import Annotated

import torch
from torch import Tensor, contiguous_format, empty_like, float32

from .._checks import refuse, refuse_shape
from .._examples import Arguments, Data, Examples
from .._op import Op, Run, fusion, op
from .._signature import In, InOut, Must, Out, Scale, Shares, finite
from .._tolerance import Close
from . import fp8

__all__ = ["fused_add_rms_norm", "fused_add_rms_norm_fp8_quant", "rms_norm"]


def rms_norm(
    input: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `x * rsqrt(mean(x * x) + eps) * (weight_offset + weight)` for each row `x`.

    Args:
        input: `[..., hidden]`, of 1 to 4 dimensions.
        weight: `[hidden]` in the dtype of `input` or in fp32, or None for no factor.
        eps: Finite and not negative.
        weight_offset: Added to the weight in fp32: 1 for Gemma. It needs a weight.
        out: Where to write the result, which is rounded once. It may be `input` itself.

    >>> rms_norm(torch.tensor([[2.0, -2.0]]), torch.tensor([0.0, 2.0]), 0.0, weight_offset=1.0)
    tensor([[ 1., -3.]])
    """
    if out is None:
        out = empty_like(input, memory_format=contiguous_format)
    if weight_offset or (weight is not None and weight.dtype != input.dtype):
        _offset_rms_norm.call(out, input, weight, eps, weight_offset)
    else:
        _rms_norm.call(out, input, weight, eps)
    return out


def fused_add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    *,
    weight_offset: float = 0.0,
) -> None:
    """Adds `input` to `residual`, then writes the `rms_norm` of that rounded sum to `input`.

    With no residual, as in a model's first layer, `input` alone is normalised in place.

    >>> input, residual = torch.tensor([[1.0, -3.0]]), torch.ones(1, 2)
    >>> fused_add_rms_norm(input, residual, None, 0.0)
    >>> input, residual
    (tensor([[ 1., -1.]]), tensor([[ 2., -2.]]))
    """
    if residual is None:
        rms_norm(input, weight, eps, weight_offset=weight_offset, out=input)
    elif weight_offset or (weight is not None and weight.dtype != input.dtype):
        _offset_add_rms_norm.call(input, residual, weight, eps, weight_offset)
    else:
        _fused_add_rms_norm.call(input, residual, weight, eps)


def fused_add_rms_norm_fp8_quant(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    *,
    weight_offset: float = 0.0,
    scale_ub: Tensor | None = None,
    group_size: int | None = None,
    column_major_scales: bool = False,
    power_of_two_scales: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`fused_add_rms_norm`, then `scaled_fp8_quant` per token, with the same bits in one call.

    Args:
        input: `[tokens, hidden]`. It is left as it is.
        residual: Gets `input` added to it. With None, `input` alone is normalised.
        weight: As for `rms_norm`, like `eps` and `weight_offset`.
        scale_ub: One fp32 element that caps each normalised row's largest magnitude.
        group_size: Makes the second step `per_group_fp8_quant`, with its default `eps`.
        column_major_scales: Only with `group_size`, like `power_of_two_scales`.
        out: `[tokens, hidden]` for the codes, in either format.

    Returns:
        The codes, and fp32 scales `[tokens, 1]` or `[tokens, hidden / group_size]`.

    >>> weight = torch.tensor([1.0, 896.0])
    >>> codes, scales = fused_add_rms_norm_fp8_quant(torch.ones(1, 2), torch.ones(1, 2), weight, 0)
    >>> codes.float().tolist(), scales.tolist()
    ([[0.5, 448.0]], [[2.0]])
    """
    name = "fused_add_rms_norm_fp8_quant"
    if group_size is not None:
        if scale_ub is not None:
            refuse(name, "scale_ub", "be None with a group_size", "a tensor")
        out, scales = fp8.group_outputs(name, input, 1, group_size, column_major_scales, out)
        options = eps, weight_offset, group_size, power_of_two_scales
        _norm_group_fp8_quant.call(out, scales, input, residual, weight, *options)
        return out, scales
    if column_major_scales or power_of_two_scales:
        refuse(name, "group_size", "be given for column-major or power-of-two scales", None)
    if input.dim() != 2:
        refuse_shape(name, "input", "[tokens, hidden]", input)
    if out is None:
        out = empty_like(input, dtype=fp8.codes_dtype(input), memory_format=contiguous_format)
    scales = input.new_empty(input.shape[0], 1, dtype=float32)
    if weight_offset or (weight is not None and weight.dtype != input.dtype):
        _offset_norm_fp8_quant.call(
            out, scales, input, residual, weight, eps, scale_ub, weight_offset
        )
    else:
        _fused_add_rms_norm_fp8_quant.call(out, scales, input, residual, weight, eps, scale_ub)
    return out, scales


def _example(
    data: Data,
    tokens: int,
    hidden: int = 1024,
    heads: int = 0,
    weight_type: torch.dtype | None = None,
) -> Arguments:
    shape = (tokens, heads, hidden) if heads else (tokens, hidden)
    input, residual = (data.normal(*shape, std=2.0) for _ in range(2))
    weight = 1 + data.normal(hidden, std=0.3, dtype=weight_type)
    options = dict(weight=weight, eps=2.0, weight_offset=0.25)
    return options | dict(out=data.output(*shape), input=input, residual=residual)


def _fp8_example(
    data: Data,
    tokens: int,
    hidden: int = 1024,
    weight_type: torch.dtype | None = None,
    bounded: bool = True,
) -> Arguments:
    codes = fp8.code_outputs(data, tokens, hidden, bounded)
    return _example(data, tokens, hidden, weight_type=weight_type) | codes


def _group_example(
    data: Data,
    tokens: int,
    hidden: int = 1024,
    weight_type: torch.dtype | None = None,
    group_size: int = 128,
    weight_offset: float = 0.0,
) -> Arguments:
    call = _example(data, tokens, hidden, weight_type=weight_type)
    codes = fp8.grouped_example(data, tokens, hidden, group_size)
    return codes | call | dict(out=codes["out"], weight_offset=weight_offset)


_LLAMA, _GEMMA = {"Llama-3-8B": dict(hidden=4096)}, {"Gemma-2-9B": dict(hidden=3584)}
_FP32_WEIGHT = {"fp32": dict(weight_type=float32)}
_norm = partial(op, flops="4 * input.numel()", tolerance={"out": Close(), "input": Close()})
_norm_fp8 = partial(
    fusion,
    flops="7 * input.numel()",
    tolerance={"out": fp8.NEAR_CODES, "scale": Close(atol=1e-7, of="input")},
)

Rows = Annotated[Tensor, In("..., hidden")]
UpdatedRows = Annotated[Tensor, InOut("..., hidden")]
Normalised = Annotated[Tensor, Out("..., hidden", "input"), Shares("it.may_be(input)")]
Residual = Annotated[Tensor, InOut("..., hidden", "input")]
ResidualMatrix = Annotated[Tensor, InOut("tokens, hidden", "input")]
Weight = Annotated[Tensor, In("hidden", "input")]
WideWeight = Annotated[Tensor, In("hidden", ("input", float32))]
Eps = Annotated[float, finite(0)]


def _unit_rows(x: Tensor, eps: float) -> Tensor:
    """Rows whose squares leave fp32's range are scaled by powers of two, as in launch/norm.h."""
    mean = x.square().mean(-1, keepdim=True) + eps
    lift = torch.ones_like(mean).masked_fill_(mean < 2.0**-100, 2.0**96)
    lift.masked_fill_(mean == math.inf, 2.0**-96)
    mean = (x * lift).square_().mean(-1, keepdim=True) + lift * eps * lift
    first = lift.clamp(min=2.0**-16)
    return (x * first).mul_(mean.rsqrt_() * (lift / first))


@_norm(args="RmsNormArgs", examples=Examples(_example, _LLAMA, {"qk": dict(hidden=128, heads=2)}))
def _rms_norm(out: Normalised, input: Rows, weight: Weight | None, eps: Eps) -> None:
    x = _unit_rows(input.float(), eps)
    out.copy_(x if weight is None else x.mul_(weight))


@_norm(args="RmsNormArgs", examples=Examples(_example, _LLAMA))
def _fused_add_rms_norm(
    input: UpdatedRows, residual: Residual, weight: Weight | None, eps: Eps
) -> None:
    _rms_norm.reference(input, residual.add_(input), weight, eps)


@_norm(
    args="OffsetNormArgs", examples=Examples(_example, _GEMMA, _FP32_WEIGHT), public_name="rms_norm"
)
def _offset_rms_norm(
    out: Normalised, input: Rows, weight: WideWeight, eps: Eps, weight_offset: Scale
) -> None:
    _rms_norm.reference(out, input, weight.float() + weight_offset, eps)


@_norm(
    args="OffsetNormArgs",
    examples=Examples(_example, _GEMMA, _FP32_WEIGHT),
    public_name="fused_add_rms_norm",
)
def _offset_add_rms_norm(
    input: UpdatedRows, residual: Residual, weight: WideWeight, eps: Eps, weight_offset: Scale
) -> None:
    _offset_rms_norm.reference(input, residual.add_(input), weight, eps, weight_offset)


def _normalised(
    run: Run, plain: Op, adding: Op, input: Tensor, residual: Tensor | None, *options: object
) -> Tensor:
    normed = empty_like(input, memory_format=contiguous_format)
    if residual is None:
        run(plain, normed, input, *options)
    else:
        run(adding, normed.copy_(input.detach()), residual, *options)
    return normed


@_norm_fp8(
    args="RmsNormFp8Args",
    examples=Examples(_fp8_example, {"Llama-3-8B": dict(hidden=4096, bounded=False)}),
)
def _fused_add_rms_norm_fp8_quant(
    run: Run,
    out: fp8.Codes,
    scale: fp8.TokenScales,
    input: fp8.Matrix,
    residual: ResidualMatrix | None,
    weight: Weight | None,
    eps: Eps,
    scale_ub: fp8.Bound | None,
) -> None:
    normed = _normalised(run, _rms_norm, _fused_add_rms_norm, input, residual, weight, eps)
    run(fp8._fp8_quant_per_token, out, scale, normed, scale_ub)


@_norm_fp8(
    args="OffsetNormFp8Args",
    examples=Examples(_fp8_example, {"Gemma-2-9B": dict(hidden=3584, bounded=False)}, _FP32_WEIGHT),
    public_name="fused_add_rms_norm_fp8_quant",
)
def _offset_norm_fp8_quant(
    run: Run,
    out: fp8.Codes,
    scale: fp8.TokenScales,
    input: fp8.Matrix,
    residual: ResidualMatrix | None,
    weight: WideWeight,
    eps: Eps,
    scale_ub: fp8.Bound | None,
    weight_offset: Scale,
) -> None:
    norms = _offset_rms_norm, _offset_add_rms_norm
    normed = _normalised(run, *norms, input, residual, weight, eps, weight_offset)
    run(fp8._fp8_quant_per_token, out, scale, normed, scale_ub)


@fusion(
    args="NormGroupFp8Args",
    examples=Examples(
        _group_example, {"Qwen3-8B": dict(hidden=4096)}, {"offset": dict(weight_offset=0.25)}
    ),
    flops="7 * input.numel()",
    tolerance={"out": fp8.NEAR_CODES, "scales": Close(atol=1e-7, of="input")},
    public_name="fused_add_rms_norm_fp8_quant",
)
def _norm_group_fp8_quant(
    run: Run,
    out: fp8.Codes,
    scales: fp8.GroupScales,
    input: fp8.Matrix,
    residual: ResidualMatrix | None,
    weight: WideWeight | None,
    eps: Eps,
    weight_offset: Annotated[
        float, finite(), Must("it == 0", "be 0 with no weight", when="not weight")
    ],
    group_size: fp8.GroupSize,
    power_of_two: bool,
) -> None:
    if weight is not None and (weight_offset or weight.dtype != input.dtype):
        norms = _offset_rms_norm, _offset_add_rms_norm
        normed = _normalised(run, *norms, input, residual, weight, eps, weight_offset)
    else:
        normed = _normalised(run, _rms_norm, _fused_add_rms_norm, input, residual, weight, eps)
    run(fp8._per_group_fp8_quant, out, scales, normed, group_size, fp8.GROUP_EPS, power_of_two)
