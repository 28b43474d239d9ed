"""The Python that a session builds and tests with.

Our wheels never go into it: they go into a private folder on PYTHONPATH. So one environment serves
every session and is kept between runs, and so can an interpreter that is not ours to change.
"""

import argparse
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import nox
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".nox"
# Compilers of a gigabyte or more, which all checkouts share.
TOOLCHAINS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llm-kernels"


@dataclass(frozen=True)
class Environment:
    session: nox.Session
    python: Path
    folders: tuple[Path, ...] = ()

    def with_folder(self, folder: Path) -> "Environment":
        """Returns this environment plus what `pip install --target folder` installed."""
        return replace(self, folders=(folder, *self.folders))

    def run(self, program: str | Path, *arguments: str | Path, **variables: str) -> None:
        """Runs a program that is installed in this environment."""
        programs = [*(folder / "bin" for folder in self.folders), self.python.parent]
        variables |= {
            "PATH": _joined(programs, os.environ.get("PATH")),
            "PYTHONPATH": _joined(list(self.folders), os.environ.get("PYTHONPATH")),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_ROOT_USER_ACTION": "ignore",
        }
        # nox would look on its own PATH.
        found = shutil.which(program, path=variables["PATH"]) or program
        self.session.run(found, *arguments, env=variables, external=True)

    def module(self, name: str, *arguments: str | Path, **variables: str) -> None:
        self.run(self.python, "-m", name, *arguments, **variables)

    def install_into(self, folder: Path, *arguments: str | Path) -> None:
        self.module("pip", "install", "--quiet", "--upgrade", "--target", folder, *arguments)


def option_parser() -> argparse.ArgumentParser:
    """For a session's own options among its arguments. `parse_known_args` leaves the rest."""
    return argparse.ArgumentParser(prog="nox --", add_help=False, allow_abbrev=False)


def requirements(*groups: str) -> list[str]:
    project = nox.project.load_toml(ROOT / "pyproject.toml")
    return [need for group in groups for need in project["dependency-groups"][group]]


def managed(session: nox.Session, *groups: str) -> Environment:
    """The virtual environment `.nox/env`, holding torch and these dependency groups."""
    return _virtual(session, CACHE / "env", requirements("torch", "run", *groups))


def layered(base: Environment, name: str, *groups: str) -> Environment:
    """The virtual environment `.nox/NAME`, which adds groups to the managed one and hides them
    from it. Where the two differ in a package, this one's is found first."""
    return _virtual(base.session, CACHE / name, requirements(*groups), beneath=CACHE / "env")


def _virtual(
    session: nox.Session, folder: Path, wanted: list[str], beneath: Path | None = None
) -> Environment:
    environment = Environment(session, folder / "bin" / "python")
    record = folder / "requirements.txt"
    if not (record.exists() and environment.python.exists()):
        session.run(sys.executable, "-m", "virtualenv", "--quiet", "--clear", folder, external=True)
        record.touch()
    if beneath:
        (own,), (theirs,) = (each.glob("lib/*/site-packages") for each in (folder, beneath))
        (own / "beneath.pth").write_text(f"{theirs}\n")
    installed = record.read_text().splitlines()
    if not set(wanted) <= set(installed):
        # Few of the modules are ever imported, and Python compiles those itself unless told not to.
        bytecode = "--compile" if sys.dont_write_bytecode else "--no-compile"
        environment.module("pip", "install", "--quiet", bytecode, *wanted)
        kept = {Requirement(need).name: need for need in (*installed, *wanted)}
        record.write_text("\n".join(kept.values()))
    return environment


def ask_torch(expression: str) -> str:
    """What the running Python prints for an expression on `torch`, or "" if that fails."""
    command = [sys.executable, "-c", f"import torch; print({expression})"]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else ""


def for_device(session: nox.Session, torch_build: str, *groups: str) -> Environment:
    """The running Python if its `torch.version` names `torch_build`, else the managed one.

    The running Python needs no network unless it lacks a requirement, which then goes into a
    private folder.
    """
    if not ask_torch(f"torch.version.{torch_build} or ''"):
        return managed(session, *groups)
    folder = CACHE / f"extras-{sys.implementation.cache_tag}"
    environment = Environment(session, Path(sys.executable)).with_folder(folder)
    missing = [need for need in requirements("run", *groups) if not _is_met(need, folder)]
    if missing:
        environment.install_into(folder, *missing)
    return environment


def _is_met(need: str, folder: Path) -> bool:
    requirement = Requirement(need)
    for found in metadata.distributions(name=requirement.name, path=[str(folder), *sys.path]):
        return requirement.specifier.contains(found.version, prereleases=True)
    return False


def _joined(first: list[Path], rest: str | None) -> str:
    return os.pathsep.join([*map(str, first), *([rest] if rest else [])])
