"""Finds or fetches a HIP compiler, and builds the ROCm wheel."""

import os
import re
import shutil
from pathlib import Path

from . import debian, wheels
from .environment import TOOLCHAINS, Environment, ask_torch

_FETCHED = TOOLCHAINS / "rocm-7"
_PINS = """\
Package: hipcc rocm-device-libs-* libamd-comgr* libamdhip64-* libhiprtc* libhsa*
Pin: version 7.*
Pin-Priority: 990
"""

# What CMake looks for in a ROCm install, which Debian's packages have at absolute paths.
_CMAKE_PACKAGE = """\
if(NOT TARGET hip-lang::device)
  add_library(hip-lang::device SHARED IMPORTED)
  set_target_properties(hip-lang::device PROPERTIES IMPORTED_LOCATION "{runtime}")
endif()
set(_CMAKE_HIP_DEVICE_RUNTIME_TARGET hip-lang::device)
"""


def local_architectures() -> list[str]:
    """Such as ["gfx942"], or none unless the running Python has a ROCm torch that sees a GPU."""
    count = "torch.cuda.device_count() if torch.version.hip else 0"
    names = ask_torch(f"*(torch.cuda.get_device_properties(i).gcnArchName for i in range({count}))")
    return sorted(set(re.findall(r"gfx\w+", names)))


def find() -> Path | None:
    """A folder laid out like /opt/rocm."""
    for root in (os.environ.get("ROCM_PATH"), "/opt/rocm", _FETCHED):
        if root and shutil.which(Path(root, "llvm", "bin", "clang++")):
            return Path(root)
    return None


def fetch(environment: Environment) -> Path:
    unpacked = _FETCHED / "debian"
    shutil.rmtree(_FETCHED, ignore_errors=True)
    debian.unpack(environment, unpacked, "hipcc", "libamdhip64-dev", pins=_PINS)
    (bitcode,) = unpacked.glob("usr/lib/llvm-*/lib/clang/*/amdgcn")
    llvm = bitcode.parents[3]
    tools = (
        "clang",
        "clang-offload-bundler",
        "lld",
        "llvm-objcopy",
        "llvm-objdump",
        "llvm-readobj",
    )
    debian.make_runnable(environment, unpacked, *(llvm / "bin" / tool for tool in tools))

    for folder in ("include", "lib/cmake/hip-lang", "share/hip"):
        (_FETCHED / folder).mkdir(parents=True)
    (_FETCHED / "amdgcn").symlink_to(bitcode)
    (_FETCHED / "include/hip").symlink_to(unpacked / "usr/include/hip")
    runtime = _FETCHED / "lib/libamdhip64.so"
    runtime.symlink_to(debian.libraries(unpacked) / runtime.name)
    package = _FETCHED / "lib/cmake/hip-lang/hip-lang-config.cmake"
    package.write_text(_CMAKE_PACKAGE.format(runtime=runtime))
    header = (_FETCHED / "include/hip/hip_version.h").read_text()
    numbers = re.findall(r"#define (HIP_VERSION_(?:MAJOR|MINOR|PATCH)) (\d+)", header)
    (_FETCHED / "share/hip/version").write_text("".join(f"{k}={v}\n" for k, v in numbers))
    (_FETCHED / "llvm").symlink_to(llvm)  # last, since find() takes it for a finished fetch
    return _FETCHED


def build(environment: Environment, architectures: list[str] | None = None) -> Path:
    """Builds for PYTORCH_ROCM_ARCH, else for `architectures`, else for the package's default."""
    root = find() or fetch(environment)
    chosen = os.environ.get("PYTORCH_ROCM_ARCH") or ";".join(architectures or ())
    variables = {"ROCM_PATH": str(root), "PYTORCH_ROCM_ARCH": chosen}
    if root == _FETCHED:
        # Use the host's C++ library, though the unpacked runtime would itself need a newer one.
        variables["HIPFLAGS"] = (
            "--gcc-toolchain=/usr -Wl,--allow-shlib-undefined -Wno-unused-command-line-argument"
        )
    return wheels.build(environment, "kernels-rocm", **variables)
