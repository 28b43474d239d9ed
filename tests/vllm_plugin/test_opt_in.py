"""Nothing changes unless the user asks, and then only on a vLLM that the plugin knows."""

import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch
import vllm
from vllm import _custom_ops
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.platforms import current_platform

from .harness import calls, load_plugins, since_0_36


def state():
    return dict(vars(_custom_ops)), dict(op_registry_oot), current_platform.get_punica_wrapper()


def test_this_is_the_official_release():
    assert vllm.__version__ == metadata.version("vllm") == os.environ["TESTED_VLLM"]


@pytest.mark.parametrize("names", [None, "", "another", "llm_kernels_too"])
def test_installing_changes_nothing(names, monkeypatch):
    if names is not None:
        monkeypatch.setenv("VLLM_PLUGINS", names)
    before = state()
    load_plugins()
    assert state() == before


def test_installing_loads_no_backend():
    script = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins();"
        "assert '_llm_kernels_vllm' in sys.modules and 'llm_kernels' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_opting_in_beside_another_plugin_and_twice(log, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "another,llm_kernels")
    before = state()
    load_plugins()
    after = state()
    assert all(old != new for old, new in zip(before, after, strict=True))
    assert "llm-kernels is loaded" in log.text
    assert "llm-kernels serves" not in log.text
    log.clear()
    load_plugins()
    assert state() == after
    assert "llm-kernels" not in log.text


def test_opting_in_changes_the_key_of_compiled_graphs(opt_in):
    from vllm.envs import compile_factors

    before = compile_factors()
    opt_in()
    assert compile_factors() != before


def replacing(owner, name, function):
    return lambda patch: patch.setattr(owner, name, function)


OBSTACLES = {
    "a new option": (
        replacing(
            _custom_ops, "moe_sum", lambda input, output, topk_ids=None, expert_map=None, gain=1: 0
        ),
        "gain=1",
    ),
    "another order": (
        replacing(_custom_ops, "moe_sum", lambda output, input: 0),
        "(output, input)",
    ),
    "another default": (
        replacing(_custom_ops, "moe_sum", lambda input, output, topk_ids=0: 0),
        "topk_ids=0",
    ),
    "fewer arguments": (replacing(_custom_ops, "moe_sum", lambda input: 0), "takes (input)"),
    "no function": (lambda patch: patch.delattr(_custom_ops, "awq_dequantize"), "awq_dequantize"),
    "a forward": (replacing(RMSNorm, "forward_xpu", lambda self, x, gate: 0), "(self, x, gate)"),
    "a constructor": (replacing(RMSNorm, "__init__", lambda self, shift: None), "shift"),
    "the wrapper": (replacing(PunicaWrapperCPU, "add_lora_logits", lambda self, z: 0), "(self, z)"),
    "another plugin": (lambda patch: patch.setitem(op_registry_oot, "QuantFP8", int), "QuantFP8"),
    "no backend": (replacing(type(current_platform), "device_type", "xpu"), "no backend serves"),
    "batch invariance": (lambda patch: patch.setenv("VLLM_BATCH_INVARIANT", "1"), "INVARIANT"),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_it_says_why_and_changes_nothing(obstacle, opt_in, log, monkeypatch):
    arrange, reason = OBSTACLES[obstacle]
    arrange(monkeypatch)
    before = state()
    opt_in()
    assert state() == before
    (warning,) = {each.getMessage() for each in log.records if each.name == "vllm.llm_kernels"}
    assert warning.startswith("llm-kernels leaves vLLM unchanged")
    assert reason in warning


def test_an_outside_platform_can_still_register_its_layers(opt_in, monkeypatch):
    monkeypatch.setattr(type(current_platform), "is_out_of_tree", lambda self: True)
    opt_in()
    theirs = RMSNorm.register_oot(type("Theirs", (RMSNorm,), {}))
    assert op_registry_oot == {"RMSNorm": theirs}
    with calls(moe_sum=1):
        _custom_ops.moe_sum(torch.ones(1, 3, 2), torch.empty(1, 2))


def test_an_older_vllm_may_lack_trailing_options(opt_in, monkeypatch):
    monkeypatch.setattr(_custom_ops, "moe_sum", lambda input, output: 0)
    opt_in()
    output = torch.empty(1, 2)
    with calls(moe_sum=1):
        _custom_ops.moe_sum(torch.ones(1, 3, 2), output)
    assert output.tolist() == [[3, 3]]


@pytest.mark.parametrize(
    ("custom_ops", "expected"),
    [(["none"], {}), (["all", "-rms_norm"], {}), (["none", "+rms_norm"], {"rms_norm": 1})],
)
def test_custom_ops_still_switches_a_layer(custom_ops, expected, config, plugin):
    config.compilation_config.custom_ops = custom_ops
    with calls(**expected):
        RMSNorm(8)(torch.ones(2, 8))


@since_0_36
def test_a_layer_may_switch_itself_on(config, plugin):
    config.compilation_config.custom_ops = ["none"]
    with calls(silu_and_mul=1):
        SiluAndMul(enforce_enable=True)(torch.ones(2, 8))
