"""The environments in which the Ascend backend is tested."""

import sys

import nox

from .environment import (
    CACHE,
    ROOT,
    Environment,
    ask_torch,
    for_device,
    layered,
    managed,
    requirements,
)

# Holds the backend `ascend-interpreted` and the tools of the compile gate.
HARNESS = ROOT / "tests" / "ascend" / "site"
# The dependency groups of the upstream releases whose front end must take every kernel.
FRONT_ENDS = ("triton-3-2", "triton-3-6")


def host_environment(session: nox.Session) -> Environment:
    """One of its own, since triton-ascend installs as `triton`."""
    if sys.version_info >= (3, 12):
        session.error("triton-ascend 3.2.0 has no wheel past Python 3.11: run nox with that")
    return layered(managed(session, "build", "test", "parallel"), "ascend", "ascend")


def with_alone(environment: Environment, group: str) -> tuple[Environment, str]:
    """Puts a group's one package, without its dependencies, ahead. Also returns its version."""
    (need,) = requirements(group)
    name, version = need.split("==")
    folder = CACHE / f"{name}-{version}-{sys.implementation.cache_tag}"
    if not folder.exists():
        environment.install_into(folder, "--no-deps", "--no-compile", need)
    return environment.with_folder(folder), version


def npu_environment(session: nox.Session) -> Environment:
    """The running Python, which must see an NPU."""
    if ask_torch("torch.npu.device_count() > 0") != "True":
        session.error(
            "No Ascend NPU was found: the Python that runs nox must have torch, torch-npu and "
            "triton-ascend, with CANN's set_env.sh sourced. `nox -s test-ascend-host` needs none"
        )
    # torch-npu plugs into a CPU build of torch, so any build will do.
    return for_device(session, "__version__", "build", "test")
