"""Gated activations: a function of the first half of each row, times the second half."""

import math

import triton.language as tl
from torch import Tensor

from ._launch import Kernel, tiles_in, vector_programs
from ._pieces.functions import normal_cdf, rounded_for, sigmoid
from ._pieces.planes import TILE, find_band, planes_of
from ._pieces.tiles import extent, load_tile, store_tile

__all__ = ["gelu_and_mul", "silu_and_mul"]

_TANH_SLOPE, _TANH_CUBIC = math.sqrt(8 / math.pi), 0.044715


@Kernel
def _gate(
    out: tl.tensor, out_outer: tl.int64, out_inner: tl.int64, out_line: tl.int64,
    x: tl.tensor, x_outer: tl.int64, x_inner: tl.int64, x_line: tl.int64,
    inners: tl.int64, lines: tl.int64, width: tl.int64, tiles: tl.int64,
    normal: tl.int64, slope: float, cubic: float,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a tile. A gate g keeps the share Phi(g), or sigmoid(slope g (1 + cubic g^2))."""
    across = tl.cdiv(width, COLUMNS)
    for item in range(tl.program_id(0), tiles, tl.num_programs(0)):
        outer, inner, line, rows = find_band(item // across, inners, lines, ROWS)
        first = item % across * COLUMNS
        columns = extent(width, first, COLUMNS)
        source = x + outer * x_outer + inner * x_inner + line * x_line + first
        gates = load_tile(source, x_line, rows, columns, ROWS, COLUMNS).to(tl.float32)
        if normal:
            shares = normal_cdf(gates)
        elif cubic > 0:
            shares = sigmoid(gates * slope * (gates * cubic * gates + 1.0))
        else:
            shares = sigmoid(gates)
        ups = load_tile(source + width, x_line, rows, columns, ROWS, COLUMNS).to(tl.float32)
        target = out + outer * out_outer + inner * out_inner + line * out_line + first
        store_tile(target, out_line, rows, columns, rounded_for(out, gates * shares) * ups)


def _launch(out: Tensor, input: Tensor, normal: bool, slope: float, cubic: float) -> None:
    if out.numel() == 0:
        return
    planes, width = planes_of(out), out.shape[-1]
    tiles = planes.bands(TILE) * tiles_in(width, TILE.columns)
    _gate[vector_programs(tiles)](
        *planes.of(out), *planes.of(input), *planes.counts[1:], width, tiles,
        normal, slope, cubic, *TILE,
    )  # fmt: skip


def silu_and_mul(out: Tensor, input: Tensor) -> None:
    _launch(out, input, False, 1.0, 0.0)


def gelu_and_mul(out: Tensor, input: Tensor, tanh: bool) -> None:
    _launch(out, input, not tanh, _TANH_SLOPE, _TANH_CUBIC)
