"""The CUDA wheel on a host with no GPU. `nox -s build-cuda` builds and installs it for this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from llm_kernels import __version__

DIST = Path(__file__).resolve().parents[2] / "dist"


def python(*arguments, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("LLM_KERNELS_")}
    environment = inherited | {"CUDA_VISIBLE_DEVICES": ""} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def assert_names_the_cause(text):
    if torch.version.cuda:
        assert "there is no NVIDIA driver (libcuda.so.1" in text or "no NVIDIA GPU" in text
    else:
        assert "built without CUDA; install a CUDA build of torch" in text


def test_the_extra_resolves_to_our_wheels():
    dry_run = ["-m", "pip", "install", "--dry-run", "--no-index", "--find-links", str(DIST)]
    done = python(*dry_run, "--upgrade", "kernels[cuda]", PYTHONPATH="")
    assert done.returncode == 0, done.stderr
    chosen = done.stdout.rpartition("Would install")[2].replace("_", "-").split()
    names = ("kernels", "kernels-common", "kernels-cuda", "llm-kernels")
    assert sorted(chosen) == [f"{name}-{__version__}" for name in names]


def test_one_wheel_serves_every_python():
    (wheel,) = DIST.glob("kernels_cuda-*.whl")
    assert "-py3-none-" in wheel.name
    assert not wheel.name.endswith("-any.whl")


def test_import_is_silent():
    done = python("-c", "import llm_kernels")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_call_explains_what_is_missing():
    done = python("-c", "import torch, llm_kernels; llm_kernels.moe_sum(torch.ones(1, 1, 1))")
    assert "llm_kernels.NoBackendError: moe_sum: no backend serves" in done.stderr
    assert_names_the_cause(done.stderr)


def test_demanding_the_backend_fails_the_import():
    done = python("-c", "import llm_kernels", LLM_KERNELS_BACKEND="cuda")
    assert "demands 'cuda', which is unusable" in done.stderr
    assert_names_the_cause(done.stderr)


def test_doctor_fails_and_describes_the_build():
    done = python("-m", "llm_kernels", "doctor", "--json")
    assert done.returncode == 1
    (backend,) = json.loads(done.stdout)["backends"]
    assert (backend["name"], backend["loaded"]) == ("cuda", False)
    assert "sm_" in backend["details"]
    assert_names_the_cause(backend["reason"])
