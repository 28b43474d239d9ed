"""The models, as the configs of their checkpoints, and the random weights that fill them."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Json = dict[str, Any]

BATCHES, RANK = (1, 32, 128), 16


@dataclass(frozen=True)
class Workload:
    title: str
    config: Json
    temperature: float = 0.0
    top_p: float = 1.0
    adapters: int = 0


def _qwen(family: str, layers: int, hidden: int, inner: int, heads: int, kv_heads: int) -> Json:
    return dict(
        architectures=[f"{family.title().replace('_', '')}ForCausalLM"],
        model_type=family,
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=128,
        vocab_size=152064 if family == "qwen2" else 151936,
        hidden_act="silu",
        rms_norm_eps=1e-6,
        rope_theta=1e6,
        max_position_embeddings=32768,
        tie_word_embeddings=False,
        dtype="bfloat16",
    )


_QWEN2 = _qwen("qwen2", 28, 3584, 18944, 28, 4)
_AWQ = dict(quant_method="awq", version="gemm", bits=4, group_size=128, zero_point=True)
_FP8 = dict(quant_method="fp8", weight_block_size=[128, 128], activation_scheme="dynamic")
_EXPERTS = dict(
    num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True
)

WORKLOADS = {
    "lora": Workload("Qwen2.5-7B with 8 adapters", _QWEN2, adapters=8),
    "awq": Workload("Qwen2.5-7B AWQ", _QWEN2 | dict(dtype="float16", quantization_config=_AWQ)),
    "fp8": Workload(
        "Qwen3-8B fp8",
        _qwen("qwen3", 36, 4096, 12288, 32, 8) | dict(quantization_config=_FP8),
        temperature=0.7,
        top_p=0.9,
    ),
    "moe": Workload(
        "Qwen3-30B-A3B",
        _qwen("qwen3_moe", 48, 2048, 6144, 32, 4) | _EXPERTS,
        temperature=0.7,
        top_p=0.9,
    ),
}


class Filler:
    """Fills a model's tensors in turn. vLLM's own tiny values make all tokens equally likely."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary, self._count = vocabulary, 0

    def __call__(self, tensor: Tensor, name: str = "") -> None:
        self._count += 1
        data, generator = tensor.data, torch.Generator(tensor.device).manual_seed(self._count)
        if name in ("qweight", "qzeros"):
            data.view(torch.uint8).random_(256, generator=generator)
        elif name == "scales":
            data.uniform_(0.002, 0.004, generator=generator)
        elif name == "weight_scale_inv":
            data.uniform_(0.00015, 0.00025, generator=generator)
        elif data.dtype == torch.float8_e4m3fn:
            wide = torch.empty_like(data, dtype=torch.float16).normal_(0, 100, generator=generator)
            data.copy_(wide.clamp_(-448, 448))
        elif name.endswith("weight") and data.dim() == 1:
            data.normal_(1, 0.1, generator=generator)
        elif name.endswith(("weight", "bias")):
            # A large head gives peaked logits, as a trained one does.
            data.normal_(0, 0.08 if len(data) == self._vocabulary else 0.02, generator=generator)


def write_adapter(folder: Path, config: Json) -> None:
    """A random adapter on all seven projections, which depends only on the folder's name."""
    from safetensors.torch import save_file

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["head_dim"] * config["num_attention_heads"]
    keys = config["head_dim"] * config["num_key_value_heads"]
    attention = dict(q=(queries, hidden), k=(keys, hidden), v=(keys, hidden), o=(hidden, queries))
    mlp = dict(gate=(inner, hidden), up=(inner, hidden), down=(hidden, inner))
    generator, tensors = torch.Generator().manual_seed(zlib.crc32(folder.name.encode())), {}
    for layer in range(config["num_hidden_layers"]):
        for name, (rows, columns) in (attention | mlp).items():
            block = "mlp" if name in mlp else "self_attn"
            stem = f"base_model.model.model.layers.{layer}.{block}.{name}_proj"
            for key, shape in (("lora_A", (RANK, columns)), ("lora_B", (rows, RANK))):
                matrix = torch.empty(shape).normal_(0, 0.02, generator=generator)
                tensors[f"{stem}.{key}.weight"] = matrix.bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [f"{name}_proj" for name in attention | mlp]
    peft = dict(peft_type="LORA", r=RANK, lora_alpha=2 * RANK, target_modules=targets)
    (folder / "adapter_config.json").write_text(json.dumps(peft))
