"""Nothing changes unless the user asks, and then only in an SGLang that the plugin knows."""

import subprocess
import sys
from collections import defaultdict
from importlib import metadata
from types import SimpleNamespace

import pytest
import sglang
import torch
from sglang.srt import plugins
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.model_executor.cuda_graph_config import CudaGraphConfig, PhaseConfig
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context, get_parallel

from llm_kernels.integrations._sglang import RELEASES, model

from .harness import calls


@pytest.fixture
def hooks_with(monkeypatch):
    """Returns a function that loads plugins as SGLang does, and gives what they hook."""
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setattr(HookRegistry, "_hooks", defaultdict(list))
    monkeypatch.setattr(HookRegistry, "apply_hooks", lambda: None)

    def load(names):
        if names is not None:
            monkeypatch.setenv("SGLANG_PLUGINS", names)
        plugins.load_plugins()
        return list(HookRegistry._hooks)

    return load


def test_this_is_an_official_release():
    assert metadata.version("sglang") in RELEASES


@pytest.mark.parametrize("names", [None, "", "another", "llm_kernels_too"])
def test_installing_changes_nothing(names, hooks_with, log):
    assert not hooks_with(names) and not log()


def test_installing_imports_nothing():
    script = (
        "import sys; from importlib.metadata import entry_points;"
        "entry_points(group='sglang.srt.plugins')['llm_kernels'].load()();"
        "assert not {'llm_kernels', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("version", ["1.0.1", "0.5.23.post1", "1.0.1+cu130"])
def test_opting_in_beside_another_plugin(version, hooks_with, monkeypatch, log):
    monkeypatch.setattr(sglang, "__version__", version)
    assert len(hooks_with("another, llm_kernels")) == 1
    assert not log()


@pytest.mark.parametrize("version", ["0.5.22", "1.0.10", "1.0.1.dev5"])
def test_another_release_is_left_unchanged(version, hooks_with, monkeypatch, log):
    monkeypatch.setattr(sglang, "__version__", version)
    assert not hooks_with("llm_kernels")
    (line,) = log()
    assert line.startswith(f"llm-kernels leaves SGLang unchanged: it is {version},")


def adopt_a_norm(monkeypatch, is_nvidia=True, device="cpu", ranks=None, **settings):
    """On a GPU older than Hopper."""
    monkeypatch.setattr(model, "is_nvidia", lambda: is_nvidia)
    monkeypatch.setattr(model, "is_hopper", lambda: False)
    settings = dict(cuda_graph_config=CudaGraphConfig()) | settings
    ranks = dict(attn_dp_size=1, attn_cp_size=1) | (ranks or {})
    with get_context().override_server_args(**settings) as given, get_parallel().override(**ranks):
        norm = RMSNorm(8)
        model.adopt(SimpleNamespace(device=device, server_args=given, model=norm))
    return norm


def test_other_gpus_get_the_small_ops(monkeypatch, log):
    norm = adopt_a_norm(monkeypatch)
    assert not any("serves" in line for line in log())
    assert log()[-1].endswith("experts and sampling to SGLang: ours are tuned only for Hopper")
    with calls(rms_norm=1):
        norm(torch.ones(2, 8))


TWO = dict(tp_size=2, moe_tp_size=2)
TRACED = CudaGraphConfig(prefill=PhaseConfig(backend="tc_piecewise"))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (dict(is_nvidia=False), "NVIDIA"),
        (dict(device="xpu"), "no backend serves"),
        (dict(enable_torch_compile=True), "compiles"),
        (dict(cuda_graph_config=TRACED), "compiles"),
        (dict(enable_deterministic_inference=True), "deterministic"),
        (dict(speculative_algorithm="EAGLE"), "drafted"),
        (dict(ranks=TWO | dict(attn_dp_size=2)), "data parallel"),
        (dict(ranks=TWO | dict(attn_cp_size=2)), "contexts are split"),
        (dict(dcp_size=2), "contexts are split"),
        (dict(enable_two_batch_overlap=True), "overlap"),
        (dict(enable_nvidia_megakernel=True), "megakernel"),
        (dict(cpu_offload_gb=1), "offloaded"),
    ],
)
def test_it_says_why_and_changes_nothing(settings, reason, monkeypatch, log):
    norm = adopt_a_norm(monkeypatch, **settings)
    with calls():
        norm(torch.ones(2, 8))
    (line,) = log()
    assert line.startswith("llm-kernels leaves SGLang unchanged") and reason in line
