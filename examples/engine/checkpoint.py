"""Reads a Llama or Qwen checkpoint in Hugging Face's format."""

import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor


def locate(source: str | Path, *names: str) -> Path:
    """The first of these files that a local folder, or else a repository on the hub, has."""
    local, cause = Path(source).is_dir(), ""
    if not local and (isinstance(source, Path) or source.startswith((".", "/"))):
        raise FileNotFoundError(f"{source} is not a folder")
    for name in names:
        try:
            file = Path(source, name) if local else Path(hf_hub_download(str(source), name))
        except EntryNotFoundError as error:
            cause = f": {error}"
        else:
            if file.is_file():
                return file
    raise FileNotFoundError(f"cannot find {' or '.join(names)} in {source}{cause}")


class Config:
    """What the engine needs of config.json, as transformers 4 or 5 writes it."""

    def __init__(self, given: dict[str, Any]) -> None:
        given = {key: value for key, value in given.items() if value is not None}
        self.family = given.get("model_type")
        if self.family not in ("llama", "qwen2", "qwen3"):
            raise ValueError(f"model_type must be llama, qwen2 or qwen3, got {self.family!r}")
        if "quantization_config" in given:
            raise ValueError("quantised checkpoints are not supported: see quantization_config")
        if given.get("hidden_act", "silu") != "silu":
            raise ValueError(f"hidden_act must be silu, got {given['hidden_act']!r}")

        self.vocabulary: int = given["vocab_size"]
        self.hidden: int = given["hidden_size"]
        self.intermediate: int = given["intermediate_size"]
        self.layers: int = given["num_hidden_layers"]
        self.heads: int = given["num_attention_heads"]
        self.kv_heads: int = given.get("num_key_value_heads", self.heads)
        self.head_size: int = given.get("head_dim", self.hidden // self.heads)
        self.eps: float = given.get("rms_norm_eps", 1e-6)
        self.tied: bool = given.get("tie_word_embeddings", False)
        self.dtype = getattr(torch, given.get("dtype", given.get("torch_dtype", "float32")))

        self.max_length: int = given["max_position_embeddings"]
        self.rope = {key: given.get(key) for key in ("rope_theta", "max_position_embeddings")}
        self.rope |= given.get("rope_scaling") or given.get("rope_parameters") or {}

        window = given.get("sliding_window") if given.get("use_sliding_window") else None
        sliding = [layer >= given.get("max_window_layers", 28) for layer in range(self.layers)]
        if "layer_types" in given:
            sliding = [kind == "sliding_attention" for kind in given["layer_types"]]
        self.windows: list[int | None] = [window if slides else None for slides in sliding]


class Checkpoint:
    """Hands out each tensor once, so that it can tell which ones the model did not take."""

    def __init__(self, name: str | Path, device: torch.device, dtype: torch.dtype | None) -> None:
        try:
            self.config = Config(json.loads(locate(name, "config.json").read_text()))
        except KeyError as key:
            raise ValueError(f"the config.json of {name} lacks {key}") from None
        self.device = device
        self.dtype = dtype or (torch.float32 if device.type == "cpu" else self.config.dtype)

        files = [locate(name, "model.safetensors", "model.safetensors.index.json")]
        if files[0].suffix == ".json":
            shards = set(json.loads(files[0].read_text())["weight_map"].values())
            files = [locate(name, shard) for shard in shards]
        self.tensors: dict[str, Tensor] = {}
        for file in files:
            self.tensors |= load_file(file)  # mapped, and read as each tensor is taken

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self.tensors:
            raise ValueError(f"the checkpoint lacks {name}")
        tensor = self.tensors.pop(name)
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
        return tensor.to(self.device, self.dtype)

    def check_all_taken(self) -> None:
        # Older checkpoints store rotary's frequencies, which follow from the config.
        if left := sorted(name for name in self.tensors if not name.endswith(".inv_freq")):
            raise ValueError(f"the checkpoint holds {left[0]}, which the model has no use for")
