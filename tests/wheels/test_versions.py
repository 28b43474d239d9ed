"""The oldest and the newest torch, on two Pythons. `nox -s test-installs -- --matrix` runs this."""

import os

import pytest

from .venvs import BUILD_TOOLS, FROM_DIST, sdists, with_torch

TORCH = {"OLD": "torch==2.10.*", "NEW": "torch"}


@pytest.fixture(scope="module", params=TORCH)
def original(request):
    with with_torch(TORCH[request.param], os.environ[f"INSTALLS_{request.param}_PYTHON"]) as venv:
        yield venv


def versions_in(report):
    return next(line for line in report.splitlines() if line.startswith("torch "))


def test_the_one_cpu_wheel(original):
    with original.copy() as venv:
        venv.pip("install", *FROM_DIST, "--only-binary=:all:", "kernels[cpu]")
        print(versions_in(venv.check()))


def test_the_sdists_build_against_it(original):
    with original.copy() as venv:
        venv.pip("install", *BUILD_TOOLS)
        ours = sdists("kernels-common", "llm-kernels", "kernels-cpu")
        venv.pip("install", "--no-index", "--no-cache-dir", "--no-build-isolation", *ours)
        print(versions_in(venv.check()))
