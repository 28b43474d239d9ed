"""Reads a checkpoint in Hugging Face's format."""

import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor

from .config import Config

# Rotary's frequencies follow from the config, and the cache is not fp8, so it needs no scales.
UNUSED = (".inv_freq", ".k_scale", ".v_scale", ".kv_scale")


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

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def take(self, name: str, *shape: int) -> Tensor:
        """An unquantised tensor, in the model's dtype."""
        tensor = self.take_raw(name, *shape)
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise ValueError(f"{name} is {tensor.dtype}, in a format that is not supported")
        return tensor.to(self.dtype)

    def take_raw(self, name: str, *shape: int) -> Tensor:
        """A tensor in its own dtype. Its shape is checked if one is given."""
        if name not in self.tensors:
            raise ValueError(f"the checkpoint lacks {name}")
        tensor = self.tensors.pop(name)
        if shape and tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
        return tensor.to(self.device)

    def check_all_taken(self) -> None:
        if left := sorted(name for name in self.tensors if not name.endswith(UNUSED)):
            raise ValueError(f"the checkpoint holds {left[0]}, which the model has no use for")
