"""vLLM's MoE and AWQ code reaches our ops through `_custom_ops`."""

from types import SimpleNamespace

import pytest
import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import (
    fused_grouped_topk,
    grouped_topk,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceContiguous,
)
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig, AutoAWQLinearMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack

from .harness import calls

pytestmark = pytest.mark.usefixtures("plugin")


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_topk(scoring, renormalize):
    logits = torch.randn(9, 16)
    with calls(**{f"topk_{scoring}": 1}):
        weights, ids, _ = fused_topk(logits, logits, 3, renormalize, scoring_func=scoring)
    best = (logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()).topk(3)
    assert ids.tolist() == best.indices.tolist()
    total = best.values.sum(-1, keepdim=True) if renormalize else 1
    torch.testing.assert_close(weights, best.values / total)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_grouped_topk(scoring):
    logits = torch.randn(9, 32)
    options = {
        "num_expert_group": 4,
        "topk_group": 2,
        "scoring_func": scoring,
        "routed_scaling_factor": 2.5,
        "e_score_correction_bias": torch.rand(32) / 10,
    }
    with calls(), torch.compiler.set_stance("force_eager"):
        expected = grouped_topk(logits, logits, 4, True, **options)
    with calls(grouped_topk=1):
        got = fused_grouped_topk(logits, logits, 4, True, **options)
    dense = [torch.zeros(9, 32).scatter(1, ids.long(), weights) for weights, ids in (got, expected)]
    torch.testing.assert_close(*dense)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("mapping", ["none", "before", "after"])
def test_alignment(mapping, tokens):
    ids = torch.rand(tokens, 6).topk(2).indices.int()
    local = list(range(6)) if mapping == "none" else [0, -1, 1, -1, 2, 3]
    expert_map = None if mapping == "none" else torch.tensor(local, dtype=torch.int32)
    with calls(moe_align_block_size=1):
        slots, experts, count = moe_align_block_size(
            ids, 4, 6, expert_map, ignore_invalid_experts=mapping == "before"
        )
    expected_slots, expected_experts = [], []
    for expert in range(6):
        if local[expert] >= 0 or mapping == "after":
            mine = (ids.flatten() == expert).nonzero().flatten().tolist()
            mine += [ids.numel()] * (-len(mine) % 4)
            expected_slots += mine
            expected_experts += [local[expert]] * (len(mine) // 4)
    assert slots[:count].tolist() == expected_slots
    assert experts[: count // 4].tolist() == expected_experts


def test_sum():
    outputs, weights = torch.randn(5, 3, 32), torch.rand(5, 3)
    expected = (outputs * weights[..., None]).sum(1)
    ids = torch.zeros(5, 3, dtype=torch.int32)
    with calls(moe_sum=1):
        got = TopKWeightAndReduceContiguous().apply(None, outputs, weights, ids, False)
    torch.testing.assert_close(got, expected)


def test_fp8_of_an_expert_input():
    x = torch.randn(5, 32)
    with calls(fp8_quant_per_token=1):
        codes, scales = moe_kernel_quantize_input(x, None, torch.float8_e4m3fn, True)
    torch.testing.assert_close(scales, x.abs().amax(-1, keepdim=True) / 448)
    assert torch.equal(codes.float(), (x / scales).to(codes.dtype).float())


def test_awq_linear():
    codes, zeros, scales = (
        torch.randint(16, (64, 32)),
        torch.randint(16, (2, 32)),
        torch.rand(2, 32),
    )
    layer = SimpleNamespace(
        qweight=awq_pack(codes, 4, 64, 32), qzeros=awq_pack(zeros, 4, 2, 32), scales=scales
    )
    method = AutoAWQLinearMethod(AutoAWQConfig(4, 32, True, False))
    x = torch.randn(256, 64)  # with fewer tokens, vLLM takes its fused GEMM
    with calls(awq_dequantize=1):
        got = method.apply(layer, x)
    weight = (codes - zeros.repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)
    torch.testing.assert_close(got, x @ weight)


def test_scatter_idx_is_left_to_vllm(kernel):
    theirs = kernel("_moe_C", "moe_align_block_size")
    with calls():
        outputs = moe_align_block_size(torch.zeros(3, 2).int(), 4, 6, return_scatter_idx=True)
    assert [call[-1] is outputs[-1] for call in theirs] == [True]


def test_a_weight_for_each_row_is_left_to_vllm(kernel):
    theirs = kernel("_C", "rms_norm")
    out, x, weight = torch.empty(2, 3, 8), torch.ones(2, 3, 8), torch.ones(2, 8)
    with calls():
        _custom_ops.rms_norm(out, x, weight, 1e-6)
    assert theirs == [(out, x, weight, 1e-6)]


def test_a_device_without_a_backend_is_left_to_vllm(kernel):
    theirs = kernel("_moe_C", "moe_sum")
    x, out = torch.empty(2, 3, 8, device="meta"), torch.empty(2, 8, device="meta")
    with calls():
        _custom_ops.moe_sum(x, out)
    assert theirs == [(x, out, None, None)]


def test_a_wrong_call_raises_instead_of_reaching_vllm(kernel):
    theirs = kernel("_moe_C", "moe_sum")
    with pytest.raises(RuntimeError, match="moe_sum: out must have shape"):
        _custom_ops.moe_sum(torch.ones(2, 3, 8), torch.empty(2, 7))
    assert theirs == []
