"""One of two ranks: `python -m vllm_plugin.rank STORE RANK`. Both draw the same checkpoints."""

import sys

import pytest
import torch
from vllm import distributed
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform

from llm_kernels.integrations._vllm import model

from . import test_experts as experts
from .checkpoints import tolerance
from .harness import (
    ModelSettings,
    assert_near,
    calls,
    finish_loading,
    load_plugins,
    stand_in_for_kernels,
)
from .test_linear import HIDDEN, mlp, op_of


def main(store, rank):
    patch = pytest.MonkeyPatch()
    patch.setattr(type(current_platform), "check_and_update_config", lambda *config: None)
    patch.setattr(model, "is_hopper", lambda: True)
    stand_in_for_kernels(patch)
    load_plugins()
    config = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    config.parallel_config.tensor_parallel_size = 2
    with set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(2, rank, f"file://{store}", rank, "gloo")
        distributed.initialize_model_parallel(2)
        config.model_config = ModelSettings()
        torch.set_default_dtype(torch.bfloat16)
        torch.manual_seed(0)
        for format in ("plain", "awq", "gptq", "int4 zeros", "fp8 blocks", "fp8 channels"):
            layer, exact = mlp(format)
            finish_loading(layer)
            x = torch.randn(3, HIDDEN)
            with calls(**{op_of(format): 2}):
                assert_near(layer(x), exact(x), tolerance(format))
        for by_expert in (False, True):
            config.parallel_config.enable_expert_parallel = by_expert
            for format, op in (("plain", "moe"), ("awq", "int4"), ("fp8 blocks", "fp8")):
                config.compilation_config.static_forward_context.clear()
                layer, weights = experts.moe(format)
                finish_loading(layer)
                assert (layer.expert_map is not None) == by_expert
                inputs = experts.inputs(9)
                with calls("topk_softmax", **{f"{op}_experts": 1}):
                    got = experts.run(layer, config, *inputs)
                assert_near(got, experts.exact(weights, *inputs), tolerance(format))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
