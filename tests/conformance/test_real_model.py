"""Activations and weights of a real model, as transformers computes them on the CPU."""

from unittest import mock

import pytest
import torch

import llm_kernels as K

from .cases import each
from .compare import FP32_EPS, assert_all

pytestmark = [pytest.mark.model, pytest.mark.large]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is Paris, and the capital of Peru is", "def fibonacci(n):"]


@pytest.fixture(scope="module")
def model():
    from transformers import AutoModelForCausalLM  # only these tests need it

    # Without use_kernels=False, transformers may swap in compiled kernels from its hub.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False)
    return model.requires_grad_(False)


def test_rotary_gives_the_models_own_queries_and_keys(device, model):
    from transformers import AutoTokenizer
    from transformers.models.llama import modeling_llama

    batch = AutoTokenizer.from_pretrained(MODEL)(PROMPTS, padding=True, return_tensors="pt")
    positions = torch.arange(batch.input_ids.shape[1]) + torch.tensor([[0], [1000]])
    layers, apply_rotary = [], modeling_llama.apply_rotary_pos_emb

    def record(query, key, *args, **kwargs):
        layers.append(((query, key), apply_rotary(query, key, *args, **kwargs)))
        return layers[-1][1]

    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", record):
        model(**batch, position_ids=positions)
    assert len(layers) == model.config.num_hidden_layers

    angles = torch.outer(torch.arange(2048.0), model.model.rotary_emb.inv_freq)
    cache = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)
    for before, after in layers:
        # transformers has [batch, heads, tokens, head_size].
        heads = [tensor.to(device, copy=True) for tensor in before]
        views = [tensor.transpose(1, 2) for tensor in heads]
        K.rotary_embedding(positions.to(device), *views, cache.shape[1], cache)
        torch.testing.assert_close([tensor.cpu() for tensor in heads], list(after))


@each("fp8", (torch.float8_e4m3fn, torch.float8_e4m3fnuz))
@pytest.mark.parametrize("per_token", [False, True])
def test_fp8_round_trips_the_weights(device, model, fp8, per_token):
    layers = model.model.layers[::7]
    weights = [module.weight for module in layers.modules() if isinstance(module, torch.nn.Linear)]
    assert len(weights) == 7 * len(layers)
    for weight in weights:
        out = torch.empty(weight.shape, dtype=fp8, device=device)
        x = weight.to(device, torch.bfloat16)  # the checkpoint's own dtype, so this is exact
        codes, scale = (t.cpu() for t in K.scaled_fp8_quant(x, per_token=per_token, out=out))
        # Half a step: of three mantissa bits, or among the subnormals.
        half_step = torch.maximum(weight.abs(), scale * torch.finfo(fp8).tiny) / 16
        restored = codes.float() * scale
        within = (restored - weight).abs() <= half_step + 4 * FP32_EPS * weight.abs()
        assert_all(within, "past the format's error", weight=weight, restored=restored)
