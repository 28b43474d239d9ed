"""Routing for mixtures of experts: choose experts, group tokens by expert, sum the answers."""

from torch import Tensor, float32, int32

from kernels_common.moe import aligned_size

from . import _ops
from ._errors import refuse, refuse_shape


def topk_softmax(
    logits: Tensor,
    k: int,
    *,
    renormalize: bool = False,
    bias: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes a softmax over each row and returns its `k` best entries, best first.

    A tie goes to the lowest index. A row with NaN or +inf, or all -inf, gets `k` distinct ids with
    weight 0.

    Args:
        logits: `[tokens, experts]`, with up to 4,096 experts.
        k: From 1 to `experts`.
        renormalize: Scale each row's weights to sum to 1.
        bias: fp32 `[experts]`, added to the probabilities for the choice, not for the weights.
        out: Where to write `(weights, ids)`; these ids may also be int64 or uint32.

    Returns:
        fp32 weights and int32 expert ids, both `[tokens, k]`.

    >>> topk_softmax(torch.tensor([[0.0, 3.0, 1.0, 3.0]]), 2, renormalize=True)
    (tensor([[0.5000, 0.5000]]), tensor([[1, 3]], dtype=torch.int32))
    """
    if out is None:
        if logits.dim() != 2:
            refuse_shape("topk_softmax", "logits", "[tokens, experts]", logits)
        tokens, experts = logits.shape
        if not 1 <= k <= experts:
            refuse("topk_softmax", "k", f"be from 1 to {experts}", k)
        weights = logits.new_empty(tokens, k, dtype=float32)
        ids = logits.new_empty(tokens, k, dtype=int32)
    else:
        weights, ids = out
        if weights.dim() == 2 and weights.shape[1] != k:
            refuse("topk_softmax", "k", f"be {weights.shape[1]}, as in out", k)
    _ops.topk_softmax(weights, ids, logits, renormalize, bias, None, None, None, 0.0)
    return weights, ids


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
        out: Where to write the results. `sorted_ids` needs room for the worst case, which is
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
        expert_map: `[experts]`; needs `topk_ids`. Nor is a slot whose id lies past the map, or is
            mapped below 0.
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
