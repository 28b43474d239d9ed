"""Loads plugins as vLLM does, and counts the calls that reach our registered ops."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import vllm
from torch.overrides import _pop_mode_temporarily
from vllm import plugins
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.experts.triton_moe import (
    TritonExperts,
    TritonWNA16Experts,
)
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.model_loader import base_loader, utils
from vllm.model_executor.model_loader.reload import inplace
from vllm.platforms import current_platform

FLOATS = [torch.float32, torch.bfloat16]
since_0_36 = pytest.mark.skipif(vllm.__version__.startswith("0.35."), reason="vLLM 0.35 lacks it")


class ModelSettings:
    """What layers read of a ModelConfig, which would need a checkpoint."""

    dtype = head_dtype = torch.bfloat16
    hf_text_config = hf_config = quantization = None

    def __getattr__(self, name):
        return None


def stand_in_for_kernels(patch):
    """A layer chooses one of vLLM's kernels as it is built, and the CPU lacks most. None runs."""
    kernel = SimpleNamespace(input_quant_key=lambda: None, process_weights_after_loading=id)
    quantisation = "vllm.model_executor.layers.quantization"
    patch.setattr(f"{quantisation}.fp8.init_fp8_linear_kernel", lambda **options: kernel)
    compressed = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
    for module, name, backend in (
        ("auto_awq", "wna16", WNA16MoEBackend),
        ("auto_gptq", "wna16", WNA16MoEBackend),
        (f"{compressed}_wna16", "wna16", WNA16MoEBackend),
        ("fp8", "fp8", Fp8MoeBackend),
        (f"{compressed}_w8a8_fp8", "fp8", Fp8MoeBackend),
    ):
        experts = TritonExperts if name == "fp8" else TritonWNA16Experts
        choice = Mock(return_value=(backend.TRITON, experts))
        patch.setattr(f"{quantisation}.{module}.select_{name}_moe_backend", choice)
    patch.setattr(
        "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method."
        "select_unquantized_moe_backend",
        Mock(return_value=(UnquantizedMoeBackend.TRITON, TritonExperts)),
    )


def no_default_device():
    """vLLM has one only while it builds a model."""
    return _pop_mode_temporarily() if torch._C._len_torch_function_stack() else nullcontext()


def finish_loading(*layers, stock=False):
    """The last step of vLLM's loaders, on a model of these layers."""
    model, device = torch.nn.ModuleList(layers), torch.device(current_platform.device_type)
    settings = get_current_vllm_config().model_config
    with no_default_device():
        (utils if stock else base_loader).process_weights_after_loading(model, settings, device)
    return model


def reload_in_place(model, fill):
    """As the model runner does. `fill` loads the new weights, and its result is returned."""
    config, results = get_current_vllm_config(), []
    model.load_weights = lambda weights: results.append(fill())
    places = [each.data_ptr() for each in model.parameters()]
    inplace.reload_weights(config, model, [], None, True)
    assert [each.data_ptr() for each in model.parameters()] == places
    return results[0]


def assert_near(got, exact, share):
    """The error is at most this share of the result, in the root of the mean square."""
    assert got.shape == exact.shape
    assert (got.float() - exact).norm() <= share * exact.norm()


def load_plugins():
    plugins.plugins_loaded = False
    plugins.load_general_plugins()


@contextmanager
def calls(*ignored, **expected):
    """The block calls exactly these ops of ours, this often."""
    with torch.autograd.profiler.profile() as profile:
        yield
    names = (event.name.partition("::") for event in profile.function_events)
    ours = Counter(op for space, _, op in names if space == "llm_kernels" and op not in ignored)
    assert ours == expected, ours


def assert_rounds_to(got, exact):
    """`got` is the fp32 result `exact`, to the precision of its own dtype."""
    torch.testing.assert_close(got, exact.to(got.dtype))
