"""Our routing ops and `moe_experts` against transformers' layers, from the input to the output."""

import copy
from importlib import import_module

import pytest
import torch
import transformers
from conformance.graphs import capture

import llm_kernels as K

from .tiny import assert_same, randomise

HIDDEN, INNER, TOKENS = 128, 72, 70
DEEPSEEK = dict(n_routed_experts=32, n_group=4, topk_group=2, routed_scaling_factor=2.5)
LAYERS = {
    "Qwen3Moe": ("qwen3_moe", "SparseMoeBlock", dict(num_experts=16, norm_topk_prob=True), 8),
    "Mixtral": ("mixtral", "SparseMoeBlock", dict(num_local_experts=8), 2),
    "GptOss": ("gpt_oss", "MLP", dict(num_local_experts=12), 4),
    "DeepseekV3": ("deepseek_v3", "MoE", DEEPSEEK, 6),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    """Its values are exact in 16 bits."""
    folder, kind, options, k = LAYERS[family := request.param]
    config = getattr(transformers, f"{family}Config")(
        hidden_size=HIDDEN, intermediate_size=INNER, moe_intermediate_size=INNER,
        num_experts_per_tok=k, experts_implementation="eager", **options,
    )  # fmt: skip
    module = import_module(f"transformers.models.{folder}.modeling_{folder}")
    layer = randomise(getattr(module, family + kind)(config)).requires_grad_(False)
    if family == "DeepseekV3":
        layer.gate.e_score_correction_bias.copy_(torch.arange(32) % 5 / 16)
    layer.family, layer.k = family, k
    return layer.bfloat16().float()


def inputs(seed):
    """Large enough to reach gpt-oss's clamps."""
    x = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(seed))
    return (3 * x).bfloat16().float()


def theirs(layer, x, dtype=torch.float32):
    out = copy.deepcopy(layer).to(dtype)(x.to(dtype)[None])
    return (out[0] if layer.family == "GptOss" else out)[0].float()


def ours(layer, device, dtype):
    layer = copy.deepcopy(layer).to(device, dtype)
    experts, options = layer.experts, {}
    gate_up, down = experts.gate_up_proj, experts.down_proj
    router = layer.router if layer.family == "GptOss" else layer.gate
    if layer.family == "GptOss":  # stored transposed, with the gate's and up's rows in turn

        def halves(rows):
            return torch.cat([rows[:, ::2], rows[:, 1::2]], 1).contiguous()

        gate_up, down = halves(gate_up.mT), down.mT.contiguous()
        options = dict(activation="swigluoai", down_bias=experts.down_proj_bias)
        options["gate_up_bias"] = halves(experts.gate_up_proj_bias)
    if layer.family == "DeepseekV3":
        shared, bias = layer.shared_experts, router.e_score_correction_bias.float()
        shared_gate_up = torch.cat([shared.gate_proj.weight, shared.up_proj.weight])

    def forward(x):
        if layer.family != "DeepseekV3":
            logits = K.linear(x, router.weight, getattr(router, "bias", None))
            routing = K.topk_softmax(logits, layer.k, renormalize=True)
            return K.moe_experts(x, gate_up, down, *routing, **options)
        routing = K.grouped_topk(
            K.linear(x.float(), router.weight.float()), layer.k,
            num_groups=4, kept_groups=2, renormalize=True, bias=bias, scale=2.5,
        )  # fmt: skip
        always = K.linear(K.linear(x, shared_gate_up, activation="silu"), shared.down_proj.weight)
        return K.moe_experts(x, gate_up, down, *routing) + always

    return forward


def assert_as_close(got, layer, x):
    """By the median token, as rounding the router's logits sends a few to other experts."""
    exact, stock = theirs(layer, x), theirs(layer, x, got.dtype)
    errors, allowed = ((each.cpu() - exact).norm(dim=1) for each in (got, stock))
    assert errors.median() <= 1.1 * allowed.median()
    assert (errors > 4 * allowed.median()).sum() <= TOKENS // 10


def test_fp32(layer, device):
    x = inputs(0)
    assert_same(ours(layer, device, torch.float32)(x.to(device)).cpu() / 8, theirs(layer, x) / 8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_are_as_close_to_fp32_as_transformers(layer, device, dtype):
    x = inputs(0)
    assert_as_close(ours(layer, device, dtype)(x.to(device, dtype)), layer, x)


@pytest.mark.accelerator
def test_a_graph_follows_new_routing(layer, device):
    forward, x = ours(layer, device, torch.bfloat16), inputs(0).to(device, torch.bfloat16)
    forward(x)
    replay, out = capture(device, lambda: forward(x))
    x.copy_(inputs(1))
    replay()
    assert torch.equal(out, forward(x))
    assert_as_close(out, layer, inputs(1))
