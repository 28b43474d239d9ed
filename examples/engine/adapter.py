"""Reads a LoRA adapter that PEFT saved."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from .checkpoint import locate

# Options under which an adapter is more than `scale * b @ a` on some linear layers.
UNSUPPORTED = """
    alora_invocation_tokens arrow_config kasa_config layer_replication lora_bias modules_to_save
    monteclora_config target_parameters trainable_token_indices use_bdlora use_dora use_qalora
""".split()  # noqa: SIM905
# Others, such as PiSSA, OLoRA and LoftQ, train against altered base weights.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
MATRIX = re.compile(r"(?:base_model\.model\.)?(model\.layers\..+)\.lora_([AB])\.weight")


class Adapter:
    """Hands out each layer's matrices once, so that it can tell which ones fit no layer."""

    def __init__(self, name: str, source: str | Path) -> None:
        self.name = name
        self.config: dict[str, Any] = json.loads(locate(source, "adapter_config.json").read_text())
        if (kind := self.config.get("peft_type")) != "LORA":
            raise self.error(f"its peft_type is {kind}, and only LORA is supported")
        if option := next(filter(self.config.get, UNSUPPORTED), None):
            raise self.error(f"{option}={self.config[option]!r} is not supported")
        if (init := self.config.get("init_lora_weights", True)) not in PLAIN_INITS:
            raise self.error(f"init_lora_weights={init!r} needs altered base weights")

        file = locate(source, "adapter_model.safetensors", "adapter_model.bin")
        if file.suffix == ".safetensors":
            tensors = load_file(file)
        else:
            tensors = torch.load(file, map_location="cpu", weights_only=True)
        if not tensors:
            raise self.error(f"{file} holds no tensors")
        self.modules: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            if not (match := MATRIX.fullmatch(key)):
                raise self.error(f"it holds {key}, which is no LoRA matrix of an attention or MLP")
            self.modules.setdefault(match[1], {})[match[2]] = tensor

    def take(self, module: str, hidden: int, width: int) -> tuple[Tensor, Tensor, float] | None:
        """The module's entry for K.stack_lora."""
        if (matrices := self.modules.pop(module, None)) is None:
            return None
        rank = self._setting(module, "r", "rank_pattern")
        shapes = {half: list(matrix.shape) for half, matrix in sorted(matrices.items())}
        if shapes != (wanted := {"A": [rank, hidden], "B": [width, rank]}):
            raise self.error(f"its matrices for {module} must have shapes {wanted}, got {shapes}")
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        divisor = rank**0.5 if self.config.get("use_rslora") else rank
        return matrices["A"], matrices["B"], alpha / divisor

    def check_all_taken(self) -> None:
        if any(".experts." in module for module in self.modules):
            raise self.error("it targets experts, which is not supported")
        if self.modules:
            raise self.error(f"it targets {min(self.modules)}, which the model lacks")

    def error(self, cause: str) -> ValueError:
        return ValueError(f"cannot load the adapter {self.name!r}: {cause}")

    def _setting(self, module: str, default: str, patterns: str) -> Any:
        """The first pattern that matches the end of the module's name overrides the default."""
        for pattern, value in (self.config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        if default not in self.config:
            raise self.error(f"its adapter_config.json lacks {default!r}")
        return self.config[default]
