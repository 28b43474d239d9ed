"""Tests the CPU backend and the binding under AddressSanitizer and UBSan."""

import os
import subprocess
from pathlib import Path

from . import wheels
from .environment import ROOT, Environment
from .suite import has_avx512, selection

_SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow"
_BUILD = {
    "CXXFLAGS": f"{_SANITIZERS} -fno-sanitize-recover=all -fno-omit-frame-pointer -O2 -g1",
    "LDFLAGS": _SANITIZERS,
    "SKBUILD_CMAKE_BUILD_TYPE": "None",
    "SKBUILD_INSTALL_STRIP": "false",
}
# Freed memory is held back to catch its use, which the test of threads would take for growth.
_SUITE = ("-k", "not memory_does_not_grow")
# By instruction set. The huge cases take minutes here, and all sets share their index arithmetic.
_BEST = "not model and not compile"
_OLDER = ("avx2", "baseline") if has_avx512() else ("baseline",)
_CHOSEN = {"": _BEST} | dict.fromkeys(_OLDER, f"{_BEST} and not huge")
_LONG_RUN = ("tests/conformance/test_properties.py", "--property-examples=100")


def test_cpu(environment: Environment) -> None:
    """Runs the suite and a long property run, or else the session's arguments, on each ISA."""
    session = environment.session
    variables = _runtime_variables(environment)
    folder = wheels.build_from(environment, ROOT / "packages/kernels-cpu", "sanitized", **_BUILD)
    built = [*wheels.build_core(environment), wheels.find(session, folder, "kernels-cpu")]
    installed = wheels.install(environment, "sanitized", built)
    for seed, isa in enumerate(_CHOSEN, 1):
        session.log(f"The {isa or 'best'} instruction set")
        runs = [(*_SUITE, "-m", _CHOSEN[isa]), (*_LONG_RUN, f"--property-seed={seed}")]
        for arguments in [tuple(session.posargs)] if session.posargs else runs:
            # A report ends the process, so it would be lost if pytest captured the descriptor.
            options = ("-q", *selection("cpu", ("tests/conformance",)), "--capture=sys", *arguments)
            installed.module("pytest", *options, LLM_KERNELS_CPU_ISA=isa, **variables)


def _runtime_variables(environment: Environment) -> dict[str, str]:
    """What a Python that was built with no sanitizer needs to load a library that has them."""
    # ASan looks for the C++ library's `throw` as it starts, and Python does not link to that.
    preloaded = [_library(environment, name) for name in ("libasan.so", "libstdc++.so")]
    return {
        "LD_PRELOAD": " ".join(preloaded),
        # Python and torch leave memory to the exit. An abort has pytest print the test's stack.
        "ASAN_OPTIONS": "detect_leaks=0:abort_on_error=1:malloc_context_size=2",
        "UBSAN_OPTIONS": "print_stacktrace=1:abort_on_error=1",
    }


def _library(environment: Environment, name: str) -> str:
    compiler = os.environ.get("CXX", "c++")
    command = [compiler, f"-print-file-name={name}"]
    path = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    if not Path(path).is_absolute():
        environment.session.error(f"{compiler} has no {name}. Set CXX to a g++ that has it")
    return path
