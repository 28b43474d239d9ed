"""Moves rows and tiles between global memory and a core.

Every mask here is `arange < count`, which the compiler turns into one shorter transfer. It serves
any other mask by accessing all the lanes, so no kernel may use one.
"""

import triton.language as tl

from .._launch import piece


@piece
def extent(size: tl.tensor, first: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """How many of `size` elements the tile that starts at `first` holds."""
    return tl.minimum(size - first, TILE).to(tl.int32)


@piece
def lanes(COUNT: tl.constexpr) -> tl.tensor:
    """0 to COUNT - 1 as fp32, the widest type that the vector unit can compare."""
    return tl.arange(0, COUNT).to(tl.float32)


@piece
def load_row(start: tl.tensor, count: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """`count` adjacent elements, then zeros."""
    lane = tl.arange(0, COUNT)
    return tl.load(start + lane, mask=lane < count, other=0)


@piece
def store_row(start: tl.tensor, count: tl.tensor, values: tl.tensor) -> None:
    lane = tl.arange(0, values.shape[0])
    tl.store(start + lane, values.to(start.dtype.element_ty), mask=lane < count)


@piece
def load_strided(
    start: tl.tensor, stride: tl.tensor, count: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """`count` elements, then zeros. Far slower than `load_row`."""
    lane = tl.arange(0, COUNT)
    return tl.load(start + lane * stride, mask=lane < count, other=0)


@piece
def load_optional(
    start: tl.tensor, stride: tl.tensor, given: tl.tensor, default: tl.tensor,
    count: tl.tensor, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `load_strided` if the fp32 values are `given`, and else `default` throughout."""
    values = tl.full((COUNT,), default, tl.float32)
    if given:
        values = load_strided(start, stride, count, COUNT)
    return values


@piece
def store_strided(start: tl.tensor, stride: tl.tensor, count: tl.tensor, values: tl.tensor) -> None:
    lane = tl.arange(0, values.shape[0])
    tl.store(start + lane * stride, values.to(start.dtype.element_ty), mask=lane < count)


@piece
def _window(
    corner: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    row = tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return corner + row * stride + column, (row < rows) & (column < columns)


@piece
def load_tile(
    corner: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`rows` x `columns` elements, with zeros below and beside them."""
    pointers, inside = _window(corner, stride, rows, columns, ROWS, COLUMNS)
    return tl.load(pointers, mask=inside, other=0)


@piece
def store_tile(
    corner: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, values: tl.tensor
) -> None:
    """Rounds `values` to the type in memory."""
    pointers, inside = _window(corner, stride, rows, columns, values.shape[0], values.shape[1])
    tl.store(pointers, values.to(corner.dtype.element_ty), mask=inside)
