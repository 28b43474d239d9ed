"""What is saved is what stock vLLM would save, and what it saved is left to it."""

import pytest
import torch
import vllm.config
from safetensors.torch import load_file
from vllm.model_executor.kernels.linear import CPUWNA16LinearKernel
from vllm.model_executor.model_loader.reload import inplace
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

from . import test_experts as experts
from . import test_linear as linear
from .checkpoints import tolerance
from .harness import assert_near, finish_loading, no_default_device, since_0_36


@pytest.fixture(autouse=True)
def cpu_kernel(engine, monkeypatch):
    """vLLM's repacking for the CPU needs its compiled library. This one turns the codes over."""

    def process(self, layer):
        self._transform_param(layer, self.w_q_name, lambda codes: codes.data.flip(0))

    monkeypatch.setattr(CPUWNA16LinearKernel, "process_weights_after_loading", process)


def loaded(make, format, config, stock=False):
    torch.manual_seed(0)
    config.compilation_config.static_forward_context.clear()
    layer, expected = make(format)
    for name, parameter in layer.named_parameters():
        if name.endswith(("weight_shape", "bias")) or (format == "gptq" and "qzeros" in name):
            parameter.zero_()  # which no test loads
    return finish_loading(layer, stock=stock), expected


def digest(tensor):
    return hash(tensor.cpu().flatten().view(torch.uint8).numpy().tobytes())


def saved(model, folder):
    folder.mkdir()
    with no_default_device():
        ShardedStateLoader.save_model(model, str(folder))
    tensors = load_file(next(folder.iterdir()))
    return {name: (t.dtype, t.shape, digest(t)) for name, t in tensors.items()}


@pytest.mark.parametrize("format", linear.FORMATS)
def test_linear_layers_are_saved_as_by_stock_vllm(format, config, tmp_path):
    ours, exact = loaded(linear.mlp, format, config)
    stock, _ = loaded(linear.mlp, format, config, stock=True)
    assert saved(ours, tmp_path / "ours") == saved(stock, tmp_path / "stock")
    x = torch.randn(7, linear.HIDDEN)
    assert_near(ours[0](x), exact(x), tolerance(format))


@pytest.mark.parametrize("format", experts.FORMATS)
def test_experts_are_saved_as_by_stock_vllm(format, config, tmp_path):
    ours, weights = loaded(experts.moe, format, config)
    stock, _ = loaded(experts.moe, format, config, stock=True)
    assert saved(ours, tmp_path / "ours") == saved(stock, tmp_path / "stock")
    inputs = experts.inputs(3)
    config.compilation_config.static_forward_context["moe"] = ours[0]
    got = experts.run(ours[0], config, *inputs)
    assert_near(got, experts.exact(weights, *inputs), tolerance(format))


@pytest.mark.parametrize("load_format", ["sharded_state", "runai_streamer_sharded"])
@pytest.mark.parametrize(("make", "format"), [(linear.mlp, "awq"), (experts.moe, "plain")])
def test_a_sharded_state_stays_with_vllm(make, format, load_format, config, log):
    config.load_config.load_format = load_format
    ours, stock = (loaded(make, format, config, stock)[0] for stock in (False, True))
    assert f"to vLLM: load_format={load_format}" in log.text
    torch.testing.assert_close(dict(ours.named_parameters()), dict(stock.named_parameters()))


@since_0_36
@pytest.mark.parametrize(("make", "format"), [(linear.mlp, "awq"), (experts.moe, "plain")])
def test_peers_are_offered_vllms_layouts(make, format, config, log):
    config.model_share_config = vllm.config.ModelShareConfig()
    ours, stock = (loaded(make, format, config, stock)[0] for stock in (False, True))
    assert "to vLLM: model_share_config is set" in log.text
    torch.testing.assert_close(dict(ours.named_parameters()), dict(stock.named_parameters()))


def test_weights_in_vllms_layout_are_not_copied_into_ours(config):
    ours, _ = loaded(linear.mlp, "awq", config)
    with pytest.raises(ValueError, match="in the checkpoint's format"):
        inplace.reload_weights_from_iterator(config, ours, ours.state_dict().items(), False)
