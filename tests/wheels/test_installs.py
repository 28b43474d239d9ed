"""Each way to install, in a clean environment. `nox -s test-installs` runs this."""

import os

import pytest
from installed.sites import commit_sources
from pages import PAGES, samples

from llm_kernels import __version__

from .host import DIST
from .venvs import BUILD_TOOLS, FROM_DIST, sdists


@pytest.mark.parametrize("name", ["kernels", "llm-kernels"])
def test_the_cpu_extra(venv, name):
    venv.pip("install", *FROM_DIST, f"{name}[cpu]")
    assert ("this library's short name" in venv.check()) == (name == "kernels")


@pytest.mark.parametrize("extra", ["cuda", "rocm", "xpu", "ascend"])
def test_a_vendors_extra_without_its_device(venv, extra):
    if not any(DIST.glob(f"kernels_{extra}-*.whl")) and "INSTALLS_EVERY_EXTRA" not in os.environ:
        pytest.skip(f"`nox -s build-{extra}` has not run")
    venv.pip("install", *FROM_DIST, "--only-binary=:all:", f"kernels[{extra}]")
    report = venv.run("llm-kernels", "check", status=1)
    assert f"{extra} {__version__}: not loaded\n  reason: " in report
    assert "Nothing was checked" in report
    assert "failed with" not in report
    venv.pip("install", *FROM_DIST, "kernels[cpu]")
    assert f"{extra} {__version__}: not loaded" in venv.check()


def test_the_sdists(venv):
    venv.pip("install", *BUILD_TOOLS)
    ours = sdists("kernels-common", "llm-kernels", "kernels", "kernels-cpu", "kernels-ascend")
    venv.pip("install", "--no-index", "--no-cache-dir", "--no-build-isolation", *ours)
    assert "this library's short name" in venv.check()


def test_a_git_url_by_the_documented_commands(venv, tmp_path):
    (commands,) = (block for page in PAGES for block in samples(page, "sh") if "git+" in block)
    venv.run("bash", "-ec", commands, URL=commit_sources(tmp_path / "repository").as_uri())
    venv.check()


MODEL = """
import torch, kernels
from transformers import AutoModelForCausalLM, AutoTokenizer
from llm_kernels.integrations import accelerate

assert callable(kernels.get_kernel)
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
prompt = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
before = model.generate(**prompt, max_new_tokens=8, do_sample=False)
accelerate(model)
with torch.profiler.profile() as profile:
    after = model.generate(**prompt, max_new_tokens=8, do_sample=False)
assert torch.equal(before, after)
assert any(event.key.startswith("llm_kernels::") for event in profile.key_averages())
"""


@pytest.mark.model
def test_beside_the_newest_transformers_and_its_kernels(venv):
    venv.pip("install", "--no-compile", "transformers", "kernels")
    venv.pip("install", *FROM_DIST, "llm-kernels[cpu]")
    venv.run("python", "-c", MODEL)
    assert "`import kernels` gives another package" in venv.check()
    print(*(f"{name} {venv.version_of(name)}" for name in ("transformers", "kernels")), sep=", ")


IMPORT = """
import time, torch
start = time.perf_counter()
import kernels
print(1000 * (time.perf_counter() - start))
"""


def test_import_adds_under_100_ms_to_torchs(venv):
    backends = (wheel.name.partition("-")[0] for wheel in DIST.glob("kernels_*.whl"))
    venv.pip("install", *FROM_DIST, "kernels", *backends)
    times = sorted(float(venv.run("python", "-Wignore", "-c", IMPORT)) for _ in range(5))
    print("import, in ms:", *(f"{time:.0f}" for time in times))
    # A busy machine can only add to it.
    assert times[0] < 100
