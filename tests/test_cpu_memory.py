"""A temporary that grows with the batch leaves the cache, and at last is paged in on each call."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import llm_kernels as K

HIDDEN = 1024


def allocated_bytes(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        function()
    events = recorded.profiler.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


@pytest.mark.parametrize(
    "fusion",
    [
        lambda x, weight, out: K.fused_add_rms_norm_fp8_quant(x[0], x[1], weight, 0.1, out=out),
        lambda x, weight, out: K.fused_add_rms_norm_fp8_quant(x[0], None, weight, 0.1, out=out),
        lambda x, weight, out: K.fused_add_rms_norm_fp8_quant(
            x[0], x[1], weight, 0.1, weight_offset=1.0, out=out
        ),
        lambda x, weight, out: K.silu_and_mul_fp8_quant(x.view(-1, 2 * HIDDEN), HIDDEN, out=out),
    ],
    ids=["add_norm", "norm", "offset_norm", "silu"],
)
def test_a_quantising_fusion_allocates_a_row_for_each_thread(fusion):
    tokens = 64 * torch.get_num_threads()
    x, weight = torch.ones(2, tokens, HIDDEN).bfloat16(), torch.ones(HIDDEN).bfloat16()
    out = torch.empty(tokens, HIDDEN, dtype=torch.float8_e4m3fn)
    scales, rows = 4 * tokens, 4 * HIDDEN * torch.get_num_threads()
    assert scales <= allocated_bytes(lambda: fusion(x, weight, out)) <= scales + rows
