"""Cross-builds the CPU wheel for aarch64 on x86-64, and tests it under QEMU.

pip and the tests run in Debian's arm64 Python, so the wheel gets its tag and its torch as on an Arm
machine. CMake and the compiler run natively.
"""

import shlex
from pathlib import Path

from . import debian, wheels
from .environment import TOOLCHAINS, Environment, requirements
from .suite import KERNEL_TESTS, SMALL, selection

_FETCHED = TOOLCHAINS / "aarch64"
_TOOLS, _SYSTEM, _SITE, _PROGRAMS = (_FETCHED / name for name in ("tools", "system", "site", "bin"))
_RELEASE, _PYTHON, _PREFIX = "bookworm", "3.11", "aarch64-linux-gnu-"
# Graviton2's core, with neither SVE nor bf16. On one of Armv8.0, this torch cannot be imported.
_PROCESSOR = "neoverse-n1"


def test(host: Environment) -> None:
    """Runs the small cases of every kernel. The session's arguments go to pytest."""
    if not (_PROGRAMS / "python").exists():
        _fetch(host)
    _install(host, requirements("aarch64", "run", "test"), requirements("aarch64-alone"))
    emulated = Environment(host.session, _PROGRAMS / "python", (_SITE,))
    wheel = _build(host, emulated)
    wheels.audit(host, [wheel])
    installed = wheels.install(emulated, "aarch64", [*wheels.build_core(host), wheel])
    options = "-q", *selection("cpu", KERNEL_TESTS), "-m", SMALL
    installed.module("pytest", *options, *host.session.posargs)


def _build(host: Environment, emulated: Environment) -> Path:
    variables = {
        "CXX": str(_PROGRAMS / f"{_PREFIX}g++"),
        "CMAKE_ARGS": "-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "CMAKE_EXECUTABLE": str(host.python.with_name("cmake")),
        "CMAKE_MAKE_PROGRAM": str(host.python.with_name("ninja")),
    }
    return wheels.build(emulated, "kernels-cpu", **variables)


def _fetch(host: Environment) -> None:
    releases = (_RELEASE,)
    debian.unpack(host, _TOOLS, "g++-aarch64-linux-gnu", "qemu-user-static", releases=releases)
    system = f"python{_PYTHON}", "libstdc++6"
    debian.unpack(host, _SYSTEM, *system, releases=releases, architecture="arm64")
    _write_scripts()


def _write_scripts() -> None:
    _PROGRAMS.mkdir(exist_ok=True)
    tools = _TOOLS / "usr/bin"
    libraries = "env", f"LD_LIBRARY_PATH={debian.libraries(_TOOLS)}"
    _write_script(f"{_PREFIX}g++", *libraries, tools / f"{_PREFIX}g++", f"--sysroot={_TOOLS}")
    for name in (f"{_PREFIX}nm", f"{_PREFIX}strip"):  # CMake looks beside the compiler
        _write_script(name, *libraries, tools / name)

    # As its own argv[0] the script is sys.executable, and so starts subprocesses too. Python then
    # looks for its library beside the script's folder.
    (_FETCHED / "lib").unlink(missing_ok=True)
    (_FETCHED / "lib").symlink_to(_SYSTEM / "usr/lib")
    qemu = tools / "qemu-aarch64-static", "-L", _SYSTEM, "-cpu", _PROCESSOR
    python = "-0", _PROGRAMS / "python", _SYSTEM / f"usr/bin/python{_PYTHON}"
    # Last, since test() takes it for a finished fetch.
    _write_script("python", *qemu, "-U", "PYTHONDONTWRITEBYTECODE", *python)


def _write_script(name: str, *command: str | Path) -> None:
    script = _PROGRAMS / name
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)


def _install(host: Environment, packages: list[str], alone: list[str]) -> None:
    record, wanted = _SITE / "requirements.txt", "\n".join([*packages, *alone])
    if record.exists() and record.read_text() == wanted:
        return
    platforms = (f"--platform=manylinux{kind}_aarch64" for kind in ("_2_28", "2014"))
    target = *platforms, f"--python-version={_PYTHON}", "--only-binary=:all:"
    host.install_into(_SITE, *target, *packages)
    host.install_into(_SITE, *target, "--no-deps", *alone)
    record.write_text(wanted)
