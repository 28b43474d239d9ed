"""Builds the weights that `add_lora` reads, from adapters that differ in rank, scale or targets."""

from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .._checks import FLOAT32_MAX, FLOATS, INT32_MAX, Arg, join, refuse, refuse_shape
from .lora import MAX_RANK

__all__ = ["stack_lora"]

_NAME = "stack_lora"
_refuse = partial(refuse, _NAME)
# At a multiple of this rank, the rows of a 16-bit `b` are aligned for 16-byte loads.
_RANK_STEP = 8

Entry = tuple[Tensor, Tensor, float]


def stack_lora(
    adapters: Iterable[Sequence[Entry | None] | None],
    hidden: int,
    widths: Sequence[int],
    *,
    rank: int | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Copies one layer's adapters into new lists `(a, b)` for `add_lora`, a stack for each slice.

    A slice is a run of the layer's output columns, such as q, k or v. Smaller ranks are padded with
    zeros, and a slice that an adapter does not target is all zeros.

    Each scale is multiplied into its `b` in fp32, before the rounding to `dtype`. That adds a
    rounding only if `b` was 16-bit already and the scale is no power of two (or the product leaves
    the normal range of `dtype`). A scale that all adapters share can go to `add_lora` instead.

    Args:
        adapters: For each adapter, one entry for each slice: `(a, b, scale)`, with `a` of
            `[rank, hidden]` and `b` of `[width, rank]`, or None if it does not target the slice.
            None in place of an adapter leaves its index empty.
        hidden: The layer's input size.
        widths: Each slice's number of columns.
        rank: The rank of every stack, up to 512. By default each gets enough for its own entries.
        dtype: The stacks', which `add_lora` needs to be its input's. By default the entries'.
        device: By default the first entry's.

    >>> q = torch.ones(1, 4), torch.ones(2, 1), 0.5
    >>> v = torch.ones(3, 4), torch.ones(1, 3), 2.0
    >>> a, b = stack_lora([[q, None, None], [q, None, v]], 4, [2, 1, 1])
    >>> out = torch.zeros(2, 4)
    >>> add_lora(out, torch.ones(2, 4), a, b, torch.tensor([0, 1]))
    >>> out.tolist()
    [[2.0, 2.0, 0.0, 0.0], [2.0, 2.0, 0.0, 24.0]]
    """
    _check_size("hidden", hidden, 0, INT32_MAX)
    if not isinstance(widths, list | tuple) or not widths:
        _refuse("widths", "be a list of one width or more", repr(widths))
    for position, width in enumerate(widths):
        _check_size(f"widths[{position}]", width, 0, INT32_MAX)
    if rank is not None:
        _check_size("rank", rank, 1, MAX_RANK)
    if not isinstance(adapters, Iterable):
        _refuse("adapters", "be a list", type(adapters).__name__)
    adapters = list(adapters)
    slices = _by_slice(adapters, hidden, widths, rank or MAX_RANK)

    matrices = [matrix for entries in slices for entry in entries.values() for matrix in entry[:2]]
    if dtype is None:
        dtypes = {matrix.dtype for matrix in matrices} or {torch.get_default_dtype()}
        if len(dtypes) > 1:
            _refuse("dtype", f"be given, as the entries have {sorted(map(join, dtypes))}", None)
        (dtype,) = dtypes
    if dtype not in (*FLOATS, torch.float64):
        _refuse("dtype", "be torch.float16, bfloat16, float32 or float64", repr(dtype))
    if device is None and matrices:
        device = matrices[0].device

    zeros = partial(torch.zeros, len(adapters), dtype=dtype, device=device)
    downs, ups = [], []
    for width, entries in zip(widths, slices, strict=True):
        largest = max((len(a) for a, _, _ in entries.values()), default=1)
        padded = rank or -(-largest // _RANK_STEP) * _RANK_STEP
        down, up = zeros(padded, hidden), zeros(width, padded)
        for index, (a, b, scale) in entries.items():
            wide = b.detach().to(torch.float64 if b.dtype == torch.float64 else torch.float32)
            down[index, : len(a)] = a.detach()
            up[index, :, : len(a)] = wide * float(scale)
        downs.append(down)
        ups.append(up)
    return downs, ups


def _check_size(name: str, value: Any, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        _refuse(name, f"be an integer from {low} to {high}", repr(value))


def _by_slice(
    adapters: list[Any], hidden: int, widths: Sequence[int], max_rank: int
) -> list[dict[int, Entry]]:
    """Each slice's checked entries, by adapter index."""
    slices: list[dict[int, Entry]] = [{} for _ in widths]
    for index, adapter in enumerate(adapters):
        if adapter is None:
            continue
        if not isinstance(adapter, list | tuple) or len(adapter) != len(widths):
            expectation = f"be None or a list with an entry for each of the {len(widths)} widths"
            _refuse(f"adapters[{index}]", expectation, _outline(adapter))
        for position, entry in enumerate(adapter):
            if entry is not None:
                name = f"adapters[{index}][{position}]"
                _check_entry(name, entry, hidden, widths[position], max_rank)
                slices[position][index] = entry
    return slices


def _check_entry(name: str, entry: Any, hidden: int, width: int, max_rank: int) -> None:
    if not isinstance(entry, list | tuple) or len(entry) != 3:
        _refuse(name, "be None or (a, b, scale)", _outline(entry))
    a, b, scale = entry
    for matrix in (Arg(_NAME, f"a of {name}", a, False), Arg(_NAME, f"b of {name}", b, False)):
        if not matrix.dtype().is_floating_point:
            matrix.refuse("have a floating-point dtype", join(matrix.dtype()))
    if a.dim() != 2 or a.shape[1] != hidden:
        refuse_shape(_NAME, f"a of {name}", f"[rank, {hidden}]", a)
    if not 1 <= len(a) <= max_rank:
        _refuse(name, f"have a rank from 1 to {max_rank}", len(a))
    if b.shape != (width, len(a)):
        refuse_shape(_NAME, f"b of {name}", f"[{width}, {len(a)}]", b)
    if not (isinstance(scale, Real) and abs(float(scale)) <= FLOAT32_MAX):
        _refuse(f"scale of {name}", "be a number that is finite in fp32", repr(scale))


def _outline(value: object) -> str:
    kind = type(value).__name__
    return f"a {kind} of {len(value)}" if isinstance(value, list | tuple) else kind
