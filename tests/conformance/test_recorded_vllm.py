"""Calls that vLLM's own kernels answered, replayed through the drop-in module."""

from pathlib import Path

import pytest
import torch

from llm_kernels.compat import vllm

from .compare import assert_agree, assert_all_same_bits, assert_same_bits

CALLS = torch.load(Path(__file__).parents[1] / "data" / "vllm-0.35.0-calls.pt", weights_only=True)

# vLLM's shrink sums in an order of its own, and its expand rounds twice.
TOLERANCES = {"sgmv_shrink": 1e-4, "sgmv_expand_slice": 2e-2}


def moved(value, device):
    """A copy with the same strides and offset, which `to` would not keep."""
    if not torch.is_tensor(value):
        return value
    storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
    copy = storage.to(device, copy=True)
    return copy.as_strided(value.shape, value.stride(), value.storage_offset())


def in_ascending_order(sorted_ids, block_experts, block_size):
    """vLLM leaves the order within an expert to a race."""
    experts = block_experts.repeat_interleave(block_size)[: len(sorted_ids)]
    _, counts = experts.unique_consecutive(return_counts=True)
    return torch.cat([group.sort().values for group in sorted_ids.split(counts.tolist())])


def test_all_calls_are_there():
    assert len(CALLS) == 47


@pytest.mark.parametrize("call", CALLS, ids=[f"{n}-{call['op']}" for n, call in enumerate(CALLS)])
def test_recorded_call(device, call):
    op, changed = call["op"], call["changed"]
    args = [moved(arg, device) for arg in call["args"]]
    result = getattr(vllm, op)(*args)

    for position, before in enumerate(call["args"]):
        if torch.is_tensor(before) and position not in changed:
            assert_same_bits(args[position].cpu(), before)
    got, want = [args[position].cpu() for position in changed], list(changed.values())
    if op == "scaled_fp8_quant":
        assert_all_same_bits([tensor.cpu() for tensor in result], call["result"])
    elif op == "awq_dequantize":
        assert_same_bits(result.cpu(), call["result"])
    elif op == "moe_align_block_size":
        assert_all_same_bits(got, [in_ascending_order(*want[:2], args[2]), *want[1:]])
    elif op in TOLERANCES:
        torch.testing.assert_close(got, want, rtol=TOLERANCES[op], atol=TOLERANCES[op])
    else:
        assert_agree(got, want)
    assert (result is None) == (call["result"] is None)
