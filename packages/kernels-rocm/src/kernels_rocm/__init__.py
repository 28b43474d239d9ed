"""The AMD backend of llm-kernels."""

import functools
import os
import re
from pathlib import Path

import torch

from kernels_common import Backend, native

from . import _gpus

__all__ = ["backend"]

_HERE = Path(__file__).parent
_DRIVER = Path("/dev/kfd")
_WSL_DRIVER = Path("/dev/dxg")


def _torch_problem() -> str | None:
    if torch.version.cuda:
        return f"torch {torch.__version__} is built for CUDA; install kernels-cuda instead"
    if not torch.version.hip:
        return f"torch {torch.__version__} is built without ROCm; install a ROCm build of torch"
    # Another major version has another soname: it would load beside torch's, and share no stream.
    # ROCm's own version does not matter: ROCm 10 has HIP 7.
    ours, theirs = native.build_of(_HERE)["hip"].split(".")[0], torch.version.hip.split(".")[0]
    if ours != theirs:
        return (
            f"torch {torch.__version__} runs on HIP {theirs}, but kernels-rocm was built with "
            f"HIP {ours}; set ROCM_PATH to a ROCm with HIP {theirs} and run: nox -s build-rocm"
        )
    return native.torch_problem()


# torch.cuda.device_count() would start HIP, which spoils a fork, wherever amdsmi is not installed.
def _driver_problem() -> str | None:
    if os.access(_DRIVER, os.R_OK | os.W_OK) or _WSL_DRIVER.exists():
        return None
    if _DRIVER.exists():
        return f"this user may not open {_DRIVER}; join the group that owns it, usually render"
    return (
        f"there is no AMD GPU driver ({_DRIVER} is missing); install amdgpu, "
        "or give the container /dev/kfd and /dev/dri"
    )


def _unserved() -> dict[int, str]:
    """Why, for each of torch's devices that is a GPU with no code in this wheel."""
    built = native.build_of(_HERE)["architectures"]
    return {
        index: f"kernels-rocm has no code for {target}, only for {built}; "
        f"rebuild it with PYTORCH_ROCM_ARCH={target}"
        for index, target in enumerate(_gpus.visible_targets())
        if target and target not in re.split("[ :]", built)
    }


def _probe() -> str | None:
    if problems := native.all_problems(_torch_problem(), _driver_problem()):
        return problems
    count, reasons = len(_gpus.visible_targets()), _unserved()
    if count == 0:
        return (
            "no AMD GPU is visible; check the access to /dev/dri, and ROCR_VISIBLE_DEVICES, "
            "HIP_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES"
        )
    return native.all_problems(*dict.fromkeys(reasons.values())) if len(reasons) == count else None


@functools.cache
def _fp8_dtype_at(index: int) -> torch.dtype:
    fnuz = torch.cuda.get_device_properties(index).gcnArchName.startswith("gfx94")
    return torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn


def _fp8_dtype(device: torch.device) -> torch.dtype:
    return _fp8_dtype_at(torch.cuda.current_device() if device.index is None else device.index)


backend = Backend(
    name="rocm",
    device_type="cuda",
    spec_version=1,
    probe=_probe,
    load=lambda: native.load_library(_HERE / "libkernels_rocm.so"),
    fp8_dtype=_fp8_dtype,
    describe=lambda: "HIP {hip} for {architectures}".format_map(native.build_of(_HERE)),
    unserved=_unserved,
)
