"""LoRA with a different adapter for each token (bgmv) or each segment of rows (sgmv)."""

from collections.abc import Iterator, Sequence
from functools import partial, wraps
from typing import Annotated, Any

import torch
from torch import Tensor, float32

from .._checks import INDICES, INT32_MAX, Arg
from .._examples import Arguments, Data, Examples
from .._op import op
from .._signature import In, InOut, Must, Out, Scale, Shares, Size, Values, entries, limit, within
from .._tolerance import Close

__all__ = ["add_lora", "bgmv_expand", "bgmv_shrink", "sgmv_expand", "sgmv_shrink"]

MAX_RANK = 512


def bgmv_shrink(
    input: Tensor, weights: Tensor, out: Tensor, indices: Tensor, scale: float = 1.0
) -> None:
    """Writes `out[t] = scale * weights[indices[t]] @ input[t]`, or zeros where there is no adapter.

    Args:
        input: `[tokens, hidden]`, in the dtype of `weights`.
        weights: `[adapters, rank, hidden]` or `[adapters, 1, rank, hidden]`; rank is 1 to 512.
        out: `[tokens, rank]`, in fp32 or the dtype of `weights`.
        indices: `[tokens]`. An index outside `[0, adapters)` means no adapter.
        scale: Multiplies the product.

    >>> out = torch.empty(2, 1)
    >>> bgmv_shrink(torch.ones(2, 8), torch.ones(1, 1, 8), out, torch.tensor([0, -1]), 0.5)
    >>> out.tolist()
    [[4.0], [0.0]]
    """
    _bgmv_shrink.call(input, weights, out, indices, scale)


def sgmv_shrink(
    input: Tensor,
    weights: Tensor,
    out: Tensor,
    seq_lens: Tensor,
    indices: Tensor,
    scale: float = 1.0,
) -> None:
    """As `bgmv_shrink`, with one adapter for each segment of consecutive rows.

    Args:
        input: `[tokens, hidden]`.
        weights: `[adapters, rank, hidden]` or `[adapters, 1, rank, hidden]`.
        out: `[tokens, rank]`.
        seq_lens: `[segments]`: the lengths, from row 0. A negative one counts as 0, one past the
            last row is cut, and rows past their sum have no adapter.
        indices: `[segments]`.
        scale: Multiplies the product.

    >>> out, lengths = torch.empty(3, 1), torch.tensor([2])
    >>> sgmv_shrink(torch.ones(3, 8), torch.ones(1, 1, 8), out, lengths, torch.tensor([0]))
    >>> out.tolist()
    [[8.0], [8.0], [0.0]]
    """
    _sgmv_shrink.call(input, weights, out, seq_lens, indices, scale)


def bgmv_expand(
    input: Tensor,
    weights: Tensor,
    out: Tensor,
    indices: Tensor,
    *,
    offset: int = 0,
    accumulate: bool = True,
) -> None:
    """Adds `weights[indices[t]] @ input[t]` to `out[t, offset : offset + width]`.

    Args:
        input: `[tokens, rank]`, in fp32 or the dtype of `weights`, to which it may be rounded.
        weights: `[adapters, width, rank]` or `[adapters, 1, width, rank]`; rank is 1 to 512.
        out: `[tokens, columns]`, in the dtype of `weights`.
        indices: `[tokens]`. An index outside `[0, adapters)` leaves its row alone.
        offset: The first column to write.
        accumulate: Add to those columns; else overwrite them.

    >>> out = torch.ones(2, 3)
    >>> bgmv_expand(torch.ones(2, 4), torch.ones(1, 2, 4), out, torch.tensor([0, -1]), offset=1)
    >>> out.tolist()
    [[1.0, 5.0, 5.0], [1.0, 1.0, 1.0]]
    """
    _bgmv_expand.call(input, weights, out, indices, offset, accumulate)


def sgmv_expand(
    input: Tensor,
    weights: Tensor,
    out: Tensor,
    seq_lens: Tensor,
    indices: Tensor,
    *,
    offset: int = 0,
    accumulate: bool = True,
) -> None:
    """As `bgmv_expand`, with one adapter for each segment of consecutive rows.

    Args:
        input: `[tokens, rank]`.
        weights: `[adapters, width, rank]` or `[adapters, 1, width, rank]`.
        out: `[tokens, columns]`.
        seq_lens: `[segments]`, as for `sgmv_shrink`.
        indices: `[segments]`.
        offset: The first column to write.
        accumulate: Add to those columns; else overwrite them.

    >>> out, lengths = torch.zeros(3, 1), torch.tensor([1, 2])
    >>> sgmv_expand(torch.ones(3, 4), torch.ones(1, 1, 4), out, lengths, torch.tensor([-1, 0]))
    >>> out.tolist()
    [[0.0], [4.0], [4.0]]
    """
    _sgmv_expand.call(input, weights, out, seq_lens, indices, offset, accumulate)


def add_lora(
    out: Tensor,
    input: Tensor,
    a: Tensor | Sequence[Tensor],
    b: Tensor | Sequence[Tensor],
    indices: Tensor,
    *,
    seq_lens: Tensor | None = None,
    scale: float = 1.0,
    offset: int = 0,
) -> None:
    """Adds `scale * b[i] @ a[i] @ input[t]` to `out[t]`, where `i` is the adapter of row `t`.

    This is a shrink and an expand in one call. Several weight pairs, such as those of q, k and v,
    write their columns side by side; they may differ in rank and width. `stack_lora` builds them
    from adapters that each have their own rank, scale and targets.

    Args:
        out: `[tokens, columns]`, in the dtype of the weights.
        input: `[tokens, hidden]`, likewise.
        a: `[adapters, rank, hidden]`, or a list of such. 4-D works as for `bgmv_shrink`.
        b: `[adapters, width, rank]`, or a list as long as `a`.
        indices: `[tokens]`, or `[segments]` with `seq_lens`. An index outside `[0, adapters)`
            leaves its rows alone.
        seq_lens: `[segments]`, as for `sgmv_shrink`.
        scale: Multiplies the product.
        offset: The first column to write.

    >>> out = torch.zeros(1, 3)
    >>> a = [torch.ones(1, 1, 4), torch.ones(1, 2, 4)]
    >>> b = [torch.ones(1, 2, 1), torch.ones(1, 1, 2)]
    >>> add_lora(out, torch.ones(1, 4), a, b, torch.tensor([0]))
    >>> out.tolist()
    [[4.0, 4.0, 8.0]]
    """
    a = [a] if isinstance(a, Tensor) else list(a)
    b = [b] if isinstance(b, Tensor) else list(b)
    _add_lora.call(out, input, a, b, indices, seq_lens, scale, offset)


def _example(
    data: Data,
    tokens: int,
    hidden: int = 256,
    rank: int = 16,
    widths: Sequence[int] = (192, 64),
    adapters: int = 3,
    segments: int = 5,
    ragged: bool = True,
    offset: int = 8,
) -> Arguments:
    """A ragged batch has segments of random lengths, and some rows with no adapter."""
    indices = data.integers(0, adapters, segments or tokens)
    ends = torch.arange(1, segments + 1, device=data.device) * tokens // max(segments, 1)
    if ragged:
        indices[1::8] = -1
        ends[:-1] = data.integers(0, tokens + 1, len(ends[:-1])).sort().values
    seq_lens = ends.diff(prepend=ends.new_zeros(1)).to(data.index_type) if segments else None
    a = [data.normal(adapters, rank, hidden, std=max(hidden, 1) ** -0.5) for _ in widths]
    b = [data.normal(adapters, width, rank, std=rank**-0.5) for width in widths]
    input, out = data.normal(tokens, hidden), data.normal(tokens, sum(widths) + 2 * offset)
    options = dict(indices=indices, seq_lens=seq_lens, scale=0.5, offset=offset, accumulate=True)
    return options | dict(input=input, out=out, a=a, b=b)


def _step_examples(shrink: bool, segmented: bool) -> Examples:
    @wraps(_example)
    def build(data: Data, tokens: int, **options: Any) -> Arguments:
        if not segmented:
            options["segments"] = 0
        call = _example(data, tokens, **options)
        low_rank = tokens, call["a"][0].shape[1]
        if shrink:
            return call | dict(weights=call["a"][0], out=data.output(*low_rank, dtype=float32))
        return call | dict(weights=call["b"][0], input=data.normal(*low_rank, dtype=float32))

    # bgmv serves decoding, where a batch has one token for each request.
    models = {"Qwen2.5-7B": _QWEN | dict(widths=(3584,))}
    return Examples(build, models, max_tokens=INT32_MAX if segmented else 512)


def adapter_of_row(tokens: int, seq_lens: Tensor | None, indices: Tensor) -> Tensor:
    if seq_lens is None:
        return indices.long()
    ends = seq_lens.long().clamp(0, tokens).cumsum(0)
    segment = torch.searchsorted(ends, torch.arange(tokens, device=ends.device), right=True)
    return torch.nn.functional.pad(indices.long(), (0, 1), value=-1)[segment]


def _bytes(call: Arguments) -> int:
    """Of the rows that have an adapter, and of the adapters that they use."""
    adapters = adapter_of_row(len(call["input"]), call.get("seq_lens"), call["indices"])
    used = adapters[adapters >= 0]
    weights = [call["weights"]] if "weights" in call else call["a"] + call["b"]
    rows = [call["input"], *[call["out"]] * (2 if "offset" in call else 1)]
    row, adapter = (sum(each[:1].nbytes for each in group) for group in (rows, weights))
    return len(used) * row + len(used.unique()) * adapter


def _check_lengths(seq_lens: Arg, sizes: dict[str, Any]) -> None:
    tokens, lengths = sizes["tokens"], seq_lens.tensor.long()
    bad = (lengths < 0) | (lengths.clamp(0, tokens + 1).cumsum(0) > tokens)
    seq_lens.refuse_first(bad, f"be at least 0 and end within input's {tokens} rows")


_QWEN: Arguments = dict(hidden=3584, adapters=8, segments=8, ragged=False, offset=0)
# The low-rank tensor may be rounded to the weights' dtype, and the result is.
_ROUNDED_TWICE = {"out": Close(ulps=2, atol_ulps=2.5)}
# The reference waits for the device, so it is no composite.
_lora = partial(op, bytes=_bytes, composite=None, flops="2 * tokens * rank * width")
_shrink = partial(
    _lora,
    args="ShrinkArgs",
    tolerance={"out": Close(atol=1e-4)},
    flops="2 * tokens * rank * hidden",
)
_expand = partial(_lora, args="ExpandArgs", tolerance=_ROUNDED_TWICE)

_DOWN, _UP = (f"adapters, {m} | adapters, 1, {m}" for m in ("rank, hidden", "width, rank"))
_WEIGHT_LIMITS = limit("rank", 1, MAX_RANK), limit("adapters", 0, INT32_MAX)
_TOKEN_LIMIT, _ADAPTERS = limit("tokens", 0, INT32_MAX), entries(-1, "adapters")
Down = Annotated[Tensor, In(_DOWN), _WEIGHT_LIMITS]
Up = Annotated[Tensor, In(_UP), _WEIGHT_LIMITS]
Input = Annotated[Tensor, In("tokens, hidden", "weights"), _TOKEN_LIMIT]
Shrunk = Annotated[Tensor, Out("tokens, rank", ("weights", float32))]
LowRank = Annotated[Tensor, In("tokens, rank", ("weights", float32)), _TOKEN_LIMIT]
_COLUMNS = Must("width <= columns", "have at least {width} columns")
Expanded = Annotated[Tensor, InOut("tokens, columns", "weights"), _COLUMNS]
Offset = Annotated[int, within(0, "columns - width"), Shares("out.use_columns(it, width)")]
ByToken = Annotated[Tensor, In("tokens", INDICES, "any"), _ADAPTERS]
BySegment = Annotated[Tensor, In("segments", INDICES, "any"), _ADAPTERS]
Lengths = Annotated[
    Tensor, In("segments", INDICES, "any"), limit("segments", 0, INT32_MAX), Values(_check_lengths)
]


def _products(
    input: Tensor, weights: Tensor, seq_lens: Tensor | None, indices: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each adapter in use: its rows, and their fp32 product with it. Synchronises once."""
    adapters, rows = adapter_of_row(len(input), seq_lens, indices).sort(stable=True)
    starts = torch.searchsorted(adapters, torch.arange(len(weights) + 1, device=rows.device))
    for matrix, mine in zip(weights, rows.tensor_split(starts.tolist())[1:-1], strict=True):
        if len(mine):
            with torch.autocast(input.device.type, enabled=False):
                product = input[mine].float() @ matrix.flatten(0, -2).float().T
            yield mine, product


@_shrink(examples=_step_examples(shrink=True, segmented=True))
def _sgmv_shrink(
    input: Input, weights: Down, out: Shrunk, seq_lens: Lengths, indices: BySegment, scale: Scale
) -> None:
    out.zero_()
    for rows, product in _products(input, weights, seq_lens, indices):
        out[rows] = product.mul_(scale).to(out.dtype)


@_shrink(examples=_step_examples(shrink=True, segmented=False))
def _bgmv_shrink(input: Input, weights: Down, out: Shrunk, indices: ByToken, scale: Scale) -> None:
    _sgmv_shrink.reference(input, weights, out, None, indices, scale)


@_expand(examples=_step_examples(shrink=False, segmented=True))
def _sgmv_expand(
    input: LowRank,
    weights: Up,
    out: Expanded,
    seq_lens: Lengths,
    indices: BySegment,
    offset: Offset,
    accumulate: bool,
) -> None:
    out = out.narrow(1, offset, weights.shape[-2])
    for rows, product in _products(input, weights, seq_lens, indices):
        out[rows] = (product.add_(out[rows]) if accumulate else product).to(out.dtype)


@_expand(examples=_step_examples(shrink=False, segmented=False))
def _bgmv_expand(
    input: LowRank, weights: Up, out: Expanded, indices: ByToken, offset: Offset, accumulate: bool
) -> None:
    _sgmv_expand.reference(input, weights, out, None, indices, offset, accumulate)


@_lora(
    args="AddLoraArgs",
    examples=Examples(
        _example,
        {"Qwen2.5-7B": _QWEN | dict(widths=(3584, 512, 512))},
        {"by_token": dict(segments=0), "many_segments": dict(segments=200)},
    ),
    flops="2 * tokens * (total(a, -2) * hidden + rank * width)",
    tolerance=_ROUNDED_TWICE,
)
def _add_lora(
    out: Annotated[
        Tensor, InOut("tokens, columns", "input"), Size("width", "total(b, -2)"), _COLUMNS
    ],
    input: Annotated[Tensor, In("tokens, hidden"), _TOKEN_LIMIT],
    a: Annotated[list[Tensor], In(_DOWN, "input", each="rank"), _WEIGHT_LIMITS],
    b: Annotated[list[Tensor], In(_UP.replace("rank", "a[i].size(-2)"), "input", each="width")],
    indices: Annotated[
        Tensor,
        In("count", INDICES, "any"),
        Must("count == tokens", "have shape [{tokens}]", when="not seq_lens"),
        Must("count == segments", "have shape [{segments}]", when="seq_lens"),
        _ADAPTERS,
    ],
    seq_lens: Lengths | None,
    scale: Scale,
    offset: Offset,
) -> None:
    for down, up in zip(a, b, strict=True):
        low_rank = input.new_empty(len(input), down.shape[-2], dtype=float32)
        _sgmv_shrink.reference(input, down, low_rank, seq_lens, indices, scale)
        _sgmv_expand.reference(low_rank, up, out, seq_lens, indices, offset, True)
        offset += up.shape[-2]
