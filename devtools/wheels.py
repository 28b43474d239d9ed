"""Builds our wheels, and installs them where only one session sees them."""

import shutil
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import nox

from .environment import ROOT, Environment

BUILD = ROOT / "build"
DIST = ROOT / "dist"

# What every backend runs on. The short name `kernels` stays out, as transformers needs its own.
CORE = ("kernels-common", "llm-kernels")
# What builds with no vendor's toolchain.
ANYWHERE = (*CORE, "kernels", "kernels-cpu", "kernels-ascend")
_KEPT_BY_CMAKE = ("CXX", "CUDACXX", "CUDAFLAGS", "ROCM_PATH")


def source_of(package: str) -> Path:
    return ROOT / "common" if package == "kernels-common" else ROOT / "packages" / package


def build(environment: Environment, package: str, **variables: str) -> Path:
    """Returns the wheel of `package`, built with these environment variables."""
    folder = build_from(environment, source_of(package), package, **variables)
    return find(environment.session, folder, package)


def build_from(environment: Environment, source: Path, name: str, **variables: str) -> Path:
    """Builds `source` under `build/`, and returns the folder that holds its wheel."""
    folder = BUILD / "wheels" / environment.session.name / name
    shutil.rmtree(folder, ignore_errors=True)
    # CMake keeps a folder's first compiler and flags, so each choice has a folder of its own.
    compiler = "".join(variables.get(each, "") for each in _KEPT_BY_CMAKE)
    suffix = f"-{zlib.crc32(compiler.encode()):08x}" if compiler else ""
    reuse = f"--config-settings=build-dir={BUILD / name}{suffix}"
    offline = ("--no-build-isolation", "--no-deps", "--no-index")
    environment.module("pip", "wheel", "-q", *offline, "-w", folder, reuse, source, **variables)
    return folder


def build_core(environment: Environment) -> list[Path]:
    return [build(environment, package) for package in CORE]


def find(session: nox.Session, folder: Path, package: str) -> Path:
    found = list(folder.glob(_pattern(package)))
    if len(found) != 1:
        session.error(f"{folder} must hold one wheel of {package}, not {len(found)}")
    return found[0]


def install(environment: Environment, name: str, wheels: Iterable[Path]) -> Environment:
    """Returns `environment` plus these wheels, which go into a fresh `build/site/NAME`."""
    folder = BUILD / "site" / name
    shutil.rmtree(folder, ignore_errors=True)
    environment.install_into(folder, "--no-deps", "--no-index", *wheels)
    return environment.with_folder(folder)


def audit(environment: Environment, wheels: Iterable[Path]) -> None:
    """Ends the session if a native one of these wheels is not fit to ship."""
    if native := [wheel for wheel in wheels if not wheel.name.endswith("-any.whl")]:
        environment.module("devtools.audit", *native)


def publish(environment: Environment, wheels: Sequence[Path]) -> None:
    """Audits wheels and copies them into dist/, in place of earlier builds of the same packages."""
    audit(environment, wheels)
    DIST.mkdir(exist_ok=True)
    for wheel in wheels:
        for earlier in DIST.glob(_pattern(wheel.name.partition("-")[0])):
            earlier.unlink()
        environment.session.log(f"wrote {shutil.copy(wheel, DIST)}")


def _pattern(package: str) -> str:
    return f"{package.replace('-', '_')}-*.whl"
