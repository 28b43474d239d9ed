"""The choice of the CPU's instruction set."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import llm_kernels  # noqa: F401

NEEDS = {
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "avx2": {"avx2", "fma", "f16c"},
    "baseline": set(),
}


def supported():
    """The best first."""
    if platform.machine() == "aarch64":
        return ["neon"]
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, needs in NEEDS.items() if needs <= flags]


def import_with(setting):
    code = "import torch, llm_kernels; print(torch.ops.kernels_cpu.isa())"
    environment = {**os.environ, "LLM_KERNELS_CPU_ISA": setting}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.skipif(bool(os.environ.get("LLM_KERNELS_CPU_ISA")), reason="another was asked for")
def test_the_default_is_the_best_that_the_processor_has():
    assert torch.ops.kernels_cpu.isa() == supported()[0]


def test_the_setting_chooses_an_older_set():
    wanted = supported()[:2][-1]
    assert import_with(wanted).stdout.split() == [wanted]


def test_the_set_of_another_processor_is_refused_with_the_choices():
    foreign = "avx2" if supported() == ["neon"] else "neon"
    others = "".join(f", '{name}'" for name in supported() if name != "baseline")
    message = f"is '{foreign}'; on this processor it must be unset{others} or 'baseline'"
    assert message in import_with(foreign).stderr
