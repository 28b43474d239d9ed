"""Experts with plain 16-bit weights, through Huawei's grouped matrix product.

This holds no kernel of ours. It keeps to what torch_npu documents for `npu_grouped_matmul` with one
input, one weight and one result, and declines any other call.
"""

from typing import Any

import torch
from torch import Tensor

from kernels_common import ALL_OPS, Op
from kernels_common._ops.moe_align import local_ids
from kernels_common._product import gated

_INNER_LIMIT = 65_536  # what a product sums over must be shorter
_ONE_RESULT, _BY_ROWS, _CUMULATIVE = 2, 0, 0  # split_item, group_type and group_list_type


def _multiply(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each expert's rows, which stop at its entry of `ends`, times its transposed weight."""
    results: list[Tensor] = torch.ops.npu.npu_grouped_matmul(
        [rows], [weights.mT], group_list=ends,
        split_item=_ONE_RESULT, group_type=_BY_ROWS, group_list_type=_CUMULATIVE,
    )  # fmt: skip
    return results[0]


def _run(step: Op, *args: Any) -> None:
    step.overload(*args)


def grouped_experts(
    out: Tensor, input: Tensor, gate_up: Tensor, down: Tensor,
    topk_weights: Tensor, topk_ids: Tensor, expert_map: Tensor | None,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, activation: int,
    lora_indices: Tensor | None, *lora: Any,
) -> Any:  # fmt: skip
    (tokens, k), (experts, hidden, inner) = topk_ids.shape, down.shape
    plain = gate_up_bias is None and down_bias is None and lora_indices is None
    fits = input.itemsize == 2 and tokens * k * hidden > 0 and max(hidden, inner) < _INNER_LIMIT
    # The operator takes a dense weight or the transpose of one, and would copy any other.
    if not (plain and fits and gate_up.is_contiguous() and down.is_contiguous()):
        return NotImplemented
    ids = local_ids(topk_ids, expert_map)
    unrouted = (ids < 0) | (ids >= experts)
    # The groups must cover all rows, so the last expert also takes the slots that the sum skips.
    # In fp32, as the vector unit sorts no integers.
    ordered, order = ids.masked_fill(unrouted, experts - 1).flatten().float().sort(stable=True)
    numbers = torch.arange(experts, dtype=torch.float32, device=ids.device)
    ends = torch.searchsorted(ordered, numbers, right=True)
    halves = _multiply(input.index_select(0, order // k), gate_up, ends)
    results = _multiply(gated(_run, halves, activation), down, ends)
    slots = torch.empty_like(results).index_copy_(0, order, results).view(tokens, k, hidden)
    _run(ALL_OPS["moe_weighted_sum"], out, slots, 1.0, -unrouted.int(), None, topk_weights)
    return None
