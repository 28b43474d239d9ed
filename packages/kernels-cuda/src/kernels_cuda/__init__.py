"""The NVIDIA backend of llm-kernels. It is also the source of the package kernels_cuda12."""

import ctypes
import os
import re
from pathlib import Path

import torch

from kernels_common import Backend, native
from kernels_common._backend import SettingError

from . import _gpus

__all__ = ["backend"]

_HERE = Path(__file__).parent
_WHEEL = __name__.replace("_", "-")
# For each major version of CUDA that has what the kernels use, the oldest driver that runs it.
_FIRST_DRIVER = {12: "525", 13: "580"}
_OLDEST_CAPABILITY = 80


def _torch_problem() -> str | None:
    if torch.version.hip:
        return f"torch {torch.__version__} is built for ROCm; install kernels-rocm instead"
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA; install a CUDA build of torch"
    return native.torch_problem()


def _compiler_version() -> tuple[int, int]:
    major, minor = native.build_of(_HERE)["cuda"].split(".")[:2]
    return int(major), int(minor)


def _driver_version() -> tuple[int, int]:
    """The latest CUDA that the driver runs. Raises OSError with what to do if there is none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise OSError(f"there is no NVIDIA driver ({error}); install one") from None
    # Unlike nearly all of the driver's functions, this one needs no cuInit, which spoils a fork.
    version = ctypes.c_int()
    if status := driver.cuDriverGetVersion(ctypes.byref(version)):
        raise OSError(
            f"libcuda.so.1 is no working NVIDIA driver (CUDA error {status}); install one, "
            "and keep the toolkit's stubs folder out of LD_LIBRARY_PATH"
        )
    return divmod(version.value // 10, 100)


def _driver_problem() -> str | None:
    try:
        major, minor = _driver_version()
    except OSError as error:
        return str(error)
    needed = _compiler_version()[0]
    if major >= needed:
        return None
    wanted = _FIRST_DRIVER.get(needed, f"one for CUDA {needed}")
    other = ", or install llm-kernels[cuda12]" if major == 12 else ""
    return (
        f"the NVIDIA driver is too old: it runs CUDA {major}.{minor}, but {_WHEEL} was built "
        f"with CUDA {needed}; upgrade the driver to {wanted} or later{other}"
    )


def _runs_on(target: str, capability: int, with_ptx: bool) -> bool:
    """Whether the code for an entry of CUDAARCHS, such as 90a-real, runs on a GPU."""
    parts = re.fullmatch(r"(\d+)([af]?)(-real|-virtual)?", target)
    if parts is None:  # such as "native", of which only the compiler knows the meaning
        return True
    built, variant, form = int(parts[1]), parts[2], parts[3]
    if capability < built or (variant == "a" and capability != built):
        return False
    same_major = capability // 10 == built // 10
    as_machine_code = form != "-virtual" and same_major
    as_ptx = form != "-real" and (same_major or not variant)
    return as_machine_code or (as_ptx and with_ptx)


def _gpu_problem(gpu: _gpus.Gpu) -> str | None:
    build = native.build_of(_HERE)

    def is_covered(with_ptx: bool) -> bool:
        return any(_runs_on(each, gpu.capability, with_ptx) for each in build["targets"].split())

    # A driver runs machine code from a later compiler of its major version, but not PTX.
    if is_covered(with_ptx=_driver_version() >= _compiler_version()):
        return None
    advice = f"rebuild it with CUDAARCHS={gpu.capability}"
    if gpu.capability < _OLDEST_CAPABILITY:
        advice = f"it needs sm_{_OLDEST_CAPABILITY} or later"
    elif is_covered(with_ptx=True):
        advice = f"its PTX needs a driver for CUDA {build['cuda']}; upgrade the driver, or {advice}"
    return (
        f"{_WHEEL} has no code for {gpu.name} (sm_{gpu.capability}), "
        f"only for {build['architectures']}; {advice}"
    )


def _unserved() -> dict[int, str]:
    """Why, for each of torch's devices that is sure to be a GPU with no code in this wheel."""
    reasons = {}
    for index, candidates in enumerate(_gpus.visible()):
        problems = dict.fromkeys(map(_gpu_problem, candidates))
        if None not in problems and (reason := native.all_problems(*problems)):
            reasons[index] = reason
    return reasons


def _probe() -> str | None:
    if problems := native.all_problems(_torch_problem(), _driver_problem()):
        return problems
    count, reasons = len(_gpus.visible()), _unserved()
    if count == 0:
        return "no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return native.all_problems(*dict.fromkeys(reasons.values())) if len(reasons) == count else None


def _load() -> None:
    cap = os.environ.get("LLM_KERNELS_CUDA_ARCH")
    if cap and not (re.fullmatch("[0-9]{2,4}", cap) and int(cap) >= _OLDEST_CAPABILITY):
        raise SettingError(
            f"LLM_KERNELS_CUDA_ARCH must be a number from {_OLDEST_CAPABILITY} up, such as 89, "
            f"but is {cap}"
        )
    native.load_library(_HERE / f"lib{__name__}.so")


backend = Backend(
    name="cuda",
    device_type="cuda",
    spec_version=1,
    probe=_probe,
    load=_load,
    describe=lambda: "CUDA {cuda} for {architectures}".format_map(native.build_of(_HERE)),
    unserved=_unserved,
)
