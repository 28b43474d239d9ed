"""The official vLLM package on its CPU platform.

Its compiled kernels are for CUDA and do not load. Expected results come from its PyTorch paths, and
a call that reaches one of its kernels meets the `kernel` fixture's recorder.
"""

import logging
import os
from contextlib import nullcontext

os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
os.environ["VLLM_NO_USAGE_STATS"] = "1"

import pytest
import torch
from vllm import _custom_ops, distributed, envs
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.model_loader import base_loader
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from llm_kernels.integrations._vllm import fusions, model, routing

from .harness import ModelSettings, load_plugins, stand_in_for_kernels


@pytest.fixture(scope="session", autouse=True)
def no_engine():
    """The platform would prepare a whole engine, which needs Triton. No layer here does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(current_platform), "check_and_update_config", lambda *config: None)
        yield


@pytest.fixture(autouse=True)
def config(device, monkeypatch):
    """Each test starts from stock vLLM, with custom ops on."""
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    functions, platform = dict(vars(_custom_ops)), type(current_platform)
    monkeypatch.setattr(platform, "get_punica_wrapper", platform.get_punica_wrapper)
    process = base_loader.process_weights_after_loading
    monkeypatch.setattr(base_loader, "process_weights_after_loading", process)
    monkeypatch.setattr(envs, "environment_variables", dict(envs.environment_variables))
    monkeypatch.setattr(model, "_served", [])
    routing.report_run.cache_clear()
    routing.report_left.cache_clear()
    torch.manual_seed(0)
    config = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    with set_current_vllm_config(config), torch.no_grad():
        yield config
    vars(_custom_ops).update(functions)
    op_registry_oot.clear()
    fusions.FUSED.update(dict.fromkeys(fusions.FUSED, False))


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    store = f"file://{tmp_path_factory.mktemp('distributed')}/store"
    with pytest.MonkeyPatch.context() as patch, set_current_vllm_config(VllmConfig()):
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel()
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return caplog


@pytest.fixture
def engine(config, device, one_rank, plugin, monkeypatch):
    """The surroundings in which vLLM builds a bf16 model. The CPU stands in for a Hopper."""
    if device.type == "cpu":
        monkeypatch.setattr(model, "is_hopper", lambda: True)
    stand_in_for_kernels(monkeypatch)
    config.model_config = ModelSettings()
    with nullcontext() if device.type == "cpu" else device, set_default_torch_dtype(torch.bfloat16):
        yield config


@pytest.fixture
def opt_in(monkeypatch):
    """Returns a function that opts in, so that a test can first ask stock vLLM."""

    def run():
        monkeypatch.setenv("VLLM_PLUGINS", "llm_kernels")
        load_plugins()

    return run


@pytest.fixture
def plugin(opt_in):
    opt_in()


@pytest.fixture
def kernel(monkeypatch):
    """Returns a function that records the calls of one of vLLM's compiled kernels."""

    def record(library, name):
        calls = []
        namespace = getattr(torch.ops, library)
        monkeypatch.setattr(namespace, name, lambda *args: calls.append(args), raising=False)
        return calls

    return record
