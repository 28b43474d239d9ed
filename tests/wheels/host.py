"""Runs Python and binary tools against the installed wheels."""

import os
import re
import subprocess
import sys
from importlib import import_module, metadata
from pathlib import Path

import torch

from devtools import audit, elf

ROOT = Path(__file__).resolve().parents[2]
DIST = ROOT / "dist"
# The portable kernels that multiply tiles.
ON_MATRIX_UNITS = ("FlashAttention", "TileProduct", "TallProduct", "MatrixShrink", "MatrixExpand")


def python(*arguments, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("LLM_KERNELS_")}
    environment = inherited | {"CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def package_of(backend):
    """The installed package of a backend, such as kernels_cuda or kernels_cuda12 for "cuda"."""
    (entry,) = metadata.entry_points(group="llm_kernels.backends", name=backend)
    return import_module(entry.module)


def refusal_to_build(package, folder, **variables):
    """What CMake says of a package with these variables, which must fail."""
    source, interpreter = ROOT / "packages" / package, f"-DPython_EXECUTABLE={sys.executable}"
    command = ["cmake", "-GNinja", interpreter, f"-DSKBUILD_PROJECT_NAME={package}", source]
    folder.mkdir()
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 1
    return " ".join(done.stderr.split())


def library_of(package):
    (library,) = Path(package.__file__).parent.glob("*.so")
    return library


def vendor_libraries_of(library):
    """What the library needs besides torch and the C and C++ libraries."""
    needed = elf.needed(library)
    assert "libtorch.so" in needed, "it brings in the stream functions"
    return {name for name in needed if not re.fullmatch(audit.COMMON_LIBRARIES, name)}


def wanted_from_a_gpu_torch(library):
    """What the library takes from torch that a CPU build of torch does not have."""
    offered = elf.symbols(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so", "defined")
    return {name for name in elf.symbols(library, "undefined").keys() - offered if "torch" in name}


def kernels_in(*folders):
    """The names of the structs in these folders' sources that are kernels."""
    text = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.*"))
    structs = re.findall(r"^struct (\w+) : (.*?)^};", text, re.MULTILINE | re.DOTALL)
    return {name for name, body in structs if re.search(r"void operator\(\)\([^)]*Shared&", body)}


def set_variables(monkeypatch, **variables):
    """None unsets one."""
    for name, value in variables.items():
        monkeypatch.setenv(name, value or "")
        if value is None:
            monkeypatch.delenv(name)


def pretend_torch(monkeypatch, **versions):
    for build in ("cuda", "hip", "xpu"):
        monkeypatch.setattr(torch.version, build, versions.get(build))
