"""The Intel GPU backend of llm-kernels."""

from pathlib import Path

import torch

from kernels_common import Backend, native

__all__ = ["backend"]

_HERE = Path(__file__).parent
_RENDER_NODES = Path("/sys/class/drm")
_WSL_DRIVER = Path("/dev/dxg")
_INTEL = "0x8086"
_DESCRIPTION = "oneAPI {oneapi} on the runtime of {runtime}, for {architectures} and SPIR-V"


def _torch_problem() -> str | None:
    if not torch.version.xpu:
        return f"torch {torch.__version__} is built without XPU; install an XPU build of torch"
    # Each year's oneAPI has another SYCL runtime, and loading a second one crashes the process.
    # torch writes 2025.3.2 as 20250302.
    ours, theirs = native.build_of(_HERE)["runtime"], str(torch.version.xpu)[:4]
    if ours != theirs:
        return (
            f"torch {torch.__version__} has the SYCL runtime of oneAPI {theirs}, but kernels-xpu "
            f"was built for oneAPI {ours}; source the setvars.sh of oneAPI {theirs} "
            "and run: nox -s build-xpu"
        )
    return native.torch_problem()


# torch.xpu.device_count() may start the runtime, which spoils a fork.
def _device_problem() -> str | None:
    vendors = (path.read_text().strip() for path in _RENDER_NODES.glob("renderD*/device/vendor"))
    if _INTEL in vendors or _WSL_DRIVER.exists():
        return None
    return "there is no Intel GPU with a driver; check that xe or i915 is loaded"


backend = Backend(
    name="xpu",
    device_type="xpu",
    spec_version=1,
    probe=lambda: native.all_problems(_torch_problem(), _device_problem()),
    load=lambda: native.load_library(_HERE / "libkernels_xpu.so"),
    describe=lambda: _DESCRIPTION.format_map(native.build_of(_HERE)),
)
