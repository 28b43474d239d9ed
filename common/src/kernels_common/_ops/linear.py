"""Linear layers, with plain, fp8, int4 or mxfp4 weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import torch
from torch import Tensor, bfloat16, float32, int32, uint8

from .._checks import FLOATS, INT32_MAX, join, refuse, refuse_shape
from .._examples import Arguments, Data, Examples
from .._op import Run, composed
from .._product import GATES, NO_GATE, gated, multiply
from .._signature import In, Must, Out, Size, entries, limit, within
from .._tolerance import Close
from .._weights import BLOCK, ONE_GROUP, RUN, Weight
from .fp8 import FMAX
from .packing import PackedWeight

__all__ = ["linear"]

Activation = Literal["silu", "gelu", "gelu_tanh", "swigluoai"]
ACTIVATIONS = "'silu', 'gelu', 'gelu_tanh' or 'swigluoai'"


def linear(
    input: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    input_scale: Tensor | None = None,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `input @ weight.T + bias`, `[..., out]`, with sums in fp32.

    An fp8 weight multiplies fp8 codes. Any other input is first quantised: by `input_scale` if that
    is given, else for each token, or for each 128 channels if the weight has blocks.

    Args:
        input: `[..., in]`. With an fp8 weight it may be codes of the same format.
        weight: `[out, in]`: a tensor in the dtype of `input`, or a `PackedWeight`.
        bias: `[out]`, in the result's dtype.
        input_scale: fp32, for an fp8 weight: one element, or `[...]` or `[..., 1]` for each token.
            Codes need it. For a weight with blocks only they take it, and it may also be
            `[..., in / 128]`, rounded up.
        activation: A gated one. The weight's first half is the gate, and the result is half as
            wide. "swigluoai" is gpt-oss's: `g * sigmoid(1.702 * g) * (u + 1)`, with the gate `g`
            at most 7 and `u` from -7 to 7.
        out_dtype: The result's dtype for an fp8 input: by default that of `out` or of `bias`, or
            else bfloat16. Any other input gives its own dtype.
        out: Where to write the result.

    >>> linear(torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, 4.0]]), torch.tensor([0.5]))
    tensor([[11.5000]])
    """
    gate = GATES.get(activation)
    if gate is None:
        refuse("linear", "activation", f"be None, {ACTIVATIONS}", repr(activation))
    shape = weight._shape if isinstance(weight, PackedWeight) else weight.shape
    if len(shape) != 2:
        refuse("linear", "weight", "have shape [out, in]", f"shape {list(shape)}")
    rows, columns = shape
    sizes = input.shape
    if not sizes or sizes[-1] != columns:
        refuse_shape("linear", "input", f"[..., {columns}]", input)
    width = rows if gate == NO_GATE else rows // 2
    if out_dtype is not None:
        _check_out_dtype(out_dtype, input, out)
    if out is None:
        if out_dtype is None and input.dtype in FMAX:
            out_dtype = bfloat16 if bias is None or bias.dtype not in FLOATS else bias.dtype
        out = input.new_empty((*sizes[:-1], width), dtype=out_dtype)
    flat = out
    if len(sizes) != 2:
        flat, input, input_scale = _flattened(out, input, input_scale, width)

    if not isinstance(weight, PackedWeight):
        if input_scale is not None:
            refuse("linear", "input_scale", "be None unless the weight is fp8", "a tensor")
        _linear.call(flat, input, weight, bias, gate)
    elif weight._format == "fp8":
        _fp8_linear.call(flat, input, *weight._parts, input_scale, bias, gate)
    elif input_scale is not None:
        refuse("linear", "input_scale", "be None unless the weight is fp8", "a tensor")
    elif weight._format == "int4":
        _int4_linear.call(flat, input, *weight._parts, bias, gate)
    else:
        _mxfp4_linear.call(flat, input, *weight._parts, bias, gate)
    return out


def _check_out_dtype(dtype: torch.dtype, input: Tensor, out: Tensor | None) -> None:
    if dtype not in FLOATS:
        refuse("linear", "out_dtype", "be torch.float16, bfloat16 or float32", repr(dtype))
    for name, tensor in (("input", input), ("out", out)):
        if tensor is not None and tensor.dtype in FLOATS and tensor.dtype != dtype:
            refuse("linear", "out_dtype", f"be that of {name} ({join(tensor.dtype)})", join(dtype))


def _flattened(
    out: Tensor, input: Tensor, scale: Tensor | None, width: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """All three with one dimension of tokens."""
    outer = input.shape[:-1]
    tokens = math.prod(outer)
    if out.shape != (*outer, width):
        refuse_shape("linear", "out", str([*outer, width]), out)
    if not out.is_contiguous():
        steps = [step for step in zip(outer, out.stride(), strict=False) if step[0] != 1]
        if any(a[1] != b[0] * b[1] for a, b in zip(steps, steps[1:], strict=False)):  # noqa: RUF007
            got = f"shape {list(out.shape)} with strides {list(out.stride())}"
            refuse("linear", "out", "have evenly spaced rows", got)
    if scale is not None and scale.shape[:-1] == outer and scale.dim():
        scale = scale.reshape(tokens, scale.shape[-1])
    elif scale is not None and scale.shape == outer:
        scale = scale.reshape(tokens)
    return out.view(tokens, width), input.reshape(tokens, input.shape[-1]), scale


def example_weight(
    data: Data, format: str, *shape: int, group_shift: int = 6, extras: bool = True
) -> Weight:
    """Random codes, whose product with normal data has a deviation of about 0.7."""
    *outer, rows, columns = shape
    std = 0.7 / math.sqrt(columns)

    def scales(size: float, *shape: int, dtype: torch.dtype = float32) -> Tensor:
        return (data.integers(64, 192, *outer, *shape) * (size / 128)).to(dtype)

    def words(*shape: int) -> Tensor:
        return data.integers(-(2**31), 2**31, *outer, *shape, dtype=int32)

    if format == "plain":
        return Weight(data.normal(*shape, std=std))
    if format in ("fp8", "fp8_blocks"):
        blocks = (rows,) if format == "fp8" else (-(-rows // BLOCK), -(-columns // BLOCK))
        return Weight(data.normal(*shape, std=16, dtype=data.fp8), scales(std / 16, *blocks))
    runs, groups = -(-columns // RUN), -(-columns >> group_shift)
    if format == "mxfp4":
        middle = 127 + round(math.log2(std / 4))
        exponents = data.integers(middle - 1, middle + 2, *outer, runs, rows, dtype=uint8)
        return Weight(words(rows, 4 * runs), exponents)
    order = data.normal(*outer, columns, dtype=float32).argsort().int() if extras else None
    steps = scales(std / 6.5, groups, rows, dtype=data.dtype)
    return Weight(words(rows, 4 * runs), steps, words(groups, rows // 8), order, group_shift)


def _builder(format: str) -> Callable[..., Arguments]:
    def example(
        data: Data,
        tokens: int,
        inputs: int = 96,
        outputs: int = 80,
        extras: bool = True,
        by_blocks: bool = False,
    ) -> Arguments:
        """The extras are a bias, a gate, act-order and an input in fp8."""
        kind, shift = "fp8_blocks" if by_blocks else format, 6 if extras else 7
        weight = example_weight(data, kind, outputs, inputs, group_shift=shift, extras=extras)
        input, input_scale = data.normal(tokens, inputs), None
        if format == "fp8" and extras:
            input = input.to(data.fp8)
            input_scale = (
                data.integers(64, 160, tokens, -(-inputs // BLOCK) if by_blocks else 1) / 128
            )
        return weight._asdict() | dict(
            out=data.output(tokens, outputs // 2 if extras else outputs),
            input=input,
            weight=weight.codes,
            input_scale=input_scale,
            bias=data.normal(outputs, std=0.5) if extras else None,
            activation=GATES["silu" if extras else None],
        )

    return example


def _examples(format: str, **variants: Arguments) -> Examples:
    models = {"Llama-3.2-1B": dict(inputs=2048, outputs=2048, extras=False)}
    return Examples(_builder(format), models, variants, max_tokens=512)


# Kernels may or may not round a 4-bit weight's values, and a gate multiplies two rounded sums.
# Hopper's fp8 instructions keep fewer bits than fp32 within a run of sums.
_CLOSE = Close(ulps=4, atol_ulps=4, atol=3e-5)
_CLOSE_FP8 = Close(ulps=4, atol_ulps=4, atol=3e-3)

_product = partial(
    composed,
    args="LinearArgs",
    flops="2 * tokens * rows * columns",
    tolerance={"out": _CLOSE},
    public_name="linear",
)


def groups_of(columns: str, shift: str) -> str:
    return f"(({columns} - 1) >> {shift}) + 1"


def blocks_of(size: str) -> str:
    return f"({size} + {BLOCK - 1}) // {BLOCK}"


def runs_of(columns: str) -> str:
    return f"({columns} + {RUN - 1}) // {RUN}"


def words_of(columns: str) -> str:
    return f"{runs_of(columns)} * 4"


def packed_sizes(rows: str, columns: str, names: str) -> Must:
    condition = f"({rows} % 8 == 0) & ({columns} % 8 == 0)"
    return Must(condition, f"have multiples of 8 for {names}", got=f"{{{rows}}} and {{{columns}}}")


GroupShift = Annotated[int, within(RUN.bit_length() - 1, ONE_GROUP)]

_COLUMNS, _ROWS = limit("columns", 0, INT32_MAX), limit("rows", 0, INT32_MAX)
_PACKED = (_ROWS, packed_sizes("rows", "columns", "out and in"))
Input = Annotated[Tensor, In("tokens, columns"), _COLUMNS]
Result = Annotated[Tensor, Out("tokens, width", "input")]
Bias = Annotated[Tensor, In("rows", "out")]
Runs = Annotated[Tensor, In(f"rows, {words_of('columns')}", int32), _PACKED]
Gate = Annotated[
    int,
    within(0, NO_GATE),
    Must(
        f"(it == {NO_GATE}) | (rows % 2 == 0)",
        "have an even number of rows with an activation",
        got="{rows}",
        name="weight",
    ),
    Size("width", f"rows // (1 + (it != {NO_GATE}))"),
]

_SCALES = "have one element, or shape [{tokens}] or [{tokens}, 1]"
InputScale = Annotated[
    Tensor,
    In("*", float32, "any"),
    Must(
        "(it.numel() == 1) | ((it.dim() == 1) & (it.numel() == tokens))", _SCALES, "it.dim() != 2"
    ),
    Must(
        "(it.numel() == 1) | ((it.size(0) == tokens) & (it.size(1) == 1))",
        _SCALES,
        "(it.dim() == 2) & (scales.dim() == 1)",
    ),
    Must(
        "(it.numel() == 1) | "
        "((it.size(0) == tokens) & ((it.size(1) == 1) | (it.size(1) == scales.size(1))))",
        "have one element, or shape [{tokens}], [{tokens}, 1] or [{tokens}, {scales.size(1)}]",
        "(it.dim() == 2) & (scales.dim() == 2)",
    ),
    Must(
        "(input.item_size() == 1) | (scales.dim() == 1)",
        "be None for a weight with blocks, unless input is fp8",
        got="a tensor",
    ),
]


def _write(
    run: Run,
    out: Tensor,
    input: Tensor,
    weight: Weight,
    bias: Tensor | None,
    gate: int,
    input_scale: Tensor | None = None,
) -> None:
    if out.numel():
        out.copy_(gated(run, multiply(run, input, weight, bias, out.dtype, input_scale), gate))


@_product(examples=_examples("plain"))
def _linear(
    run: Run,
    out: Result,
    input: Input,
    weight: Annotated[Tensor, In("rows, columns", "input"), _ROWS],
    bias: Bias | None,
    activation: Gate,
) -> None:
    _write(run, out, input, Weight(weight), bias, activation)


@_product(
    examples=_examples("fp8", blocks=dict(by_blocks=True, extras=False, inputs=144, outputs=136)),
    tolerance={"out": _CLOSE_FP8},
)
def _fp8_linear(
    run: Run,
    out: Annotated[
        Tensor,
        Out("tokens, width"),
        Must(
            "(input.item_size() == 1) | (it.dtype() == input.dtype())",
            "have the dtype of input ({input.dtype()})",
            got="{it.dtype()}",
        ),
    ],
    input: Annotated[
        Tensor,
        In("tokens, columns", (*FLOATS, *FMAX)),
        _COLUMNS,
        Must(
            "(it.item_size() > 1) | (it.dtype() == weight.dtype())",
            "have the fp8 format of weight ({weight.dtype()})",
            got="{it.dtype()}",
        ),
        Must("input_scale", "come with input_scale if it is fp8", "it.item_size() == 1", "None"),
    ],
    weight: Annotated[Tensor, In("rows, columns", tuple(FMAX)), _PACKED],
    scales: Annotated[
        Tensor, In(f"rows | {blocks_of('rows')}, {blocks_of('columns')}", float32, "any")
    ],
    input_scale: InputScale | None,
    bias: Bias | None,
    activation: Gate,
) -> None:
    _write(run, out, input, Weight(weight, scales), bias, activation, input_scale)


_GROUPS = groups_of("columns", "group_shift")


@_product(examples=_examples("int4", bare=dict(extras=False)))
def _int4_linear(
    run: Run,
    out: Result,
    input: Input,
    weight: Runs,
    scales: Annotated[Tensor, In(f"{_GROUPS}, rows")],
    zeros: Annotated[Tensor, In(f"{_GROUPS}, rows // 8", int32)] | None,
    order: Annotated[Tensor, In("columns", int32), entries(0, "columns")] | None,
    group_shift: GroupShift,
    bias: Bias | None,
    activation: Gate,
) -> None:
    _write(run, out, input, Weight(weight, scales, zeros, order, group_shift), bias, activation)


@_product(examples=_examples("mxfp4"))
def _mxfp4_linear(
    run: Run,
    out: Result,
    input: Input,
    weight: Runs,
    scales: Annotated[Tensor, In(f"{runs_of('columns')}, rows", uint8)],
    bias: Bias | None,
    activation: Gate,
) -> None:
    _write(run, out, input, Weight(weight, scales), bias, activation)
