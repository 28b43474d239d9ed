"""accelerate() on the families that differ from Llama, and on their experts."""

import io
from collections import Counter
from contextlib import ExitStack

import pytest
import torch
import transformers

from kernels_common import ALL_OPS
from kernels_common._tiers import tiers_of
from llm_kernels.integrations import _serving, accelerate

from . import tiny
from .test_hooks import Log
from .tiny import NAMES, OurCalls, assert_as_close, assert_same, logits, prompts

ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = ROUTED | {
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 8,
    "v_head_dim": 24,
}
WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
SPARSE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SCALED = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "llama_4_scaling_beta": 0.5}
SCALED |= {"original_max_position_embeddings": 2}
# The family, its options, and its calls of norms, rotary, activations and experts.
CASES = {
    "Gemma2": ("Gemma2", WINDOWS | {"attn_logit_softcapping": 0.2}, (9, 2, 2, 0)),
    "Gemma3": ("Gemma3", WINDOWS, (13, 2, 2, 0)),
    "Phi3": ("Phi3", {}, (5, 2, 2, 0)),
    "Phi3, partial": ("Phi3", {"partial_rotary_factor": 0.75}, (5, 2, 2, 0)),
    "SmolLM3": ("SmolLM3", {"no_rope_layers": [1, 0]}, (5, 1, 2, 0)),
    "Ministral": ("Ministral", WINDOWS, (5, 2, 2, 0)),
    "Ministral3": ("Ministral3", {"rope_parameters": SCALED}, (5, 2, 2, 0)),
    "Mixtral": ("Mixtral", ROUTED, (5, 2, 0, 2)),
    "Mixtral, gelu": ("Mixtral", ROUTED | {"hidden_act": "gelu"}, (5, 2, 0, 2)),
    "Qwen3Moe": ("Qwen3Moe", SPARSE | {"mlp_only_layers": [0]}, (9, 2, 1, 1)),
    "DeepseekV3": ("DeepseekV3", LATENT, (9, 2, 2, 1)),
    "DeepseekV3, halves": (
        "DeepseekV3",
        LATENT | {"rope_interleave": False, "q_lora_rank": None},
        (7, 2, 2, 1),
    ),
    "GptOss": ("GptOss", ROUTED | WINDOWS, (5, 2, 0, 0)),
}
FAMILIES = [name for name in CASES if "," not in name]


def build(device, case, dtype=torch.float32):
    family, options, _ = CASES[case]
    config = getattr(transformers, f"{family}{'Text' * (family == 'Gemma3')}Config")
    model = getattr(transformers, f"{family}ForCausalLM")(config(**tiny.SIZES | options))
    return tiny.randomise(model).to(device, dtype)


@pytest.fixture
def kernel(device):
    return tiers_of(ALL_OPS["moe_experts"], device.type) != ["composite"]


@pytest.mark.parametrize("case", CASES)
def test_a_family_gives_the_same_results(device, kernel, case):
    model = build(device, case)

    def steps():
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(**prompts(device), **options).logits

    want = logits(model), steps()
    report = accelerate(model)
    with OurCalls() as calls:
        assert_same(logits(model), want[0])
    norms, rotary, gates, experts = CASES[case][2]
    experts *= kernel
    norm, gate = ("offset_rms_norm", "gelu") if "Gemma" in case else ("rms_norm", "silu")
    named = {norm: norms, f"{gate}_and_mul": gates}
    attention = tiny.attention_calls(device) * ("Deepseek" not in case)
    named |= {"paged_attention": attention}
    assert calls == Counter(named, rotary_embedding=rotary, moe_experts=experts)
    reported = Counter(norm=norms, rotary=rotary, activation=gates, experts=experts)
    reported["attention"] = attention
    assert Counter(report.replaced.values()) == reported + Counter(["rotary table"])
    assert_same(steps(), want[1])
    report.undo()
    with OurCalls() as calls:
        assert torch.equal(logits(model), want[0])
    assert not calls


@pytest.mark.parametrize("case", FAMILIES)
def test_hooks_see_the_same(device, case):
    twins = build(device, case), build(device, case)
    accelerate(twins[0])
    for ending in ("proj", "mqa", "norm", "_fn", "experts", "self_attn", "layers.0", "rotary_emb"):
        logs = [Log(model) for model in twins]
        for model, log in zip(twins, logs, strict=True):
            with ExitStack() as stack:
                log.watch(stack, [m for name, m in model.named_modules() if name.endswith(ending)])
                log(model, logits(model))
        logs[0].assert_equals(logs[1])


@pytest.mark.parametrize(
    ("case", "targets", "served"),
    [
        ("Gemma3", "all-linear", 8),
        ("Phi3", "all-linear", 8),
        ("SmolLM3", "all-linear", 8),
        ("Ministral", "all-linear", 8),
        ("Mixtral", ["q_proj", "o_proj"], 4),
        ("Qwen3Moe", ["q_proj", "o_proj"], 4),
        ("DeepseekV3", ["q_b_proj", "kv_a_proj_with_mqa", "o_proj"], 2),
        ("GptOss", ["q_proj", "o_proj"], 4),
    ],
)
def test_a_mixed_batch(device, case, targets, served):
    model = tiny.add_adapter(build(device, case), "all", r=4, target_modules=targets)
    names = [name if name == "all" else "__base__" for name in NAMES]
    want = logits(model, adapter_names=names)
    accelerate(model)
    with OurCalls() as calls:
        assert_same(logits(model, adapter_names=names), want)
    assert (calls["add_lora"], calls["rotary_embedding"]) == (served, CASES[case][2][1])


def test_lora_on_experts(device, kernel):
    targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    model = tiny.add_adapter(build(device, "Mixtral"), "all", r=4, **targets)
    want = logits(model)
    assert not torch.allclose(want, logits(build(device, "Mixtral")), atol=1e-2)
    accelerate(model)
    with OurCalls() as calls:
        assert_same(logits(model), want)
    assert calls["moe_experts"] == 2 * kernel


def test_experts_in_bfloat16(device, kernel):
    """On one routing, since rounding may change a model's."""
    experts = build(device, "Mixtral", torch.bfloat16).model.layers[0].mlp.experts
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(32, 64, generator=generator).to(device, torch.bfloat16)
    weights, ids = torch.rand(32, 4, generator=generator).to(device).topk(2)
    with torch.no_grad():
        stock = experts(x, ids, weights)
        accelerate(experts)
        with OurCalls() as calls:
            got = experts(x, ids, weights)
        exact = type(experts).forward(experts.float(), x.float(), ids, weights)
    assert (got.dtype, calls["moe_experts"]) == (torch.bfloat16, kernel)
    assert_as_close(got, stock, exact)


@pytest.mark.parametrize("case", ["Gemma3", "Phi3", "DeepseekV3"])
def test_pickles_and_gradients_are_stock(device, case):
    def results(model):
        torch.save(model, file := io.BytesIO())
        assert b"llm_kernels" not in file.getvalue()
        model(**prompts(device)).logits.sum().backward()
        return [weight.grad for weight in model.parameters()]

    model = build(device, case)
    accelerate(model)
    with OurCalls() as calls:
        assert_same(results(model), results(build(device, case)))
    assert not calls


def test_a_composite_does_not_serve_experts_or_attention(device, monkeypatch):
    monkeypatch.setattr(_serving, "tiers_of", lambda *_: ["composite"])
    monkeypatch.setattr(_serving, "kernel_tiers", _serving.kernel_tiers.__wrapped__)
    model = build(device, "Mixtral")
    want = logits(model)
    assert "no backend has a kernel" in accelerate(model).left["model.layers.0.mlp.experts"]
    with OurCalls() as calls:
        assert_same(logits(model), want)
    assert set(calls) == {"rms_norm", "rotary_embedding"}


def test_gpt_oss_keeps_its_experts(device):
    left = tiny.left(accelerate(build(device, "GptOss")))
    assert list(left) == ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"]
    assert all("would need a copy" in reason for reason in left.values())
