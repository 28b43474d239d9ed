"""A vendor's wheel on a host with no GPU. `nox -s build-NAME` builds and installs it for this."""

import json
import re
import zipfile

import pytest
import torch

from llm_kernels import __version__

from .host import DIST, ROOT, package_of, python

TARGET_NAMES = {"cuda": "sm_", "rocm": "gfx", "xpu": "SPIR-V"}


@pytest.fixture
def name(pytestconfig):
    return pytestconfig.getoption("backend")


@pytest.fixture
def package(name):
    return package_of(name).__name__


def assert_names_the_cause(name, text):
    if name == "cuda" and torch.version.cuda:
        assert "there is no NVIDIA driver (libcuda.so.1" in text or "no NVIDIA GPU" in text
    elif name == "rocm" and torch.version.cuda:
        assert "is built for CUDA" in text
    else:
        build = {"cuda": "a CUDA", "rocm": "a ROCm", "xpu": "an XPU"}[name]
        assert f"built without {build.split()[1]}; install {build} build of torch" in text


def test_the_extra_resolves_to_our_wheels(package):
    name = package.removeprefix("kernels_")
    dry_run = ["-m", "pip", "install", "--dry-run", "--no-index", "--find-links", str(DIST)]
    done = python(*dry_run, "--upgrade", f"kernels[{name}]", PYTHONPATH="")
    assert done.returncode == 0, done.stderr
    chosen = done.stdout.rpartition("Would install")[2].replace("_", "-").split()
    names = ("kernels", "kernels-common", f"kernels-{name}", "llm-kernels")
    assert sorted(chosen) == [f"{package}-{__version__}" for package in names]


def test_the_wheel_names_its_platform(package):
    (wheel,) = DIST.glob(f"{package}-*.whl")
    assert not wheel.name.endswith("-any.whl")


def test_the_wheel_holds_one_library_and_nothing_of_the_tests(name, package):
    (wheel,) = DIST.glob(f"{package}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = {file for file in archive.namelist() if not re.search(r"\.dist-info/|/$", file)}
    modules = (path.name for path in ROOT.glob(f"packages/kernels-{name}/src/*/*.py"))
    own = (*modules, "build.json", f"lib{package}.so", "py.typed")
    assert files == {f"{package}/{file}" for file in own}
    assert not list(DIST.glob("*portable*"))


def test_import_is_silent():
    done = python("-c", "import llm_kernels")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_call_explains_what_is_missing(name):
    done = python("-c", "import torch, llm_kernels; llm_kernels.moe_sum(torch.ones(1, 1, 1))")
    assert "llm_kernels.NoBackendError: moe_sum: no backend serves" in done.stderr
    assert_names_the_cause(name, done.stderr)


def test_demanding_the_backend_fails_the_import(name):
    done = python("-c", "import llm_kernels", LLM_KERNELS_BACKEND=name)
    assert f"demands '{name}', which is unusable" in done.stderr
    assert_names_the_cause(name, done.stderr)


def test_doctor_fails_and_describes_the_build(name):
    done = python("-m", "llm_kernels", "doctor", "--json")
    assert done.returncode == 1
    (backend,) = json.loads(done.stdout)["backends"]
    assert (backend["name"], backend["loaded"]) == (name, False)
    assert TARGET_NAMES[name] in backend["details"]
    assert_names_the_cause(name, backend["reason"])
