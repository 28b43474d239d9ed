"""The CPU backend of llm-kernels."""

from pathlib import Path

import torch

from kernels_common import Backend, native
from kernels_common._backend import SettingError

__all__ = ["backend"]


def _load() -> None:
    native.load_library(Path(__file__).with_name("libkernels_cpu.so"))
    try:
        torch.ops.kernels_cpu.isa()  # reads LLM_KERNELS_CPU_ISA
    except RuntimeError as error:
        raise SettingError(str(error)) from None


backend = Backend(
    name="cpu",
    device_type="cpu",
    spec_version=1,
    probe=native.torch_problem,
    load=_load,
    describe=lambda: f"{torch.ops.kernels_cpu.isa()} kernels",
)
