"""The model, its adapters and its prompts: all random, and made on the device."""

from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import Qwen2Config, Qwen2ForCausalLM

_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
# An adapter's share of a projection's output: enough to put a wrong one far above rounding.
_STRENGTH = 0.25
_SCALE = 2


@dataclass(frozen=True)
class Setup:
    """By default, Qwen2.5-7B."""

    layers: int = 28
    hidden: int = 3584
    intermediate: int = 18944
    heads: int = 28
    kv_heads: int = 4
    vocabulary: int = 152064
    adapters: int = 8
    rank: int = 16
    batch: int = 32
    prompt: int = 512
    tokens: int = 16
    device: str = "cuda"

    @property
    def adapter_names(self) -> list[str]:
        return [f"adapter{row % self.adapters}" for row in range(self.batch)]


def base_model(setup: Setup) -> Any:
    config = Qwen2Config(
        num_hidden_layers=setup.layers,
        hidden_size=setup.hidden,
        intermediate_size=setup.intermediate,
        num_attention_heads=setup.heads,
        num_key_value_heads=setup.kv_heads,
        vocab_size=setup.vocabulary,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    with torch.device("meta"):
        model = Qwen2ForCausalLM(config)
    model.to(torch.bfloat16).to_empty(device=setup.device).requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(setup.device)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.fill_(1)
        else:
            weight.normal_(std=1 if "embed" in name else weight.shape[-1] ** -0.5)
    return model.eval()


def with_adapters(model: Any, setup: Setup) -> Any:
    """Puts LoRA layers into `model` itself, and returns the PeftModel around it."""
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=setup.rank,
        lora_alpha=_SCALE * setup.rank,
        target_modules=_PROJECTIONS,
        init_lora_weights=False,
    )
    first, *others = dict.fromkeys(setup.adapter_names)
    with torch.device(setup.device):
        model = get_peft_model(model, config, adapter_name=first)
        for name in others:
            model.add_adapter(name, config)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            gain = _STRENGTH / _SCALE if "lora_B" in name else 1
            # PEFT would keep fp32, which is slower for it too.
            values = torch.empty_like(weight, dtype=torch.bfloat16)
            weight.data = values.normal_(std=gain * weight.shape[-1] ** -0.5)
    return model.eval()


def text(setup: Setup) -> Tensor:
    """Each row is a prompt, then the tokens that every contender is made to choose."""
    shape = (setup.batch, setup.prompt + setup.tokens)
    return torch.randint(1, setup.vocabulary, shape, device=setup.device)
