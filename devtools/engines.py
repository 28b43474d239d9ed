"""The environments that hold the official vLLM and SGLang, beside our wheels for the CPU."""

import zipfile
from pathlib import Path

import nox

from . import wheels
from .ascend import with_alone
from .environment import (
    CACHE,
    TOOLCHAINS,
    Environment,
    layered,
    managed,
    option_parser,
    requirements,
)


def options(session: nox.Session) -> tuple[bool, list[str]]:
    """Whether `--older` is among the session's arguments, and the rest of them."""
    parser = option_parser()
    parser.add_argument("--older", action="store_true")
    found, arguments = parser.parse_known_args(session.posargs)
    return found.older, arguments


def vllm(session: nox.Session, older: bool) -> tuple[Environment, str]:
    """Also returns vLLM's version. Its compiled files need CUDA, and so stay in the wheel."""
    environment = _prepared(managed(session, "build", "test"), "vllm")
    (need,) = requirements("vllm-older" if older else "vllm-newest")
    version = need.partition("==")[2]
    folder = CACHE / f"vllm-{version}"
    if not folder.exists():
        partial = CACHE / f"vllm-{version}-partial"
        with zipfile.ZipFile(downloaded(environment, need)) as wheel:
            python = [n for n in wheel.namelist() if n.endswith(".py") or ".dist-info/" in n]
            wheel.extractall(partial, python)
        partial.rename(folder)
    return environment.with_folder(folder), version


def sglang(session: nox.Session, older: bool) -> Environment:
    environment = _prepared(managed(session, "build", "test", "model"), "sglang")
    if older:
        environment.module("pip", "install", "--quiet", *requirements("sglang-older-imports"))
        environment, _ = with_alone(environment, "sglang-older")
    return environment


def downloaded(environment: Environment, need: str) -> Path:
    """The wheel of one pinned requirement."""
    folder = TOOLCHAINS / "upstream" / need
    if not any(folder.glob("*.whl")):
        alone = "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder
        environment.module("pip", "download", *alone, need)
    return next(folder.glob("*.whl"))


def _prepared(base: Environment, name: str) -> Environment:
    environment = layered(base, name, name)
    alone = ("--no-deps", "--no-compile", *requirements(f"{name}-alone"))
    environment.module("pip", "install", "--quiet", *alone)
    # With another Python, CMake would compile the backend again.
    built = [*wheels.build_core(base), wheels.build(base, "kernels-cpu")]
    return wheels.install(environment, name, built)
