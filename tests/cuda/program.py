"""Builds the test program against the CUDA package's headers and runtime."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
CSRC = HERE.parents[1] / "packages" / "kernels-cuda" / "csrc"
CONFIGS = re.findall(r'^ +\{"([\w-]+)", Element', (HERE / "gemm.h").read_text(), re.MULTILINE)
SM80 = "-gencode=arch=compute_80,code=[sm_80,compute_80]"
SM90 = "-gencode=arch=compute_90,code=[sm_90,compute_90]"
SM90A = "-gencode=arch=compute_90a,code=sm_90a"


def nvcc(*arguments):
    """Runs the compiler, and returns what it says."""
    command = [os.environ.get("CUDACXX") or "nvcc", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def build(folder):
    """Writes the programs `with_sm90` and `without_sm90`, and the sm90 source's PTX and log."""
    flags = ["-std=c++17", "-O2", "--expt-relaxed-constexpr", f"-I{CSRC}"]
    flags += [f"-I{CSRC.parent}/common/csrc", '-DLLM_KERNELS_CUDA_ARCHITECTURES="sm_80 sm_90"']
    sources = {
        HERE / "gemm_sm90.cu": [SM90A, "-Xptxas=-v", "--keep", f"--keep-dir={folder}"],
        HERE / "gemm_sm80.cu": [SM80, SM90],
        HERE / "main.cu": [SM80],
        CSRC / "runtime.cu": [SM80, SM90],
    }

    def compiled(source):
        target = folder / f"{source.stem}.o"
        log = nvcc(*flags, *sources[source], "-c", source, "-o", target)
        target.with_suffix(".log").write_text(log)
        return target

    with ThreadPoolExecutor() as pool:
        sm90, *others = pool.map(compiled, sources)
    link = (SM80, "--no-device-link", "-lpthread", *others)
    nvcc(*link, sm90, "-o", folder / "with_sm90")
    nvcc(*link, "-o", folder / "without_sm90")
    return folder
