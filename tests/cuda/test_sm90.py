"""The shared TMA, wgmma and pipeline headers, on a GPU. `nox -s test-cuda` runs this."""

import os
import subprocess

import pytest
import torch

from tests.cuda.program import CONFIGS, build


@pytest.fixture(scope="module")
def verdict(tmp_path_factory):
    folder = build(tmp_path_factory.mktemp("program"))

    # A process each, since a fault ends all later work in its process.
    def verdict(config, program="with_sm90", arch=""):
        variables = os.environ | {"LLM_KERNELS_CUDA_ARCH": arch}
        command = [folder / program, config]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
        print(f"{config}: {done.stdout}{done.stderr}", end="")
        return done.stdout.strip()

    return verdict


def fallback(config):
    return "right on sm80" if config == "plain" else "declined"


@pytest.mark.parametrize("config", CONFIGS)
def test_hopper_multiplies_and_other_gpus_fall_back(verdict, config):
    hopper = torch.cuda.get_device_capability(0) == (9, 0)
    assert verdict(config) == ("right on sm90" if hopper else fallback(config))


@pytest.mark.parametrize("config", ["plain", "bf16"])
@pytest.mark.parametrize("how", [{"arch": "80"}, {"program": "without_sm90"}], ids=["cap", "build"])
def test_without_sm90a_the_sm80_kernel_serves_or_declines(verdict, config, how):
    assert verdict(config, **how) == fallback(config)
