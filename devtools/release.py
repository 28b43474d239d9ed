"""Prepares the sessions that test built packages as a user gets them."""

import shutil

import nox

from . import wheels
from .environment import Environment, for_device, managed, option_parser, requirements

# What `torch.version` names in the build of torch that a backend needs. torch-npu plugs into any.
_TORCH_BUILDS = {"cpu": "", "cuda": "cuda", "rocm": "hip", "xpu": "xpu", "ascend": "__version__"}
# The backend that each extra installs.
_EXTRAS = {name: name for name in _TORCH_BUILDS} | {"cuda12": "cuda"}


def built_backend(session: nox.Session) -> tuple[Environment, str, list[str]]:
    """Installs a backend's wheels from dist/. Also returns its name and the other arguments."""
    parser = option_parser()
    parser.add_argument("extra", choices=_EXTRAS)
    options, arguments = parser.parse_known_args(session.posargs)
    name, packages = _EXTRAS[options.extra], (*wheels.CORE, f"kernels-{options.extra}")
    built = [wheels.find(session, wheels.DIST, package) for package in packages]
    build = _TORCH_BUILDS[name]
    environment = for_device(session, build, "test") if build else managed(session, "test")
    return wheels.install(environment, name, built), name, arguments


def test_installs(session: nox.Session) -> None:
    """Tests what is in dist/. `--built` builds nothing, and `--matrix` varies torch and Python."""
    parser = option_parser()
    parser.add_argument("--built", action="store_true")
    parser.add_argument("--matrix", nargs=2, metavar=("OLD_PYTHON", "NEW_PYTHON"))
    options, arguments = parser.parse_known_args(session.posargs)
    variables = {"INSTALLS_TORCH": next(n for n in requirements("torch") if n.startswith("torch"))}
    files = ["test_installs.py", "test_index.py"]
    if options.matrix:
        files = ["test_versions.py"]
        for age, python in zip(("OLD", "NEW"), options.matrix, strict=True):
            found = shutil.which(python) or session.error(f"There is no program {python}")
            variables[f"INSTALLS_{age}_PYTHON"] = found

    environment = managed(session, "build", "test", "sdist")
    if options.built:
        variables["INSTALLS_EVERY_EXTRA"] = "1"
    else:
        _build_without_vendors(environment)
    core = [wheels.find(session, wheels.DIST, package) for package in wheels.CORE]
    paths = f"--override-ini=testpaths={' '.join(f'tests/wheels/{file}' for file in files)}"
    installed = wheels.install(environment, "installs", core)
    installed.module("pytest", paths, "-v", "-raP", *arguments, **variables)


def _build_without_vendors(environment: Environment) -> None:
    """Writes into dist/ the wheels and sdists that need no vendor's toolchain."""
    wheels.publish(environment, [wheels.build(environment, name) for name in wheels.ANYWHERE])
    for package in wheels.ANYWHERE:
        offline = ("--no-isolation", "--skip-dependency-check")
        source = wheels.source_of(package)
        environment.module("build", "-q", "--sdist", *offline, "-o", wheels.DIST, source)
