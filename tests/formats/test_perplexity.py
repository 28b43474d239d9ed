"""A real model, written by each format's own tool, has the tool's values and perplexity in the
example engine. Both sides compute in fp32."""

import json
from pydoc_data.topics import topics

import pytest
import torch
from models.logits import all_logits
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GptOssConfig, Mxfp4Config

from examples.engine import Engine
from examples.engine.checkpoint import Checkpoint
from examples.engine.weights import read_weight

from . import tools

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS, LENGTH = ("execmodel", "objects", "import", "exceptions"), 384  # of Python's manual
LEFT_PLAIN = ("lm_head", "layers.1.self_attn.k_proj", "layers.2.mlp.up_proj")


@pytest.fixture(scope="module")
def texts():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = [tokenizer.encode(" ".join(topics[name].split()))[:LENGTH] for name in TOPICS]
    return torch.tensor(ids)


@pytest.fixture
def model():
    with torch.no_grad():
        yield AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, use_kernels=False)


def save(folder, config, quantization, tensors):
    config = config.to_dict() | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {key: each.contiguous() for key, each in tensors.items() if key != "lm_head.weight"}
    save_file(tensors, folder / "model.safetensors")


def perplexity(logits_of, texts):
    losses = [torch.nn.functional.cross_entropy(logits_of(ids)[:-1], ids[1:]) for ids in texts]
    return torch.stack(losses).mean().exp().item()


@pytest.fixture
def assert_same_perplexity(texts, device, request, capsys):
    def check(engine, model):
        ours = perplexity(lambda ids: all_logits(engine, ids.tolist()), texts)
        theirs = perplexity(lambda ids: model(ids[None]).logits[0], texts)
        with capsys.disabled():
            print(f"\n{request.node.name}: the tool's {theirs:.3f}, the engine's {ours:.3f}")
        assert ours == pytest.approx(theirs, rel=0.01)

    return check


def engine_of(folder, device):
    return Engine(folder, device=device, dtype=torch.float32, cache_tokens=LENGTH, graphs=False)


def test_unquantised(model, device, assert_same_perplexity):
    assert_same_perplexity(engine_of(MODEL, device), model.float())


@pytest.mark.parametrize("name", tools.WRITERS)
def test_format(name, model, texts, device, tmp_path, assert_same_perplexity):
    names = [each for each in tools.left_out(model, []) if not each.endswith(LEFT_PLAIN)]
    tensors = {key: each for key, each in model.state_dict().items() if key[:-7] not in names}
    config, layers = tools.WRITERS[name](model, names, lambda: model(texts[:1]))
    tensors |= {f"{layer}.{key}": each for layer in layers for key, each in layers[layer].items()}
    save(tmp_path, model.config, config, tensors)

    checkpoint = Checkpoint(tmp_path, device, torch.float32)
    for layer in names:
        want = model.get_submodule(layer).weight
        got = read_weight(checkpoint, layer, *want.shape).pack().dequantize(want.dtype)
        assert torch.equal(got.cpu(), want), layer
    assert_same_perplexity(engine_of(tmp_path, device), model.float())


def as_gpt_oss(model):
    """No small gpt-oss is published, so this one has the model's weights. Each half of an MLP is an
    expert, and scales and biases turn gpt-oss's activation into SiLU, but for its clamps."""
    sizes = "vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads"
    sizes += " head_dim rms_norm_eps rope_parameters tie_word_embeddings"
    hidden, width = model.config.hidden_size, model.config.intermediate_size // 2
    config = GptOssConfig(
        **{key: getattr(model.config, key) for key in sizes.split()},
        intermediate_size=width, num_local_experts=2, num_experts_per_tok=2,
        attention_bias=False, sliding_window=LENGTH,
    )  # fmt: skip
    tensors, experts, alpha, shrink = model.state_dict(), {}, 1.702, 16
    for index in range(config.num_hidden_layers):
        name = f"model.layers.{index}"
        gate, up, down = (
            tensors.pop(f"{name}.mlp.{x}_proj.weight") for x in ("gate", "up", "down")
        )
        gate_up = torch.stack([gate / alpha, up / shrink], 1).view(2, 2 * width, hidden)
        experts[f"{name}.mlp.experts.gate_up_proj"] = gate_up
        experts[f"{name}.mlp.experts.down_proj"] = (
            torch.stack(down.chunk(2, 1)) * 2 * alpha * shrink
        )
        tensors |= {
            f"{name}.self_attn.sinks": torch.full((config.num_attention_heads,), -30.0),
            f"{name}.mlp.router.weight": torch.zeros(2, hidden),
            f"{name}.mlp.router.bias": torch.zeros(2),
            f"{name}.mlp.experts.gate_up_proj_bias": torch.tensor([0.0, -1.0]).repeat(2, width),
            f"{name}.mlp.experts.down_proj_bias": torch.zeros(2, hidden),
        }
    return config, tensors, experts


def test_mxfp4(model, device, tmp_path, assert_same_perplexity):
    config, tensors, experts = as_gpt_oss(model)
    for name, weight in experts.items():
        tensors |= {f"{name}_{key}": each for key, each in tools.mxfp4(weight)[0].items()}
    save(tmp_path, config, {"quant_method": "mxfp4"}, tensors)

    options = dict(quantization_config=Mxfp4Config(dequantize=True), use_kernels=False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options).float()
    engine = engine_of(tmp_path, device)
    for ours, theirs in zip(engine.model.layers, model.model.layers, strict=True):
        experts = theirs.mlp.experts
        gate_up = torch.cat([experts.gate_up_proj[..., half::2] for half in (0, 1)], -1)
        for got, want in ((ours.mlp.gate_up, gate_up), (ours.mlp.down, experts.down_proj)):
            assert torch.equal(got.weight.dequantize(torch.float32).cpu(), want.mT)
    assert_same_perplexity(engine, model)
