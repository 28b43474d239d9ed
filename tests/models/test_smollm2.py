"""A real model with two adapters and the base in one batch, against stock PEFT."""

import pytest
import torch
from pages import scripts
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_kernels.integrations import accelerate

from .tiny import OurCalls, add_adapter, assert_as_close, left

pytestmark = [pytest.mark.model, pytest.mark.large]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is Paris, and the capital of Peru is", "def fibonacci(n):"]
NAMES = ["wide", "narrow", "__base__", "narrow"]


@torch.no_grad()
def test_fp32_tokens_are_equal_and_bf16_logits_as_close(device):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False)
    model = add_adapter(model, "wide", r=16, lora_alpha=8, target_modules="all-linear")
    model = add_adapter(model, "narrow", r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    model.to(device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    batch = tokenizer([PROMPTS[0]] * 3 + PROMPTS[1:], padding=True, return_tensors="pt").to(device)

    def tokens():
        return model.generate(**batch, adapter_names=NAMES, max_new_tokens=12, do_sample=False)

    def logits():
        return model(**batch, adapter_names=NAMES).logits[batch.attention_mask.bool()].float()

    want, exact = tokens(), logits()
    assert len(want[:3].unique(dim=0)) == 3, "the adapters must change the text"
    acceleration = accelerate(model)
    assert left(acceleration) == {}
    assert torch.equal(tokens(), want)

    for weight in model.parameters():  # as loading in bf16 does, this spares rotary's frequencies
        weight.data = weight.data.bfloat16()
    with OurCalls() as calls:
        ours = logits()
    assert calls["add_lora"] == 5 * model.config.num_hidden_layers
    acceleration.undo()
    assert_as_close(ours, logits(), exact)


def test_the_sample_in_the_docs(device, tmp_path, monkeypatch, capsys):
    if device.type != "cpu":
        pytest.skip("the sample leaves the model on the CPU")
    monkeypatch.chdir(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False)
    for name in ("sql", "poems"):
        model = add_adapter(model, name, r=4, target_modules=["q_proj", "v_proj"])
    model.save_pretrained("adapters")
    batch = AutoTokenizer.from_pretrained(MODEL)(PROMPTS[1:] * 3, return_tensors="pt")

    (script,) = scripts("transformers.md")
    names = {"batch": {**batch, "max_new_tokens": 1}}
    with OurCalls() as calls:
        exec(script, names)
    assert calls["add_lora"] == model.config.num_hidden_layers
    assert "replaced" in capsys.readouterr().out.lower()
    assert names["acceleration"].replaced == {}
