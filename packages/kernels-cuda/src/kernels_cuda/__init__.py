"""The NVIDIA backend of llm-kernels."""

import ctypes
from pathlib import Path

import torch

from kernels_common import Backend, native

__all__ = ["backend"]

_HERE = Path(__file__).parent
# For each major version of CUDA that has what the kernels use, the oldest driver that runs it.
_FIRST_DRIVER = {12: "525", 13: "580"}


def _torch_problem() -> str | None:
    if torch.version.hip:
        return f"torch {torch.__version__} is built for ROCm; install kernels-rocm instead"
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA; install a CUDA build of torch"
    return native.torch_problem()


def _driver_problem() -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return f"there is no NVIDIA driver ({error}); install one"
    # Unlike nearly all of the driver's functions, this one needs no cuInit, which spoils a fork.
    version = ctypes.c_int()
    if status := driver.cuDriverGetVersion(ctypes.byref(version)):
        return (
            f"libcuda.so.1 is no working NVIDIA driver (CUDA error {status}); install one, "
            "and keep the toolkit's stubs folder out of LD_LIBRARY_PATH"
        )
    major, minor = divmod(version.value // 10, 100)
    needed = int(native.build_of(_HERE)["cuda"].split(".")[0])
    if major >= needed:
        return None
    wanted = _FIRST_DRIVER.get(needed, f"one for CUDA {needed}")
    rebuild = f", or rebuild kernels-cuda with CUDA {major}" if major in _FIRST_DRIVER else ""
    return (
        f"the NVIDIA driver is too old: it runs CUDA {major}.{minor}, but kernels-cuda was built "
        f"with CUDA {needed}; upgrade the driver to {wanted} or later{rebuild}"
    )


def _probe() -> str | None:
    if problems := native.all_problems(_torch_problem(), _driver_problem()):
        return problems
    if torch.cuda.device_count() == 0:
        return "no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return None


backend = Backend(
    name="cuda",
    device_type="cuda",
    spec_version=1,
    probe=_probe,
    load=lambda: native.load_library(_HERE / "libkernels_cuda.so"),
    describe=lambda: "CUDA {cuda} for {architectures}".format_map(native.build_of(_HERE)),
)
