"""The NVIDIA backend of llm-kernels."""

import ctypes
from pathlib import Path

import torch

from kernels_common import Backend, native

__all__ = ["backend"]

_HERE = Path(__file__).parent


def _torch_problem() -> str | None:
    if torch.version.hip:
        return f"torch {torch.__version__} is built for ROCm; run: pip install 'llm-kernels[rocm]'"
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
    driver.cuDriverGetVersion(ctypes.byref(version))
    offered, needed = version.value // 1000, int(native.build_of(_HERE)["cuda"].split(".")[0])
    if offered < needed:
        return (
            f"the NVIDIA driver runs CUDA {offered}, but kernels-cuda was built with CUDA {needed};"
            f" upgrade the driver, or rebuild kernels-cuda with CUDA {offered}"
        )
    return None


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
