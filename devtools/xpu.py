"""Finds or fetches Intel's compilers, and builds the XPU wheel and the tests' SYCL library."""

import fcntl
import functools
import os
import shlex
import shutil
from pathlib import Path

from . import conda, debian, wheels
from .environment import ROOT, TOOLCHAINS, Environment, ask_torch, requirements

_ONEAPI = TOOLCHAINS / "oneapi"
_ONEAPI_PACKAGES = ("dpcpp_impl_linux-64=2025.3.2", "intel-opencl-rt=2025.3.2")
_RUNTIME = TOOLCHAINS / "sycl-2026"
_OCLOC = TOOLCHAINS / "ocloc"
_FINISHED = "fetched"  # a file that a fetch writes last

# The width of each unit that the CPU device emulates. A width's default is its last.
MATRIX_UNITS = {"xmx": 16, "mma": 32, "wmma4": 32, "wmma3": 32, "mfma": 64}

# The CPU device compiles a kernel at its first launch. This shares that among processes and runs.
KEEP_COMPILED_KERNELS = {"SYCL_CACHE_PERSISTENT": "1", "SYCL_CACHE_DIR": str(wheels.BUILD / "sycl")}


def has_gpu() -> bool:
    """Whether the running Python has an XPU torch that sees a GPU."""
    return ask_torch("torch.xpu.is_available()") == "True"


def find_icpx() -> Path | None:
    for candidate in ("icpx", "/opt/intel/oneapi/compiler/latest/bin/icpx"):
        if found := shutil.which(candidate):
            return Path(found)
    root = _fetched_root()
    return root / "bin" / "icpx" if (root / _FINISHED).exists() else None


def need_icpx(environment: Environment) -> Path:
    """Finds it or fetches it. Of two sessions that run side by side, one waits for the other."""
    TOOLCHAINS.mkdir(parents=True, exist_ok=True)
    with _ONEAPI.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if found := find_icpx():
            return found
        if not (_ONEAPI / _FINISHED).exists():
            _fetch_compiler(environment)
        if _fetched_root() == _RUNTIME:
            _fetch_runtime(environment)
        return _fetched_root() / "bin" / "icpx"


@functools.cache
def _fetched_root() -> Path:
    """The current runtime's, unless the running Python has a torch on the compiler's own."""
    return _ONEAPI if ask_torch("torch.version.xpu").startswith("2025") else _RUNTIME


def _fetch_compiler(environment: Environment) -> None:
    conda.create(environment, _ONEAPI, *_ONEAPI_PACKAGES)
    # Its settings would link the C++ library that came with it, which is newer than most hosts'.
    (_ONEAPI / "bin" / "icpx.cfg").write_text("--gcc-toolchain=/usr\n")
    (_ONEAPI / _FINISHED).touch()


def _fetch_runtime(environment: Environment) -> None:
    """Installs the SYCL runtime of 2026, and an icpx that builds for it.

    Neither conda-forge nor PyPI has the compiler of 2026. That of 2025 takes this runtime's headers
    and library, with sycl_images.cpp to make up for the one format on which the two differ.
    """
    shutil.rmtree(_RUNTIME, ignore_errors=True)
    alone = ("--quiet", "--ignore-installed", "--prefix", _RUNTIME)
    environment.module("pip", "install", *alone, *requirements("sycl"))
    include, lib = _RUNTIME / "include", _RUNTIME / "lib"
    source = Path(__file__).with_name("sycl_images.cpp")
    environment.run("c++", "-std=c++17", "-O2", "-fPIC", "-c", source, "-o", lib / "sycl_images.o")
    (lib / "libsycl.so").write_text("INPUT(sycl_images.o libsycl.so.9)\n")  # a linker script
    command = (
        f"{_ONEAPI}/bin/icpx",
        "--start-no-unused-arguments",
        f"-isystem{include}/sycl/stl_wrappers",
        f"-isystem{include}",
        f"-L{lib}",
        "-Wl,--wrap=__sycl_register_lib,--wrap=__sycl_unregister_lib",
        "--end-no-unused-arguments",
    )
    icpx = _RUNTIME / "bin" / "icpx"
    icpx.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    icpx.chmod(0o755)
    (_RUNTIME / _FINISHED).touch()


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


def build_portable(environment: Environment, icpx: Path, sources: str, unit: str) -> Path:
    """The tests' backend for the SYCL CPU device, from the `sources`, which are comma-separated
    patterns. It emulates the matrix `unit`, in sub-groups of that unit's width."""
    source, name = ROOT / "tests" / "portable", f"portable-{unit}"
    variables = {"CXX": str(icpx), "LLM_KERNELS_SUB_GROUP": str(MATRIX_UNITS[unit])}
    variables |= {"LLM_KERNELS_SOURCES": sources, "LLM_KERNELS_MATRIX_UNIT": unit}
    folder = wheels.build_from(environment, source, name, **variables)
    return wheels.find(environment.session, folder, "kernels-portable")


def runtime_variables(icpx: Path) -> dict[str, str]:
    """What a process needs to find the SYCL runtime of this compiler."""
    lib = icpx.parent.parent / "lib"
    folders = filter(None, (str(lib), os.environ.get("LD_LIBRARY_PATH")))
    variables = {"LD_LIBRARY_PATH": os.pathsep.join(folders)}
    if lib.parent == _RUNTIME:  # pip does not register the CPU device with OpenCL's loader
        variables["OCL_ICD_FILENAMES"] = str(lib / "libintelocl.so")
    return variables
