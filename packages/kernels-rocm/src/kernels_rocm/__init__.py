"""The AMD backend of llm-kernels."""

import functools
import os
from pathlib import Path

import torch

from kernels_common import Backend, native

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
    ours, theirs = native.build_of(_HERE)["hip"].split(".")[0], torch.version.hip.split(".")[0]
    if ours != theirs:
        return (
            f"torch {torch.__version__} runs on ROCm {theirs}, but kernels-rocm was built with "
            f"ROCm {ours}; set ROCM_PATH to ROCm {theirs} and run: nox -s build-rocm"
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
    probe=lambda: native.all_problems(_torch_problem(), _driver_problem()),
    load=lambda: native.load_library(_HERE / "libkernels_rocm.so"),
    fp8_dtype=_fp8_dtype,
    describe=lambda: "HIP {hip} for {architectures}".format_map(native.build_of(_HERE)),
)
