"""Runs Python and binary tools against the installed wheels."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
DIST = ROOT / "dist"


def python(*arguments, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("LLM_KERNELS_")}
    environment = inherited | {"CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def library_of(package):
    (library,) = Path(package.__file__).parent.glob("*.so")
    return library


def vendor_libraries_of(library):
    """What the library needs besides torch and the C and C++ libraries."""
    dynamic = output_of("readelf", "--dynamic", library)
    assert "PATH)" not in dynamic, "a search path could lead to a runtime other than torch's"
    needed = set(re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic))
    assert "libtorch.so" in needed, "it brings in the stream functions"
    usual = r"lib(torch|torch_cpu|c|m|dl|pthread|gcc_s|stdc\+\+)\.so|ld-linux"
    return {name for name in needed if not re.match(usual, name)}


def symbols(library, which):
    """The names of a library's dynamic symbols that are "defined" or "undefined", and not weak."""
    rows = map(str.split, output_of("nm", "--dynamic", f"--{which}-only", library).splitlines())
    return {row[-1].partition("@")[0] for row in rows if row[-2] != "w"}


def wanted_from_a_gpu_torch(library):
    """What the library takes from torch that a CPU build of torch does not have."""
    offered = symbols(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so", "defined")
    return {name for name in symbols(library, "undefined") - offered if "torch" in name}


def kernels_in(*folders):
    """The names of the structs in these folders' sources that are kernels."""
    text = "".join(path.read_text() for folder in folders for path in (ROOT / folder).iterdir())
    structs = re.findall(r"^struct (\w+) : (.*?)^};", text, re.MULTILINE | re.DOTALL)
    return {name for name, body in structs if re.search(r"void operator\(\)\([\w:]*Shared&", body)}


def pretend_torch(monkeypatch, **versions):
    for build in ("cuda", "hip", "xpu"):
        monkeypatch.setattr(torch.version, build, versions.get(build))
