"""The official vLLM package on its CPU platform.

Its compiled kernels are for CUDA and do not load. Expected results come from its PyTorch paths, and
a call that reaches one of its kernels meets the `kernel` fixture's recorder.
"""

import os

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}

import pytest
import torch
from vllm import _custom_ops
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.platforms import current_platform

from .harness import load_plugins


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
    torch.manual_seed(0)
    config = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    with set_current_vllm_config(config), torch.no_grad():
        yield config
    vars(_custom_ops).update(functions)
    op_registry_oot.clear()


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
