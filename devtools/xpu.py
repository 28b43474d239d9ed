"""Finds or fetches Intel's compilers, and builds the XPU wheel and the tests' SYCL library."""

import fcntl
import os
import shutil
from pathlib import Path

from . import debian, wheels
from .environment import ROOT, TOOLCHAINS, Environment, ask_torch

_ONEAPI = TOOLCHAINS / "oneapi"
_ONEAPI_PACKAGES = ("dpcpp_impl_linux-64=2025.3.2", "intel-opencl-rt=2025.3.2")
_OCLOC = TOOLCHAINS / "ocloc"
_FINISHED = "fetched"  # a file that a fetch writes last

# The CPU device compiles a kernel at its first launch. This shares that among processes and runs.
KEEP_COMPILED_KERNELS = {"SYCL_CACHE_PERSISTENT": "1", "SYCL_CACHE_DIR": str(wheels.BUILD / "sycl")}


def has_gpu() -> bool:
    """Whether the running Python has an XPU torch that sees a GPU."""
    return ask_torch("torch.xpu.is_available()") == "True"


def find_icpx() -> Path | None:
    fetched = _ONEAPI / "bin" / "icpx" if (_ONEAPI / _FINISHED).exists() else None
    for candidate in ("icpx", "/opt/intel/oneapi/compiler/latest/bin/icpx", fetched):
        if candidate and (found := shutil.which(candidate)):
            return Path(found)
    return None


def need_icpx(environment: Environment) -> Path:
    """Finds it or fetches it. Of two sessions that run side by side, one waits for the other."""
    TOOLCHAINS.mkdir(parents=True, exist_ok=True)
    with _ONEAPI.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return find_icpx() or _fetch_icpx(environment)


def _fetch_icpx(environment: Environment) -> Path:
    """Installs DPC++ and the OpenCL CPU runtime into the cache."""
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        environment.session.error(
            "No icpx on PATH. Source oneAPI's setvars.sh, or install micromamba to have it fetched"
        )
    shutil.rmtree(_ONEAPI, ignore_errors=True)
    channel = ("--override-channels", "--channel", "conda-forge")
    environment.run(installer, "create", "-yq", "--prefix", _ONEAPI, *channel, *_ONEAPI_PACKAGES)
    # Its settings would link the C++ library that came with it, which is newer than most hosts'.
    (_ONEAPI / "bin" / "icpx.cfg").write_text("--gcc-toolchain=/usr\n")
    (_ONEAPI / _FINISHED).touch()
    return _ONEAPI / "bin" / "icpx"


def find_ocloc() -> Path | None:
    found = shutil.which("ocloc") or shutil.which(_OCLOC / "bin" / "ocloc")
    return Path(found) if found else None


def fetch_ocloc(environment: Environment) -> Path:
    """Unpacks the compiler from SPIR-V to Intel's GPUs into the cache."""
    debian.unpack(environment, _OCLOC, "intel-ocloc", "libigc2", "libigdfcl2")
    (program,) = _OCLOC.glob("usr/bin/ocloc-*")
    debian.make_runnable(environment, _OCLOC, program)
    link = _OCLOC / "bin" / "ocloc"
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(program)
    return link


def build(environment: Environment) -> Path:
    """Builds for TORCH_XPU_ARCH_LIST, else for the package's default."""
    icpx = need_icpx(environment)
    ocloc = find_ocloc() or fetch_ocloc(environment)
    return wheels.build(environment.with_folder(ocloc.parent.parent), "kernels-xpu", CXX=str(icpx))


def build_portable(environment: Environment, icpx: Path, width: int) -> Path:
    """The tests' backend for the SYCL CPU device, with sub-groups of `width`."""
    source, name = ROOT / "tests" / "portable", f"portable-{width}"
    variables = {"CXX": str(icpx), "LLM_KERNELS_SUB_GROUP": str(width)}
    folder = wheels.build_from(environment, source, name, **variables)
    return wheels.find(environment.session, folder, "kernels-portable")


def runtime_variables(icpx: Path) -> dict[str, str]:
    """What a process needs to find the SYCL runtime of this compiler."""
    folders = (str(icpx.parent.parent / "lib"), os.environ.get("LD_LIBRARY_PATH"))
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}
