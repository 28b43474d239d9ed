"""Mixture of experts: grouping tokens by expert, and summing the experts' results."""

from typing import Any

import torch
from torch import Tensor

from ._checks import (
    EXPERT_IDS,
    FLOATS,
    INDICES,
    INT32_MAX,
    Arg,
    expect_finite,
    expect_range,
    holds,
    refuse,
    signed,
)
from ._op import Op

_ALIGN = "moe_align_block_size"
MAX_EXPERTS = 4096


def aligned_size(n: int, buckets: int, block_size: int) -> int:
    """Return the most slots that `n` ids can fill once each bucket is padded to whole blocks.

    `n` may be symbolic. Raises RuntimeError as `moe_align_block_size` does if there is no bucket,
    `block_size` is out of range or the result is past int32, so that nothing is allocated in vain.
    """
    return aligned_size_for(_ALIGN, "topk_ids", n, buckets, block_size)


def aligned_size_for(op: str, name: str, n: int, buckets: int, block_size: int) -> int:
    if not (buckets >= 1 and 1 <= block_size <= INT32_MAX):
        if buckets < 1:
            expect_range(op, "num_experts", buckets, 1, MAX_EXPERTS)
        expect_range(op, "block_size", block_size, 1, INT32_MAX)
    # A bucket's first id opens a block, and after that it takes `block_size` ids to open another.
    used = min(n, buckets) if type(n) is int else torch.sym_min(n, buckets)
    size = block_size * (used + (n - used) // block_size)
    if not holds(size <= INT32_MAX):
        expectation = f"fit {INT32_MAX} slots when padded"
        refuse(op, name, expectation, f"{n} ids in blocks of {block_size}")
    return size


def _check_list(output: Arg, least: int) -> None:
    output.expect_dtype(torch.int32)
    output.expect_dims(1, 1, "[length]")
    output.expect_count(output.shape[0], least, INT32_MAX, "elements")
    output.expect_rows()


def check_align(
    sorted_ids: Arg,
    block_experts: Arg,
    padded_count: Arg,
    topk_ids: Arg,
    num_experts: int,
    block_size: int,
    expert_map: Arg | None,
    keep_unrouted: bool,
) -> None:
    topk_ids.expect_dtype(*EXPERT_IDS)
    topk_ids.expect_dims(1, 2, "[tokens, k] or [tokens]")
    op, n = topk_ids.op, topk_ids.tensor.numel()
    expect_range(op, "num_experts", num_experts, 1, MAX_EXPERTS)
    slots = aligned_size_for(op, topk_ids.name, n, num_experts + int(keep_unrouted), block_size)
    _check_list(sorted_ids, slots)
    _check_list(block_experts, slots // block_size)
    padded_count.expect_dtype(torch.int32)
    padded_count.expect_shape(1)
    if expert_map:
        if keep_unrouted:
            expert_map.refuse("be None with keep_unrouted", "a tensor")
        expert_map.expect_dtype(*INDICES)
        expert_map.expect_shape(num_experts)


def _check_align_indices(*args: Any) -> None:
    topk_ids, num_experts, _, expert_map = args[3:7]
    for ids in filter(None, (topk_ids, expert_map)):
        ids.expect_entries(-1, num_experts - 1)


def _local_ids(topk_ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """The ids as int64, through the map if there is one. An id outside the map becomes -1."""
    ids = signed(topk_ids).long()
    if expert_map is None:
        return ids
    none = len(expert_map)
    table = torch.nn.functional.pad(expert_map.long(), (0, 1), value=-1)
    return table[ids.masked_fill((ids < 0) | (ids > none), none)]


def _align(
    sorted_ids: Tensor,
    block_experts: Tensor,
    padded_count: Tensor,
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    expert_map: Tensor | None,
    keep_unrouted: bool,
) -> None:
    ids = _local_ids(topk_ids, expert_map).flatten()
    n, device = len(ids), ids.device
    lowest = -1 if keep_unrouted else 0
    # Dropped ids sort last, as the expert `num_experts`.
    ids, order = ids.masked_fill((ids < lowest) | (ids > num_experts), num_experts).sort(
        stable=True
    )
    starts = torch.searchsorted(ids, torch.arange(lowest, num_experts + 1, device=device))
    blocks = (starts.diff() + block_size - 1) // block_size
    first_block = torch.nn.functional.pad(blocks.cumsum(0), (1, 0))

    slot = torch.arange(n, device=device) + (first_block * block_size - starts)[ids - lowest]
    spare = len(sorted_ids)
    slots = order.new_full((spare + 1,), n)
    slots[slot.masked_fill_(ids == num_experts, spare)] = order
    sorted_ids.copy_(slots[:spare])

    block = torch.arange(len(block_experts), device=device)
    expert = torch.searchsorted(first_block[1:], block, right=True) + lowest
    block_experts.copy_(expert.masked_fill_(expert == num_experts, -1))
    padded_count.copy_(first_block[-1:] * block_size)


def _check_sum(
    out: Arg, input: Arg, scale: float, topk_ids: Arg | None, expert_map: Arg | None
) -> None:
    input.expect_dtype(*FLOATS)
    input.expect_dims(3, 3, "[tokens, k, hidden]")
    tokens, k, hidden = input.shape
    input.expect_count(k, 0, MAX_EXPERTS, "slots")
    out.expect_dtype_of(input)
    out.expect_matrix(tokens, hidden)
    if topk_ids:
        topk_ids.expect_dtype(*EXPERT_IDS)
        topk_ids.expect_shape(tokens, k)
    if expert_map:
        if not topk_ids:
            expert_map.refuse("come with topk_ids", "topk_ids=None")
        expert_map.expect_dtype(*INDICES)
        expert_map.expect_dims(1, 1, "[experts]")
    expect_finite(out.op, "scale", scale)


def _check_sum_indices(
    out: Arg, input: Arg, scale: float, topk_ids: Arg | None, expert_map: Arg | None
) -> None:
    if topk_ids:
        topk_ids.expect_entries(-1, expert_map.shape[0] - 1 if expert_map else None)
    if expert_map:
        expert_map.expect_entries(-1, None)


def _sum(
    out: Tensor, input: Tensor, scale: float, topk_ids: Tensor | None, expert_map: Tensor | None
) -> None:
    if topk_ids is not None:
        input = input.masked_fill(_local_ids(topk_ids, expert_map)[..., None] < 0, 0)
    total = out.new_zeros(out.shape, dtype=torch.float32)
    for slot in input.unbind(1):  # torch.sum would choose its own order
        total += slot
    out.copy_(total if scale == 1 else total.mul_(scale))


ALIGN_OP = Op(
    _ALIGN,
    "Tensor(a!) sorted_ids, Tensor(b!) block_experts, Tensor(c!) padded_count, "
    "Tensor topk_ids, int num_experts, int block_size, Tensor? expert_map, "
    "bool keep_unrouted=False",
    check=check_align,
    check_indices=_check_align_indices,
    reference=_align,
)
Op(
    "moe_sum",
    "Tensor(a!) out, Tensor input, float scale, Tensor? topk_ids, Tensor? expert_map",
    check=_check_sum,
    check_indices=_check_sum_indices,
    reference=_sum,
)
