"""Finds the other libraries' kernels, installed or packed. They are for measuring only.

`python -m benchmarks.peers DIR` packs them into DIR, which can be copied to an offline host.
"""

import importlib
import lzma
import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import Mock

import torch

# SGLang's library is tied to a torch version: this release to 2.11.
RELEASES = ("vllm==0.35.0", "sglang-kernel==0.4.4")
_LIBRARIES = (
    "vllm/_C_stable_libtorch.abi3.so",
    "vllm/_moe_C_stable_libtorch.abi3.so",
    "sgl_kernel/sm90/common_ops.abi3.so",
)
_LORA = "vllm.lora.ops.triton_ops"
# These are not packed: vLLM's FlashAttention 3 and Triton kernels, FlashInfer, and torch's argmax.
_LOADED_ON_USE = ("flash3", "triton", "flashinfer", "argmax")


def load(packed: Path | None) -> list[str]:
    """Loads the peers from the folder `packed`, or else the installed ones, and names them."""
    if packed is None:
        for module in ("vllm._custom_ops", "sgl_kernel"):
            try:
                imported(module)
            except ImportError as failure:
                print(f"Left out: {failure}", file=sys.stderr)
    else:
        _load_packed(packed)
    witnesses = {"vllm": torch.ops._C, "sglang": torch.ops.sgl_kernel}
    found = [name for name, ops in witnesses.items() if hasattr(ops, "rotary_embedding")]
    return [*found, *["vllm_fused"] * ("vllm" in found), *_LOADED_ON_USE]


def imported(name: str) -> Any:
    """A peer's module. An import that fails is not tried again, since it may take seconds."""
    module = _import(name)
    if isinstance(module, str):
        raise ImportError(f"cannot import {name}: {module}")
    return module


def reason(failure: Exception) -> str:
    return str(failure).strip().partition("\n")[0] or type(failure).__name__


@cache
def _import(name: str) -> ModuleType | str:
    try:
        return importlib.import_module(name)
    except Exception as failure:
        return reason(failure)


@cache
def vllm_lora() -> SimpleNamespace:
    """vLLM's Triton LoRA: `shrink`, `expand` and their `Metadata`."""

    def member(module: str, name: str) -> Any:
        return getattr(importlib.import_module(f"{_LORA}.{module}"), name)

    return SimpleNamespace(
        shrink=member("lora_shrink_op", "_lora_shrink"),
        expand=member("lora_expand_op", "_lora_expand"),
        Metadata=member("lora_kernel_metadata", "LoRAKernelMeta"),
    )


def forget_lora_weights() -> None:
    """vLLM remembers the shapes of LoRA weights by their address, which a new tensor may reuse."""
    if utils := sys.modules.get(f"{_LORA}.utils"):
        utils._LORA_A_PTR_DICT.clear()
        utils._LORA_B_PTR_DICT.clear()


def _load_packed(folder: Path) -> None:
    archives = sorted(folder.glob("*.so.xz"))
    if not archives:
        raise SystemExit(
            f"{folder} holds no packed peers; run: python -m benchmarks.peers {folder}"
        )
    with tempfile.TemporaryDirectory() as unpacked:
        for archive in archives:
            library = Path(unpacked, archive.stem)
            library.write_bytes(lzma.decompress(archive.read_bytes()))
            torch.ops.load_library(str(library))
    stand_in_for_vllm(folder)


def stand_in_for_vllm(folder: Path) -> None:
    """Answers what the packed LoRA sources ask of the rest of vLLM, with its default settings."""
    triton = importlib.import_module("triton")
    major, minor = torch.cuda.get_device_capability()
    arch = major * 10 + minor
    switches = ("BATCH_INVARIANT", "LORA_DISABLE_PDL", "LORA_ENABLE_DUAL_STREAM")
    platform = SimpleNamespace(
        is_cuda=torch.cuda.is_available,
        get_device_name=torch.cuda.get_device_name,
        has_device_capability=arch.__ge__,
        is_device_capability=arch.__eq__,
    )
    contents: dict[str, dict[str, Any]] = {
        "vllm.envs": {"VLLM_TUNED_CONFIG_FOLDER": None} | {f"VLLM_{s}": False for s in switches},
        "vllm.logger": {"init_logger": Mock()},
        "vllm.platforms": {"current_platform": platform},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.utils.math_utils": {"next_power_of_2": triton.next_power_of_2},
        "vllm.utils.torch_utils": {
            "direct_register_custom_op": Mock(),
            "async_tensor_h2d": torch.tensor,
        },
        _LORA: {},
    }
    for name, members in contents.items():
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            package = ".".join(parts[:depth])
            module = sys.modules.setdefault(package, ModuleType(package))
            module.__path__ = [str(folder.joinpath(*parts[:depth]))]
        vars(sys.modules[name]).update(members)


def pack(folder: Path) -> None:
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as wheels:
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*download, "--dest", wheels, *RELEASES], check=True)
        for wheel in Path(wheels).glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                for member in archive.namelist():
                    if member in _LIBRARIES:
                        packed = folder / f"{Path(member).name}.xz"
                        packed.write_bytes(lzma.compress(archive.read(member), preset=0))
                    elif member.startswith(_LORA.replace(".", "/")):
                        archive.extract(member, folder)


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("usage: python -m benchmarks.peers NEW_FOLDER")
    pack(Path(sys.argv[1]))
