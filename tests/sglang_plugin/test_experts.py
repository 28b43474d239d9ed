"""SGLang's runner of experts, against its PyTorch one."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.activation import GeluAndMul
from sglang.srt.layers.moe import fused_moe_native
from sglang.srt.layers.moe.moe_runner import MoeRunner, MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.runtime_context import get_exec

import llm_kernels as K
from llm_kernels.integrations._routing import Unserved
from llm_kernels.integrations._sglang import experts

from .harness import assert_near, calls

EXPERTS, HIDDEN, INNER = 4, 256, 128
SHAPES = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)


@pytest.fixture
def runner(arguments):
    layer = SimpleNamespace(runner=MoeRunner(MoeRunnerBackend.TRITON, MoeRunnerConfig()))
    experts.adopt(layer, arguments)
    return layer.runner


def routed(tokens=9):
    logits = torch.randn(tokens, EXPERTS)
    shares, ids = logits.softmax(1).topk(2)
    x = torch.randn(tokens, HIDDEN).half()
    return StandardDispatchOutput(x, None, StandardTopKOutput(shares, ids.int(), logits))


def plain():
    return TritonMoeQuantInfo(*(0.1 * torch.randn(shape).half() for shape in SHAPES))


def in_blocks():
    codes = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in SHAPES)
    first, second = (0.02 + 0.2 * torch.rand(e, n // 128, k // 128) for e, n, k in SHAPES)
    scales = dict(w13_scale=first, w2_scale=second, block_shape=[128, 128])
    return TritonMoeQuantInfo(*codes, use_fp8_w8a8=True, **scales)


def native(batch, gate_up, down, activation="silu"):
    layer = SimpleNamespace(num_experts=EXPERTS, w13_weight=gate_up.float(), w2_weight=down.float())
    config = MoeRunnerConfig(activation=activation)
    x = batch.hidden_states.float()
    return fused_moe_native.moe_forward_native(layer, x, batch.topk_output, config)


@pytest.mark.parametrize(("activation", "factor"), [("silu", None), ("gelu", 2.5)])
def test_plain_weights(activation, factor, runner, log, monkeypatch):
    # As in SGLang's Triton runner. Its PyTorch one would approximate by tanh.
    monkeypatch.setattr(fused_moe_native, "GeluAndMul", lambda: GeluAndMul("none"))
    runner.config.activation, runner.config.routed_scaling_factor = activation, factor
    batch, weights = routed(), plain()
    exact = native(batch, weights.w13_weight, weights.w2_weight, activation) * (factor or 1)
    for _ in range(2):  # the router's weights are not scaled in place
        with calls(moe_experts=1):
            assert_near(runner.run(batch, weights).hidden_states, exact, 2e-3)
    assert log() == ["llm-kernels serves experts"]


def test_another_ranks_experts_add_nothing(runner):
    batch, weights = routed(), plain()
    shares, ids, _ = batch.topk_output
    local = StandardTopKOutput(shares.clone(), ids.where(ids < 2, -1), None)
    shares[ids >= 2] = 0
    half = TritonMoeQuantInfo(weights.w13_weight[:2], weights.w2_weight[:2])
    got = runner.run(batch._replace(topk_output=local), half).hidden_states
    assert_near(got, native(batch, weights.w13_weight, weights.w2_weight), 2e-3)


def test_fp8_follows_an_update_of_the_weights(runner):
    batch, weights = routed(), in_blocks()
    pairs = (weights.w13_weight, weights.w13_scale), (weights.w2_weight, weights.w2_scale)
    for _ in range(2):
        with calls(fp8_experts=1):
            got = runner.run(batch, weights).hidden_states
        values = (
            codes.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
            for codes, scales in pairs
        )
        assert_near(got, native(batch, *values), 0.06)  # the inputs are rounded to fp8 twice
        packed = (K.pack_fp8(*pair, block=(128, 128)) for pair in pairs)
        assert torch.equal(got, K.moe_experts(batch.hidden_states, *packed, *batch.topk_output[:2]))
        weights.w2_scale.mul_(2)


@pytest.mark.parametrize(
    ("make", "field", "value", "reason"),
    [
        (plain, "activation", "relu2", "another activation"),
        (plain, "is_gated", False, "another activation"),
        (plain, "gemm1_alpha", 1.702, "another activation"),
        (plain, "gemm1_clamp_limit", 7.0, "another activation"),
        (plain, "swiglu_limit", 10.0, "another activation"),
        (plain, "apply_router_weight_on_input", True, "weights their input"),
        (plain, "no_combine", True, "sums them itself"),
        (plain, "b2", torch.ones(EXPERTS, HIDDEN), "biases"),
        (plain, "fuse_swiglu_interleaved", True, "interleaved"),
        (plain, "w2_weight", torch.ones(SHAPES[1], dtype=torch.int8), "their format"),
        (in_blocks, "block_shape", None, "their format"),
        (in_blocks, "a2_scale", torch.ones(1), "their format"),
        (in_blocks, "w2_scale", torch.ones(EXPERTS, 2, 2), "not whole"),
        (in_blocks, "w2_scale", torch.ones(EXPERTS, 2, 1, dtype=torch.int32), "another way"),
    ],
)
def test_other_calls_are_left(make, field, value, reason, runner, log, monkeypatch):
    monkeypatch.setattr(fused_moe, "fused_experts", lambda **arguments: "Triton's")
    weights = make()
    setattr(weights if hasattr(weights, field) else runner.config, field, value)
    with calls():
        assert runner.run(routed(), weights).hidden_states == "Triton's"
    (line,) = log()
    assert line.startswith("llm-kernels leaves calls of experts") and reason in line


def test_other_runners_are_left(arguments):
    def adopt(arguments=arguments, **options):
        runner = MoeRunner(MoeRunnerBackend.TRITON, MoeRunnerConfig(), **options)
        experts.adopt(SimpleNamespace(runner=runner), arguments)

    with pytest.raises(Unserved, match="Triton kernels alone"):
        adopt(lora_enabled=True)
    with pytest.raises(Unserved, match="chosen by name"):
        adopt(SimpleNamespace(moe_runner_backend="triton"))
    with get_exec().comm.override(enable_symm_mem=True), pytest.raises(Unserved, match="fused"):
        adopt()
