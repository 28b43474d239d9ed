"""The sum of each token's results from its experts."""

import triton.language as tl
from torch import Tensor

from ._launch import Kernel, matrix, tiles_in, vector_programs
from ._pieces.indices import as_words, is_within, load_index
from ._pieces.tiles import extent, load_row, load_strided, store_row

__all__ = ["moe_sum"]

# A strided element takes 32 bytes of the unified buffer.
_COLUMNS, _STRIDED_COLUMNS = 4096, 512


@Kernel
def _sum_slots(
    out: tl.tensor, out_stride: tl.int64,
    x: tl.tensor, token_stride: tl.int64, slot_stride: tl.int64, column_stride: tl.int64,
    tokens: tl.int64, slots: tl.int64, width: tl.int64, scale: float,
    ids: tl.tensor, ids_token: tl.int64, ids_slot: tl.int64, wide_ids: tl.int64, routed: tl.int64,
    expert_map: tl.tensor, map_stride: tl.int64, wide_map: tl.int64, mapped: tl.int64,
    experts: tl.int64,
    COLUMNS: tl.constexpr, STRIDED: tl.constexpr,
) -> None:  # fmt: skip
    """An item is some columns of one token, so that a scalar branch skips a slot unread."""
    across = tl.cdiv(width, COLUMNS)
    for item in range(tl.program_id(0), tokens * across, tl.num_programs(0)):
        token = item // across
        first = item % across * COLUMNS
        columns = extent(width, first, COLUMNS)
        source = x + token * token_stride + first * column_stride
        total = tl.zeros((COLUMNS,), tl.float32)
        for slot in range(slots):
            expert = tl.full((), 0, tl.int64)
            if routed:
                expert = load_index(ids + token * ids_token + slot * ids_slot, wide_ids)
                if mapped:
                    if is_within(expert, experts):
                        expert = load_index(expert_map + expert * map_stride, wide_map)
                    else:
                        expert = tl.full((), -1, tl.int64)
            if expert >= 0:
                if STRIDED:
                    row = load_strided(source + slot * slot_stride, column_stride, columns, COLUMNS)
                else:
                    row = load_row(source + slot * slot_stride, columns, COLUMNS)
                total += row.to(tl.float32)
        store_row(out + token * out_stride + first, columns, total * scale)


def moe_sum(
    out: Tensor, input: Tensor, scale: float, topk_ids: Tensor | None, expert_map: Tensor | None
) -> None:
    if out.numel() == 0:
        return
    tokens, _, width = input.shape
    strided = input.stride(2) != 1 and width > 1
    columns = _STRIDED_COLUMNS if strided else _COLUMNS
    _sum_slots[vector_programs(tokens * tiles_in(width, columns))](
        *matrix(out), input, *input.stride(), *input.shape, scale,
        *as_words(topk_ids, out, dims=2), topk_ids is not None,
        *as_words(expert_map, out), expert_map is not None,
        0 if expert_map is None else len(expert_map), columns, strided,
    )  # fmt: skip
