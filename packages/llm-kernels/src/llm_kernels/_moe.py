"""Mixtures of experts: group tokens by expert, and sum the answers."""

from torch import Tensor, int32

from kernels_common._moe import aligned_size

from . import _ops
from ._errors import refuse_shape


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
        size = aligned_size(topk_ids.numel(), num_experts, block_size)
        sorted_ids = topk_ids.new_empty(size, dtype=int32)
        block_experts = topk_ids.new_empty(size // block_size, dtype=int32)
        padded_count = topk_ids.new_empty(1, dtype=int32)
    else:
        sorted_ids, block_experts, padded_count = out
    _ops.moe_align_block_size(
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


def moe_sum(
    input: Tensor,
    *,
    scale: float = 1.0,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns `scale` times the sum of each token's `k` slots, `[tokens, hidden]`.

    The sum is in fp32 and in slot order.

    Args:
        input: `[tokens, k, hidden]`, with any strides.
        scale: Multiplies the sum.
        topk_ids: `[tokens, k]`. A slot with a negative id is not read.
        expert_map: `[experts]`; needs `topk_ids`. A slot whose id lies past the map, or is mapped
            below 0, is not read either.
        out: Where to write the sum.

    >>> slots = torch.tensor([[[1.0], [2.0], [float("nan")]]])
    >>> moe_sum(slots, scale=0.5, topk_ids=torch.tensor([[4, 0, -1]]))
    tensor([[1.5000]])
    """
    if out is None:
        if input.dim() != 3:
            refuse_shape("moe_sum", "input", "[tokens, k, hidden]", input)
        tokens, _, hidden = input.shape
        out = input.new_empty(tokens, hidden)
    _ops.moe_sum(out, input, scale, topk_ids, expert_map)
    return out
