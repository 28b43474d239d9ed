"""vLLM's MoE layer routes, and our op runs the experts."""

import pytest
import torch
from vllm.config.lora import LoRAConfig
from vllm.forward_context import set_forward_context
from vllm.lora import layers as lora
from vllm.lora.punica_wrapper import get_punica_wrapper
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import reloads_directly

from llm_kernels.integrations._vllm import model

from .checkpoints import matrix, quant_config, tolerance
from .harness import (
    assert_near,
    calls,
    finish_loading,
    no_default_device,
    reload_in_place,
    since_0_36,
)

EXPERTS, HIDDEN, INNER = 4, 256, 256
SHAPES = {"w1": (INNER, HIDDEN), "w2": (HIDDEN, INNER), "w3": (INNER, HIDDEN)}
FORMATS = ["plain", "awq", "gptq", "int4", "int4 zeros", "fp8 tensor", "fp8 blocks", "fp8 channels"]

pytestmark = pytest.mark.usefixtures("engine")


def moe(format, **options):
    """Returns the layer, and the fp32 weights of all experts."""
    layer = FusedMoEFactory(
        EXPERTS, 2, HIDDEN, INNER, quant_config=quant_config(format), prefix="moe", **options
    )
    reload.record_metadata_for_reloading(layer)
    return layer, fill(layer, format)


def fill(layer, format):
    weights = {shard: [] for shard in SHAPES}
    for expert in range(EXPERTS):
        for shard, shape in SHAPES.items():
            tensors, weight = matrix(format, *shape)
            weights[shard].append(weight)
            for suffix, tensor in tensors.items():
                name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                parameter = getattr(layer.routed_experts, name)
                parameter.weight_loader(parameter, tensor, name, shard, expert)
    return {shard: torch.stack(each) for shard, each in weights.items()}


def inputs(tokens):
    scores = torch.rand(tokens, EXPERTS, dtype=torch.float32).argsort().float()  # no ties
    return torch.randn(tokens, HIDDEN), scores


def exact(weights, x, scores):
    best, ids = scores.topk(2)
    gate, up = (weights[shard][ids] @ x.float()[:, None, :, None] for shard in ("w1", "w3"))
    slots = weights["w2"][ids] @ (torch.nn.functional.silu(gate) * up)
    return (slots[..., 0] * best.softmax(-1)[..., None]).sum(1)


def run(layer, config, x, scores):
    config.compilation_config.fast_moe_cold_start = False
    with set_forward_context(None, config):
        return layer(x.clone(), scores)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format(format, config, log):
    layer, weights = moe(format)
    finish_loading(layer)
    assert "experts x 1" in log.text
    op = {"pla": "moe_experts", "fp8": "fp8_experts"}.get(format[:3], "int4_experts")
    for x, scores in (inputs(1), inputs(40)):
        with calls("topk_softmax", **{op: 1}):
            got = run(layer, config, x, scores)
        assert_near(got, exact(weights, x, scores), tolerance(format))


@pytest.mark.parametrize(
    ("mode", "format"),
    [("layerwise", name) for name in ("plain", "int4 zeros", "fp8 tensor")]
    + [("direct", name) for name in FORMATS],
)
def test_reloaded_weights_lie_where_a_graph_reads_them(mode, format, config, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    layer, _ = moe(format)
    loaded, (x, scores) = finish_loading(layer), inputs(3)
    assert reloads_directly(loaded) == (mode == "direct")
    weights = reload_in_place(loaded, lambda: fill(layer, format))
    assert_near(run(layer, config, x, scores), exact(weights, x, scores), tolerance(format))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(activation="swigluoai"), "we lack their activation"),
        (dict(swiglu_limit=7.0), "we lack their activation"),
        (dict(has_bias=True), "they have biases"),
    ],
)
def test_what_stays_with_vllm(options, reason, config, log):
    layer, _ = moe("plain", **options)
    method = layer.routed_experts.quant_method
    model.adopt(layer, config)
    assert layer.routed_experts.quant_method is method
    assert f"leaves experts to vLLM: {reason}" in log.text


@since_0_36
def test_experts_that_no_adapter_may_change(config, log):
    config.lora_config = LoRAConfig(target_modules=["o_proj"])
    layer, weights = moe("awq")
    finish_loading(layer)
    assert "serves AWQ experts x 1" in log.text
    x, scores = inputs(3)
    with calls("topk_softmax", int4_experts=1):
        assert_near(run(layer, config, x, scores), exact(weights, x, scores), tolerance("awq"))


def test_adapters(config, device):
    config.lora_config = LoRAConfig(max_lora_rank=8, max_loras=2)
    config.lora_config.lora_dtype = torch.bfloat16
    base, weights = moe("plain")
    finish_loading(base)
    with no_default_device():
        wrapper = get_punica_wrapper(16, 8, device, lora_config=config.lora_config)
    layer = lora.FusedMoEWithLoRA(base)
    layer.create_lora_weights(2, config.lora_config)
    layer.set_mapping(wrapper)
    a = {shard: torch.randn(EXPERTS, 8, shape[1]) / 16 for shard, shape in SHAPES.items()}
    b = {shard: torch.randn(EXPERTS, shape[0], 8) / 4 for shard, shape in SHAPES.items()}
    layer.set_lora(1, list(a.values()), list(b.values()))
    adapted = {shard: weights[shard] + b[shard].float() @ a[shard].float() for shard in SHAPES}
    x, scores = inputs(5)
    for ids in ([7, 0, 7, 7, 0], [0] * 5):
        with no_default_device():
            wrapper.update_metadata(lora.LoRAMapping(ids, ids), [9, 7], 3, 128)
        with calls("topk_softmax", moe_experts=1):
            got = run(layer, config, x, scores)
        has_adapter = torch.tensor(ids)[:, None] > 0
        expected = exact(adapted, x, scores).where(has_adapter, exact(weights, x, scores))
        assert_near(got, expected, tolerance("plain"))
