"""LoRA. Shrink and expand are one product, `out[rows] = x[rows] @ weights[adapter].T`.

Its `depth` is the dimension that is summed over, and its `width` the number of output columns. One
program sums the whole depth of a tile, so the result does not depend on the order of programs.
"""

import torch
import triton.language as tl
from torch import Tensor

from ._launch import Kernel, Tile, cube_programs, matrix, piece, tiles_in, vector_programs
from ._pieces.indices import as_words, is_within, load_index
from ._pieces.reductions import larger, row_amax
from ._pieces.tiles import extent, load_row, load_tile, store_tile

__all__ = ["add_lora", "bgmv_expand", "bgmv_shrink", "sgmv_expand", "sgmv_shrink"]

# Tiles of the weights, width by depth. bgmv takes the first that spans the depth, or the last.
_BGMV_TILES = (Tile(256, 16), Tile(64, 128), Tile(16, 512))
_SGMV_SHRINK_TILE, _SGMV_EXPAND_TILE = Tile(64, 256), Tile(128, 64)
_SGMV_TOKENS = 32


@piece
def _write(
    corner: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    product: tl.tensor,
    accumulate: tl.tensor,
) -> None:
    if accumulate:
        base = load_tile(corner, stride, rows, columns, product.shape[0], product.shape[1])
        product += base.to(tl.float32)
    store_tile(corner, stride, rows, columns, product)


@Kernel
def _bgmv(
    x: tl.tensor, x_stride: tl.int64,
    out: tl.tensor, out_stride: tl.int64,
    weights: tl.tensor, adapter_stride: tl.int64, weights_stride: tl.int64,
    indices: tl.tensor, indices_stride: tl.int64, wide_indices: tl.int64,
    tokens: tl.int64, adapters: tl.int64, width: tl.int64, depth: tl.int64,
    scale: float, accumulate: tl.int64, clear_idle: tl.int64,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """An item is some columns of one token. Tokens share no weights, so the vector cores do it."""
    across = tl.cdiv(width, WIDTH)
    for item in range(tl.program_id(0), tokens * across, tl.num_programs(0)):
        token = item // across
        first = item % across * WIDTH
        columns = extent(width, first, WIDTH)
        corner = out + token * out_stride + first
        adapter = load_index(indices + token * indices_stride, wide_indices)
        if is_within(adapter, adapters):
            row = x + token * x_stride
            lines = weights + adapter * adapter_stride + first * weights_stride
            sums = tl.zeros((WIDTH, DEPTH), tl.float32)
            for done in range(0, depth, DEPTH):
                terms = extent(depth, done, DEPTH)
                left = load_row(row + done, terms, DEPTH).to(tl.float32)
                right = load_tile(lines + done, weights_stride, columns, terms, WIDTH, DEPTH)
                sums += right.to(tl.float32) * left[None, :]
            _write(corner, out_stride, 1, columns, (tl.sum(sums, 1) * scale)[None, :], accumulate)
        elif clear_idle:
            store_tile(corner, out_stride, 1, columns, tl.zeros((1, WIDTH), tl.float32))


@piece
def _fp16_units(amax: tl.tensor) -> tl.tensor:
    """1 for a row whose amax is a normal fp16 number, else a power of two in which it is one.

    A row with an infinity gets the largest unit, so that none of its finite values overflows.
    """
    power = (amax.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    power = tl.where(amax < float("inf"), power, 2.0**127)
    outside = (amax < 2.0**-14) | (amax > 65504.0)
    return tl.where(outside, larger(power * 2.0**-14, 2.0**-126), 1.0)


@Kernel
def _sgmv(
    x: tl.tensor, x_stride: tl.int64,
    out: tl.tensor, out_stride: tl.int64,
    weights: tl.tensor, adapter_stride: tl.int64, weights_stride: tl.int64,
    indices: tl.tensor, indices_stride: tl.int64, wide_indices: tl.int64,
    tokens: tl.int64, adapters: tl.int64, width: tl.int64, depth: tl.int64,
    scale: float, accumulate: tl.int64, clear_idle: tl.int64,
    lengths: tl.tensor, lengths_stride: tl.int64, wide_lengths: tl.int64, segments: tl.int64,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, TO_FP16: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a tile of the output inside one segment, multiplied on the cube unit.

    Every program walks the lengths, and items are dealt out in turn across the segments. So a long
    segment spreads over all cores, and so do many short ones, with a grid that no length affects.
    `TO_FP16` says that fp32 rows meet fp16 weights, whose range they may exceed at either end.
    """
    programs = tl.num_programs(0).to(tl.int64)
    turn = tl.program_id(0).to(tl.int64)  # this program's first item in the next segment
    across = tl.cdiv(width, WIDTH)
    left_over = tokens
    # The rows that no segment covers make one more, which has no adapter.
    for segment in range(segments + 1):
        length = left_over
        listed = segments > segment
        if listed:
            length = load_index(lengths + segment * lengths_stride, wide_lengths)
        if length > 0:
            length = tl.minimum(length, left_over)
            adapter = adapters
            if listed:
                adapter = load_index(indices + segment * indices_stride, wide_indices)
            items = tl.cdiv(length, TOKENS) * across
            for item in range(turn, items, programs):
                within = item // across * TOKENS
                token = tokens - left_over + within
                first = item % across * WIDTH
                rows = extent(length, within, TOKENS)
                columns = extent(width, first, WIDTH)
                corner = out + token * out_stride + first
                if is_within(adapter, adapters):
                    source = x + token * x_stride
                    lines = weights + adapter * adapter_stride + first * weights_stride
                    if TO_FP16:
                        units = _fp16_units(row_amax(source, x_stride, rows, depth, TOKENS, DEPTH))
                    sums = tl.zeros((TOKENS, WIDTH), tl.float32)
                    for done in range(0, depth, DEPTH):
                        terms = extent(depth, done, DEPTH)
                        left = load_tile(source + done, x_stride, rows, terms, TOKENS, DEPTH)
                        if TO_FP16:
                            left /= units[:, None]
                        right = load_tile(
                            lines + done, weights_stride, columns, terms, WIDTH, DEPTH
                        )
                        sums = tl.dot(left.to(right.dtype), tl.trans(right), sums)
                    if TO_FP16:
                        sums *= units[:, None]
                    _write(corner, out_stride, rows, columns, sums * scale, accumulate)
                elif clear_idle:
                    zeros = tl.zeros((TOKENS, WIDTH), tl.float32)
                    store_tile(corner, out_stride, rows, columns, zeros)
            turn = (turn + programs - items % programs) % programs
            left_over -= length


def _multiply(
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    seq_lens: Tensor | None,
    indices: Tensor,
    *,
    shrink: bool,
    scale: float = 1.0,
    accumulate: bool = False,
) -> None:
    (tokens, width), depth = out.shape, x.shape[1]
    if out.numel() == 0 or weights.numel() == 0:
        if shrink:
            out.zero_()
        return
    arguments = (
        *matrix(x), *matrix(out), *matrix(weights), weights.stride(-2), *as_words(indices, x),
        tokens, len(weights), width, depth, scale, accumulate, shrink,
    )  # fmt: skip
    if seq_lens is None:
        tile = next((tile for tile in _BGMV_TILES if depth <= tile.columns), _BGMV_TILES[-1])
        _bgmv[vector_programs(tokens * tiles_in(width, tile.rows))](*arguments, *tile)
        return
    tile = _SGMV_SHRINK_TILE if shrink else _SGMV_EXPAND_TILE
    # Each end of a segment may split a tile.
    most_down = min(tokens, tiles_in(tokens, _SGMV_TOKENS) + len(seq_lens))
    to_fp16 = (x.dtype, weights.dtype) == (torch.float32, torch.float16)
    _sgmv[cube_programs(most_down * tiles_in(width, tile.rows))](
        *arguments, *as_words(seq_lens, x), len(seq_lens), _SGMV_TOKENS, *tile, to_fp16
    )


def sgmv_shrink(
    input: Tensor,
    weights: Tensor,
    out: Tensor,
    seq_lens: Tensor | None,
    indices: Tensor,
    scale: float,
) -> None:
    _multiply(input, weights, out, seq_lens, indices, shrink=True, scale=scale)


def sgmv_expand(
    input: Tensor,
    weights: Tensor,
    out: Tensor,
    seq_lens: Tensor | None,
    indices: Tensor,
    offset: int,
    accumulate: bool,
) -> None:
    if len(out):  # or its strides may be too large to slice by
        columns = out.narrow(1, offset, weights.shape[-2])
        _multiply(input, weights, columns, seq_lens, indices, shrink=False, accumulate=accumulate)


def bgmv_shrink(input: Tensor, weights: Tensor, out: Tensor, indices: Tensor, scale: float) -> None:
    sgmv_shrink(input, weights, out, None, indices, scale)


def bgmv_expand(
    input: Tensor, weights: Tensor, out: Tensor, indices: Tensor, offset: int, accumulate: bool
) -> None:
    sgmv_expand(input, weights, out, None, indices, offset, accumulate)


def add_lora(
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
        if width := up.shape[-2]:
            low_rank = input.new_empty(len(input), down.shape[-2], dtype=torch.float32)
            sgmv_shrink(input, down, low_rank, seq_lens, indices, scale)
            sgmv_expand(low_rank, up, out, seq_lens, indices, offset, accumulate=True)
            offset += width
