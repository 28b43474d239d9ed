"""What the engine needs of config.json, as transformers 4 or 5 writes it."""

from typing import Any

import torch

from .scheme import Scheme

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gpt_oss")
# The activations have these built in.
FIXED = {"hidden_act": "silu", "swiglu_alpha": 1.702, "swiglu_limit": 7.0}


class Config:
    def __init__(self, given: dict[str, Any]) -> None:
        given = {key: value for key, value in given.items() if value is not None}
        self.family = given.get("model_type")
        if self.family not in FAMILIES:
            raise ValueError(f"model_type must be one of {FAMILIES}, got {self.family!r}")
        for key, value in FIXED.items():
            if given.get(key, value) != value:
                raise ValueError(f"{key} must be {value}, got {given[key]!r}")
        self.scheme = Scheme(given.get("quantization_config"))

        self.vocabulary: int = given["vocab_size"]
        self.hidden: int = given["hidden_size"]
        self.intermediate: int = given["intermediate_size"]
        self.layers: int = given["num_hidden_layers"]
        self.heads: int = given["num_attention_heads"]
        self.kv_heads: int = given.get("num_key_value_heads", self.heads)
        self.head_size: int = given.get("head_dim", self.hidden // self.heads)
        self.eps: float = given.get("rms_norm_eps", 1e-6)
        self.tied: bool = given.get("tie_word_embeddings", False)
        dtype = given.get("dtype", given.get("torch_dtype", "bfloat16"))  # gpt-oss names none
        self.dtype: torch.dtype = getattr(torch, dtype)

        self.max_length: int = given["max_position_embeddings"]
        self.rope = {key: given.get(key) for key in ("rope_theta", "max_position_embeddings")}
        self.rope |= given.get("rope_scaling") or given.get("rope_parameters") or {}
        self.windows = [self._window(given, layer) for layer in range(self.layers)]

        self.sparse_layers: list[int] = []
        if self.family in ("qwen3_moe", "mixtral", "gpt_oss"):
            self.experts: int = given.get("num_experts") or given["num_local_experts"]
            self.top_k: int = given["num_experts_per_tok"]
            self.expert_width: int = given.get("moe_intermediate_size", self.intermediate)
            self.renormalize: bool = given.get("norm_topk_prob", self.family != "qwen3_moe")
            step, dense = given.get("decoder_sparse_step", 1), given.get("mlp_only_layers", [])
            self.sparse_layers = [i for i in range(step - 1, self.layers, step) if i not in dense]

    def _window(self, given: dict[str, Any], layer: int) -> int | None:
        if not given.get("use_sliding_window", self.family in ("mixtral", "gpt_oss")):
            return None
        if "layer_types" in given:
            slides = given["layer_types"][layer] == "sliding_attention"
        elif self.family == "gpt_oss":
            slides = layer % 2 == 0
        else:
            slides = self.family in ("mixtral", "qwen3_moe")
            slides |= layer >= given.get("max_window_layers", 28)
        return given.get("sliding_window") if slides else None
