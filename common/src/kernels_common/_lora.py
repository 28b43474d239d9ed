"""LoRA with an adapter for each token (bgmv) or for each segment of tokens (sgmv).

A bgmv op is its sgmv op without `seq_lens`, so each function here serves both.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ._checks import FLOATS, INDICES, INT32_MAX, Arg, expect_finite, expect_range, holds, refuse
from ._op import Op

MAX_RANK = 512


def _check_weights(weights: Arg, *, shrink: bool) -> tuple[int, int]:
    """Return the rank, and the width of the full tensor."""
    weights.expect_dtype(*FLOATS)
    shape = weights.shape
    if not (len(shape) == 3 or (len(shape) == 4 and holds(shape[1] == 1))):
        matrix = "rank, hidden" if shrink else "width, rank"
        weights.refuse_shape(f"have shape [adapters, {matrix}] or [adapters, 1, {matrix}]")
    rank, width = (shape[-2], shape[-1]) if shrink else (shape[-1], shape[-2])
    if not holds((rank >= 1) & (rank <= MAX_RANK)):
        weights.refuse_shape(f"have a rank from 1 to {MAX_RANK}")
    weights.expect_rows()
    return rank, width


def _check_count(arg: Arg, noun: str) -> None:
    """A symbolic count is checked when the op runs: a bound here would fail torch.export."""
    if isinstance(count := arg.shape[0], int):
        arg.expect_count(count, 0, INT32_MAX, noun)


def _check_rows(input: Arg, weights: Arg, seq_lens: Arg | None, indices: Arg) -> None:
    _check_count(input, "tokens")
    _check_count(weights, "adapters")
    if seq_lens:
        seq_lens.expect_dtype(*INDICES)
        seq_lens.expect_dims(1, 1, "[segments]")
        _check_count(seq_lens, "segments")
    indices.expect_dtype(*INDICES)
    indices.expect_shape((seq_lens or input).shape[0])


def _check_shrink_input(input: Arg, weights: Arg, hidden: int) -> None:
    input.expect_dtype_of(weights)
    input.expect_dims(2, 2, "[tokens, hidden]")
    input.expect_matrix(input.shape[0], hidden)


def _check_expand_out(out: Arg, weights: Arg, tokens: int, offset: int, width: int) -> None:
    out.expect_dtype_of(weights)
    out.expect_dims(2, 2, "[tokens, columns]")
    columns = out.shape[1]
    out.expect_matrix(tokens, columns)
    if not holds(width <= columns):
        out.refuse_shape(f"have at least {width} columns")
    expect_range(out.op, "offset", offset, 0, columns - width)
    out.used = slice(offset, offset + width)


def _check_shrink(
    input: Arg, weights: Arg, out: Arg, seq_lens: Arg | None, indices: Arg, scale: float
) -> None:
    rank, hidden = _check_weights(weights, shrink=True)
    _check_shrink_input(input, weights, hidden)
    out.expect_dtype(weights.tensor.dtype, torch.float32)
    out.expect_matrix(input.shape[0], rank)
    _check_rows(input, weights, seq_lens, indices)
    expect_finite(out.op, "scale", scale)


def _check_expand(
    input: Arg,
    weights: Arg,
    out: Arg,
    seq_lens: Arg | None,
    indices: Arg,
    offset: int,
    accumulate: bool,
) -> None:
    rank, width = _check_weights(weights, shrink=False)
    input.expect_dtype(weights.tensor.dtype, torch.float32)
    input.expect_dims(2, 2, "[tokens, rank]")
    input.expect_matrix(input.shape[0], rank)
    _check_expand_out(out, weights, input.shape[0], offset, width)
    _check_rows(input, weights, seq_lens, indices)


def _check_add(
    out: Arg,
    input: Arg,
    a: list[Arg],
    b: list[Arg],
    indices: Arg,
    seq_lens: Arg | None,
    scale: float,
    offset: int,
) -> None:
    if not a:
        refuse(out.op, "a", "hold at least one tensor", "an empty list")
    if len(b) != len(a):
        refuse(out.op, "b", f"hold as many tensors as a ({len(a)})", len(b))
    total_width = 0
    for down, up in zip(a, b, strict=True):
        rank, hidden = _check_weights(down, shrink=True)
        _check_shrink_input(input, down, hidden)
        up_rank, width = _check_weights(up, shrink=False)
        up.expect_dtype_of(down)
        if not holds(up_rank == rank):
            up.refuse_shape(f"have the rank of {down.name} ({rank})")
        for weights in (down, up):
            if not holds(weights.shape[0] == a[0].shape[0]):
                weights.refuse_shape(f"have as many adapters as a[0] ({a[0].shape[0]})")
        total_width += width
    _check_expand_out(out, b[0], input.shape[0], offset, total_width)
    _check_rows(input, a[0], seq_lens, indices)
    expect_finite(out.op, "scale", scale)


def _check_indices(
    input: Arg, weights: Arg, out: Arg, seq_lens: Arg | None, indices: Arg, *options: object
) -> None:
    indices.expect_entries(-1, weights.shape[0] - 1)
    if seq_lens:
        tokens = input.shape[0]
        lengths = seq_lens.tensor.long()
        seq_lens.refuse_first(
            (lengths < 0) | (lengths.clamp(0, tokens + 1).cumsum(0) > tokens),
            f"be at least 0 and end within input's {tokens} rows",
        )


def _check_add_indices(
    out: Arg,
    input: Arg,
    a: list[Arg],
    b: list[Arg],
    indices: Arg,
    seq_lens: Arg | None,
    *options: object,
) -> None:
    _check_indices(input, a[0], out, seq_lens, indices)


def _products(
    input: Tensor, weights: Tensor, seq_lens: Tensor | None, indices: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each adapter in use: its rows, and their fp32 product with it. Synchronises once."""
    adapter_of_row = indices.long()
    if seq_lens is not None:
        ends = seq_lens.long().clamp(0, len(input)).cumsum(0)
        segment = torch.searchsorted(ends, torch.arange(len(input), device=ends.device), right=True)
        adapter_of_row = torch.nn.functional.pad(adapter_of_row, (0, 1), value=-1)[segment]
    adapters, rows = adapter_of_row.sort(stable=True)
    starts = torch.searchsorted(adapters, torch.arange(len(weights) + 1, device=rows.device))
    for matrix, mine in zip(weights, rows.tensor_split(starts.tolist())[1:-1], strict=True):
        if len(mine):
            with torch.autocast(input.device.type, enabled=False):
                product = input[mine].float() @ matrix.flatten(0, -2).float().T
            yield mine, product


def _shrink(
    input: Tensor,
    weights: Tensor,
    out: Tensor,
    seq_lens: Tensor | None,
    indices: Tensor,
    scale: float,
) -> None:
    out.zero_()
    for rows, product in _products(input, weights, seq_lens, indices):
        out[rows] = product.mul_(scale).to(out.dtype)


def _expand(
    input: Tensor,
    weights: Tensor,
    out: Tensor,
    seq_lens: Tensor | None,
    indices: Tensor,
    offset: int,
    accumulate: bool,
) -> None:
    out = out.narrow(1, offset, weights.shape[-2])
    for rows, product in _products(input, weights, seq_lens, indices):
        out[rows] = (product.add_(out[rows]) if accumulate else product).to(out.dtype)


def _add(
    out: Tensor,
    input: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    indices: Tensor,
    seq_lens: Tensor | None,
    scale: float,
    offset: int,
) -> None:
    for down, up in zip(a, b, strict=True):
        low_rank = input.new_empty(len(input), down.shape[-2], dtype=torch.float32)
        _shrink(input, down, low_rank, seq_lens, indices, scale)
        _expand(low_rank, up, out, seq_lens, indices, offset, accumulate=True)
        offset += up.shape[-2]


def _define_both(
    step: str, options: str, check: Callable[..., None], reference: Callable[..., None]
) -> None:
    """Define the bgmv and the sgmv op of a step."""

    def unsegmented(function: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            function(*args[:3], None, *args[3:])

        return call

    tensors = "Tensor input, Tensor weights, Tensor(a!) out"
    Op(
        f"bgmv_{step}",
        f"{tensors}, Tensor indices, {options}",
        check=unsegmented(check),
        check_indices=unsegmented(_check_indices),
        reference=unsegmented(reference),
    )
    Op(
        f"sgmv_{step}",
        f"{tensors}, Tensor seq_lens, Tensor indices, {options}",
        check=check,
        check_indices=_check_indices,
        reference=reference,
    )


_define_both("shrink", "float scale", _check_shrink, _shrink)
_define_both("expand", "int offset, bool accumulate", _check_expand, _expand)
Op(
    "add_lora",
    "Tensor(a!) out, Tensor input, Tensor[] a, Tensor[] b, Tensor indices, "
    "Tensor? seq_lens, float scale, int offset",
    check=_check_add,
    check_indices=_check_add_indices,
    reference=_add,
)
