"""Finds NVIDIA's GPUs and compiler, and builds the CUDA wheel."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

from . import conda, wheels
from .environment import CACHE, TOOLCHAINS, Environment, requirements

_FETCHED = CACHE / "nvcc"
_FETCHED_NVCC = _FETCHED / "nvidia" / "cu13" / "bin" / "nvcc"
# 12.8 is the first that knows Blackwell. NVIDIA's wheels for CUDA 12 have no nvcc.
_FETCHED_12 = TOOLCHAINS / "nvcc-12"
_PACKAGES_12 = ("cuda-nvcc-impl=12.8", "cuda-cudart-static=12.8")

# The driver's CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_CAPABILITY = (75, 76)


def local_architectures() -> list[str]:
    """Such as ["90"], or none without a GPU. It asks the driver, since torch may be absent."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    answer = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(answer)) != 0:
        return []
    count = answer.value

    def attribute(device: int, which: int) -> str:
        driver.cuDeviceGetAttribute(ctypes.byref(answer), which, device)
        return str(answer.value)

    return sorted({"".join(attribute(i, which) for which in _CAPABILITY) for i in range(count)})


def find_nvcc() -> Path | None:
    for candidate in (os.environ.get("CUDACXX"), "nvcc", "/usr/local/cuda/bin/nvcc", _FETCHED_NVCC):
        if candidate and (found := shutil.which(candidate)):
            return Path(found)
    return None


def fetch_nvcc(environment: Environment) -> Path:
    """Installs NVIDIA's compiler wheels into the cache."""
    environment.install_into(_FETCHED, *requirements("nvcc"))
    # The wheels are laid out for running, but nvcc and CMake look for a toolkit's names.
    toolkit = _FETCHED_NVCC.parent.parent
    (toolkit / "lib64").symlink_to("lib")
    (toolkit / "lib" / "libcudart.so").symlink_to("libcudart.so.13")
    return _FETCHED_NVCC


def need_nvcc_12(environment: Environment) -> Path:
    """This machine's nvcc if it is 12.8 or 12.9, else a fetched one."""
    nvcc = find_nvcc()
    if nvcc and re.search(rb"release 12\.[89]", subprocess.check_output([nvcc, "--version"])):
        return nvcc
    finished = _FETCHED_12 / "fetched"
    if not finished.exists():
        conda.create(environment, _FETCHED_12, *_PACKAGES_12)
        finished.touch()
    return _FETCHED_12 / "bin" / "nvcc"


def unoptimised(nvcc: Path) -> dict[str, str]:
    """The variables of a build that takes a third of the time, if this nvcc offers one."""
    option = "--Ofast-compile"
    offered = option in subprocess.check_output([nvcc, "--help"], text=True)
    return {"CUDAFLAGS": f"{option}=max"} if offered else {}


def build(
    environment: Environment,
    nvcc: Path,
    architectures: list[str] | None = None,
    package: str = "kernels-cuda",
    **variables: str,
) -> Path:
    """Builds for those in CUDAARCHS, else for `architectures`, else for the package's default."""
    chosen = os.environ.get("CUDAARCHS") or ";".join(architectures or ())
    return wheels.build(environment, package, CUDACXX=str(nvcc), CUDAARCHS=chosen, **variables)
