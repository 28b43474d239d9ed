"""Tiny random models and adapters, saved as transformers and PEFT save them."""

import json

import torch
import transformers
from safetensors.torch import save_file

VOCABULARY, HIDDEN, INNER, LAYERS = 256, 128, 192, 2
_SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=HIDDEN,
    intermediate_size=INNER,
    num_hidden_layers=LAYERS,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    max_position_embeddings=128,
    initializer_range=0.12,  # enough for attention to be far from uniform
)
_PROJECTIONS = {
    "self_attn.q_proj": (256, HIDDEN),
    "self_attn.k_proj": (128, HIDDEN),
    "self_attn.v_proj": (128, HIDDEN),
    "self_attn.o_proj": (HIDDEN, 256),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}


def save_model(folder, family, **options):
    """Returns the model in fp32, with the values that were saved in fp16."""
    config = transformers.AutoConfig.for_model(family, **_SIZES, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.add_(0.2 * torch.randn_like(weight))
    model.half().save_pretrained(folder)
    return model.float().eval()


def save_adapter(folder, rank, alpha, *targets):
    """On all projections, unless some are named. Returns the path."""
    weights = {}
    targets = targets or [name.partition(".")[2] for name in _PROJECTIONS]
    shapes = {
        f"model.layers.{layer}.{name}": shape
        for layer in range(LAYERS)
        for name, shape in _PROJECTIONS.items()
    } | {"lm_head": (VOCABULARY, HIDDEN)}
    for name, (rows, columns) in shapes.items():
        if name.endswith(tuple(targets)):
            a, b = torch.randn(rank, columns) * 0.1, torch.randn(rows, rank) * 0.1
            weights[f"base_model.model.{name}.lora_A.weight"] = a.half()
            weights[f"base_model.model.{name}.lora_B.weight"] = b.half()
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = dict(peft_type="LORA", r=rank, lora_alpha=alpha, target_modules=list(targets))
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
