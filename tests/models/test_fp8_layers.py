"""accelerate() on fp8 checkpoints, loaded as transformers does on a GPU.

Its own product is a kernel from the hub, for which a formula stands in.
"""

import copy
from functools import partial

import pytest
import torch
import transformers
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from llm_kernels.integrations import accelerate
from llm_kernels.integrations._serving import kernel_obstacle

from . import quantised, tiny
from .test_awq_layers import saved
from .tiny import OurCalls, logits

SIZES = {"hidden_size": 256, "intermediate_size": 144, "head_dim": 40, "attention_bias": True}
SIZES |= {"num_experts": 3, "num_experts_per_tok": 2, "mlp_only_layers": [0]}


def product(input, weight, scales, block, bias, static, *_):
    if block:
        scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    rows, columns = weight.shape
    if scales.dim():
        scales = scales.repeat_interleave(1 if block else rows // len(scales), 0)[:rows, :columns]
    x = quantised.through_fp8(input, block and block[1], static)
    return torch.nn.functional.linear(x, weight.float() * scales, bias)


def stored(shape, block, expert=False, static=False):
    tensors, values = quantised.fp8(shape, block, "weight_scale_inv")
    if expert:
        tensors["weight_scale_inv"] = torch.atleast_2d(tensors["weight_scale_inv"])
    return tensors | ({"activation_scale": torch.tensor(0.004)} if static else {}), values


@pytest.fixture
def load(device, tmp_path, monkeypatch):
    if kernel_obstacle("fp8_linear", device):
        pytest.skip("this backend has no kernel")
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", product)

    def load(block, static=False, width=128):
        model = tiny.base_model("cpu", "Qwen3Moe", **SIZES, moe_intermediate_size=width)
        format = partial(stored, block=block or (None, None))
        scheme = "static" if static else "dynamic"
        config = dict(quant_method="fp8", weight_block_size=block, activation_scheme=scheme)

        formats = {"experts": partial(format, expert=True), "_proj": partial(format, static=static)}
        quantised.save(model, tmp_path, config, formats)
        options = {"use_kernels": False, "experts_implementation": "eager"}
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(tmp_path / "quantised", **options).to(device)

    return load


def assert_same_modules(model, report):
    """Each on stock's input, since in a whole model a last bit can tip a later code."""
    calls = []
    for name, what in report.replaced.items():
        if what in ("fp8 linear", "experts"):
            model.get_submodule(name).register_forward_hook(lambda *call: calls.append(call))
    with OurCalls() as counts:
        logits(model)
    for module, inputs, got in list(calls):
        with torch.no_grad():
            want = type(module).forward(module, *inputs)
        assert (got - want).norm() < 3e-3 * want.norm()
    return counts["fp8_linear"], counts["fp8_experts"]


@pytest.mark.parametrize("block", [(128, 128), None])
def test_linear_layers_and_experts_run_on_their_own_tensors(load, block):
    model = load(block)
    before, want = saved(model), logits(model)
    report = accelerate(model)
    logits(model)
    assert tiny.left(report) == {}
    assert saved(model) == before
    assert torch.equal(logits(copy.deepcopy(model)), want)
    for name, weight in model.named_parameters():
        if name.endswith("scale_inv"):
            weight.data = weight.data * 0.75
    assert assert_same_modules(model, report) == (11, 1)


def test_static_scales_serve_linear_layers_alone(load):
    model = load(None, static=True)
    with pytest.warns(UserWarning, match="its fp8 scheme has static input scales"):
        report = accelerate(model)
    assert assert_same_modules(model, report) == (11, 0)


@pytest.mark.parametrize(
    ("options", "message", "served"),
    [
        ({"block": (64, 64)}, "its fp8 blocks are 64 by 64, not 128 by 128", 0),
        ({"block": (128, 128), "width": 64}, "its gate ends inside an fp8 block", 11),
    ],
)
def test_another_scheme_is_named(load, options, message, served):
    model = load(**options)
    with pytest.warns(UserWarning, match=f"left quantised layers as they are: {message}$"):
        report = accelerate(model)
    assert list(report.replaced.values()).count("fp8 linear") == served
    assert "experts" not in report.replaced.values()
