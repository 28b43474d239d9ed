"""accelerate() on AWQ checkpoints.

transformers loads them into GPTQModel's layers. Where that is not installed, a stand-in with the
same name and buffers takes their place.
"""

import copy
import gc
import io
import weakref
from importlib.util import find_spec

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import llm_kernels as K
from llm_kernels.integrations import accelerate
from llm_kernels.integrations._serving import kernel_obstacle

from . import no_sync, quantised, tiny
from .tiny import LAYERS, OurCalls, assert_as_close, logits

CONFIG = dict(quant_method="awq", bits=4, group_size=32, zero_point=True, version="gemm")
BUFFERS = ("qweight", "qzeros", "scales", "bias")
HALF = torch.float16


class AwqTorchLinear(nn.Module):
    __module__ = "gptqmodel.nn_modules.qlinear.torch_awq"
    bits, group_size, adapter = 4, 32, None

    def __init__(self, tensors):
        super().__init__()
        self.in_features, self.out_features = len(tensors["qweight"]), tensors["scales"].shape[1]
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        self.qweight._is_hf_initialized = True

    def forward(self, x):
        out = x @ K.awq_dequantize(self.qweight + 0, self.scales, self.qzeros + 0)
        return out if self.bias is None else out + self.bias

    def __reduce__(self):
        return nn.Module, (), self.__getstate__()  # pickle could not import this class

    def __copy__(self):
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__())
        return twin


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awq")
    model = tiny.base_model("cpu", dtype=HALF, intermediate_size=96)
    quantised.save(model, folder, CONFIG, {"_proj": quantised.awq})
    return folder


def from_pretrained(folder, dtype=HALF, **options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=dtype, use_kernels=False, **options)


@pytest.fixture
def load(folder, device):
    if kernel_obstacle("int4_linear", device):
        pytest.skip("this backend has no kernel")

    def load():
        if find_spec("gptqmodel"):
            config = transformers.AwqConfig(backend="torch_awq")
            return from_pretrained(folder / "quantised", quantization_config=config).to(device)
        model = from_pretrained(folder / "plain")
        tensors = safetensors.torch.load_file(folder / "quantised/model.safetensors")
        for name in [key.removesuffix(".qweight") for key in tensors if key.endswith("qweight")]:
            parts = {part: tensors.get(f"{name}.{part}") for part in BUFFERS}
            model.set_submodule(name, AwqTorchLinear(copy.deepcopy(parts)))
        return model.to(device)

    return load


def layer(model):
    return model.model.layers[0].self_attn.k_proj


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def test_the_layers_run_on_linear_and_hold_each_weight_once(load, folder, device):
    model = load()
    stock, exact = (
        logits(model),
        logits(from_pretrained(folder / "plain", torch.float32).to(device)),
    )
    model = load()
    size, old = model.get_memory_footprint(), weakref.ref(layer(model).qweight)
    report = accelerate(model)
    gc.collect()
    assert old() is None
    assert layer(model).qweight.held.nbytes == layer(model).qweight.nbytes
    assert model.get_memory_footprint() == size
    assert list(report.replaced.values()).count("AWQ linear") == 7 * LAYERS
    with OurCalls() as calls, torch.inference_mode():
        assert_as_close(logits(model), stock, exact)
    assert (calls["int4_linear"], calls["silu_and_mul"]) == (7 * LAYERS, LAYERS)
    report.undo()
    assert all(type(each) is torch.Tensor for each in model.buffers())
    with OurCalls() as calls:
        assert torch.equal(logits(model), stock)
    assert not calls["int4_linear"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_is_saved_or_copied_is_stock(load, tmp_path, mode):
    ours, stock = load(), load()
    accelerate(ours)
    logits(ours)
    parts = (
        lambda model: model.state_dict(),
        lambda model: model.state_dict(keep_vars=True),
        lambda model: dict(layer(model).named_buffers()),
        lambda model: layer(model).qweight.data,
        lambda model: layer(model).qzeros[1].clone(),
        lambda model: model.model.layers,
    )
    with mode():
        for part in parts:
            assert saved(part(ours)) == saved(part(stock))
            assert saved(copy.deepcopy(part(ours))) == saved(copy.deepcopy(part(stock)))
        for name, model in (("ours", ours), ("stock", stock)):
            model.save_pretrained(tmp_path / name)
    files = [{f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("ours", "stock")]
    assert files[0] == files[1]
    assert b"llm_kernels" not in saved(ours)
    with pytest.raises(RuntimeError, match=r"state_dict\(\)"):
        layer(ours).qweight.data_ptr()


@pytest.mark.parametrize("how", ["state", "assign", "data", "index", "op"])
@torch.no_grad()
def test_a_write_takes_effect_and_a_graph_sees_it(load, device, how):
    ours, stock = layer(load()), layer(load())
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)).to(device, HALF)
    out = ours(x)
    accelerate(ours)
    replay = no_sync.capture(lambda: out.copy_(ours(x)))
    state = {name: tensor.flip(0) for name, tensor in ours.state_dict().items()}
    for each in (ours, stock):
        if how in ("state", "assign"):
            each.load_state_dict(state, assign=how == "assign")
        elif how == "data":
            each.qweight.data.copy_(state["qweight"])
        elif how == "index":
            each.qweight[:40] = state["qweight"][:40]
        else:
            each.qzeros.bitwise_not_()
    want = stock(x)
    assert (out - want).abs().max() > 0.1
    with OurCalls() as calls:
        torch.testing.assert_close(ours(x), want, atol=4e-3, rtol=4e-3)
    assert calls == {"int4_linear": 1}
    if how != "assign":
        replay()
        assert torch.equal(out, ours(x))


def test_moving_gives_the_checkpoints_tensors(load):
    accelerate(ours := layer(load()))
    assert type(ours.to("meta").qweight) is torch.Tensor


def test_gradients_are_stock(load, device):
    ours, stock = layer(load()), layer(load())
    accelerate(ours)
    x = torch.randn(3, 64).to(device, HALF).requires_grad_()
    got, want = (torch.autograd.grad(each(x).square().sum(), x)[0] for each in (ours, stock))
    assert torch.equal(got, want)
    assert ours.qweight.held is not None


@pytest.mark.compile
@torch.no_grad()
def test_the_compiler_takes_a_layer_whole(load, device):
    accelerate(ours := layer(load()))
    x = torch.randn(3, 64).to(device, HALF)
    assert torch.equal(
        torch.compile(lambda x: ours(x), backend="eager", fullgraph=True)(x), ours(x)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 8}, "AWQ weights have 8 bits"),
        ({"group_size": 16}, "in groups of 16"),
        ({"linear_mode": "inference"}, "another layout than GEMM.*torch_awq"),
        ({"__class__": "AwqMarlinLinear"}, "AwqMarlinLinear holds.*torch_awq"),
    ],
)
def test_another_scheme_is_named_and_left_as_it_is(load, change, message):
    odd = layer(model := load())
    for name, value in change.items():
        if name == "__class__":
            value = type(value, (type(odd),), {"__module__": type(odd).__module__})
        setattr(odd, name, value)
    before = odd.qweight
    with pytest.warns(UserWarning, match=f"left quantised layers as they are: .*{message}"):
        assert list(tiny.left(accelerate(model))) == ["model.layers.0.self_attn.k_proj"]
    assert odd.qweight is before


def test_another_method_is_named(device):
    model = tiny.base_model(device)
    model.quantization_method = transformers.utils.quantization_config.QuantizationMethod.GPTQ
    with pytest.warns(UserWarning, match="its layers are in gptq, not in AWQ or fp8"):
        assert "[quantization]" in accelerate(model).left
