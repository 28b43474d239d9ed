"""Grouping the tokens of a mixture of experts by expert."""

from operator import index
from typing import Annotated

import torch
from torch import Tensor, int32

from .._checks import EXPERT_IDS, INDICES, INT32_MAX, signed
from .._examples import Arguments, Data, Examples
from .._op import op
from .._signature import In, Must, Out, Size, entries, limit, within

__all__ = ["moe_align_block_size"]

MAX_EXPERTS = 4096


def moe_align_block_size(
    topk_ids: Tensor,
    *,
    num_experts: int,
    block_size: int,
    expert_map: Tensor | None = None,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Groups the flat indices of `topk_ids` by expert, padding each group to whole blocks.

    Experts ascend, and so do the indices of one expert. Ids outside `[0, num_experts)` are dropped.

    Args:
        topk_ids: `[tokens, k]`, or flat: `n` expert ids in all.
        num_experts: Up to 4,096.
        block_size: Indices in a block.
        expert_map: `[num_experts]`, applied to the ids first. Experts mapped to -1 are dropped.
        out: Where to write the results. The first two need room for the worst case, which is
            `m + (n - m) // block_size` blocks with `m = min(n, num_experts)`.

    Returns:
        Three int32 vectors. `sorted_ids` has the indices, and `n` as padding and in its unused
        tail. `block_experts` has each block's expert, and -1 for unused blocks. The one element of
        `padded_count` is the used length of `sorted_ids`.

    >>> ids = torch.tensor([[2, 0], [0, -1]])
    >>> [part.tolist() for part in moe_align_block_size(ids, num_experts=3, block_size=2)]
    [[1, 2, 0, 4, 4, 4], [0, 2, -1], [4]]
    """
    if out is None:
        slots, blocks = list_lengths(topk_ids.numel(), num_experts, block_size)
        sorted_ids = topk_ids.new_empty(slots, dtype=int32)
        block_experts = topk_ids.new_empty(blocks, dtype=int32)
        padded_count = topk_ids.new_empty(1, dtype=int32)
    else:
        sorted_ids, block_experts, padded_count = out
    _moe_align_block_size.call(
        sorted_ids,
        block_experts,
        padded_count,
        topk_ids,
        num_experts,
        block_size,
        expert_map,
        False,
    )
    return sorted_ids, block_experts, padded_count


def list_lengths(n: int, buckets: int, block_size: int) -> tuple[int, int]:
    """The most slots and blocks that `n` ids can fill, or zeros if the op will refuse the sizes."""
    buckets, block_size = index(buckets), index(block_size)  # NumPy's integers would overflow
    if buckets < 1 or block_size < 1:
        return 0, 0
    # A bucket's first id opens a block, and after that it takes `block_size` ids to open another.
    if type(n) is not int:  # in a form whose lower bound torch.export can see
        blocks = torch.sym_min(n, buckets) + torch.sym_max(n - buckets, 0) // block_size
        return blocks * block_size, blocks
    blocks = min(n, buckets) + max(n - buckets, 0) // block_size
    return (0, 0) if blocks * block_size > INT32_MAX else (blocks * block_size, blocks)


def room_for(ids: str, buckets: str) -> tuple[Size, Must]:
    """The rules by which the lists are as long as `list_lengths` says."""
    n = f"{ids}.numel()"
    return Size("blocks", f"min({n}, {buckets}) + max({n} - ({buckets}), 0) // it"), Must(
        f"blocks <= {INT32_MAX} // it",
        f"fit {INT32_MAX} slots when padded",
        got=f"{{{n}}} ids in blocks of {{it}}",
        name=ids,
    )


def list_outputs(
    data: Data, ids: int, experts: int, block_size: int, mapped: bool, keep_unrouted: bool = False
) -> Arguments:
    """The example's arguments but for the ids. A map keeps some experts, under new numbers."""
    slots, blocks = list_lengths(ids, experts + keep_unrouted, block_size)
    lengths = dict(sorted_ids=slots, block_experts=blocks, padded_count=1)
    expert_map = data.integers(-1, -(-experts // 8), experts) if mapped else None
    options = dict(block_size=block_size, expert_map=expert_map, keep_unrouted=keep_unrouted)
    return options | {name: data.output(length, dtype=int32) for name, length in lengths.items()}


def _example(
    data: Data,
    tokens: int,
    experts: int = 64,
    k: int = 8,
    block_size: int = 16,
    mapped: bool = True,
    keep_unrouted: bool = False,
) -> Arguments:
    ids = data.normal(tokens, experts, dtype=torch.float32).topk(k).indices - int(keep_unrouted)
    lists = list_outputs(data, tokens * k, experts, block_size, mapped, keep_unrouted)
    return lists | dict(topk_ids=ids.to(data.index_type), num_experts=experts)


SortedIds = Annotated[
    Tensor, Out("elements", int32), limit("elements", "blocks * block_size", INT32_MAX)
]
BlockExperts = Annotated[Tensor, Out("entries", int32), limit("entries", "blocks", INT32_MAX)]
PaddedCount = Annotated[Tensor, Out("1", int32)]
BlockSize = Annotated[int, within(1, INT32_MAX)]


def local_ids(topk_ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """The ids as int64, through the map if there is one. An id outside the map becomes -1."""
    ids = signed(topk_ids).long()
    if expert_map is None:
        return ids
    none = len(expert_map)
    table = torch.nn.functional.pad(expert_map.long(), (0, 1), value=-1)
    return table[ids.masked_fill((ids < 0) | (ids > none), none)]


@op(
    args="MoeAlignArgs",
    examples=Examples(
        _example,
        {"DeepSeek-V3": dict(experts=256, mapped=False)},
        {"plain": dict(mapped=False), "unrouted": dict(mapped=False, keep_unrouted=True)},
    ),
    flops="0",
)
def _moe_align_block_size(
    sorted_ids: SortedIds,
    block_experts: BlockExperts,
    padded_count: PaddedCount,
    topk_ids: Annotated[
        Tensor, In("tokens, k | tokens", EXPERT_IDS, "any"), entries(-1, "num_experts")
    ],
    num_experts: Annotated[int, within(1, MAX_EXPERTS)],
    block_size: Annotated[BlockSize, room_for("topk_ids", "num_experts + keep_unrouted")],
    expert_map: Annotated[
        Tensor,
        In("num_experts", INDICES, "any"),
        Must("not keep_unrouted", "be None with keep_unrouted", got="a tensor"),
        entries(-1, "num_experts"),
    ]
    | None,
    keep_unrouted: bool = False,
) -> None:
    ids = local_ids(topk_ids, expert_map).flatten()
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
