"""SGLang's norms, activations and rotary, against their own PyTorch forwards."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.rotary_embedding import get_rope

from llm_kernels.integrations._routing import Unserved
from llm_kernels.integrations._sglang import layers

from .harness import calls

pytestmark = pytest.mark.usefixtures("arguments")

LLAMA_3 = dict(rope_type="llama3", factor=8, low_freq_factor=1, high_freq_factor=4)
YARN = dict(rope_type="yarn", factor=4)


def adopted(layer):
    for weight in layer.parameters():
        weight.normal_()
    layers.adopt(layer)
    return layer


def rope(monkeypatch, rotary_dim=64, is_neox=True, scaling=None):
    monkeypatch.setattr("sglang.srt.layers.rotary_embedding.factory._ROPE_DICT", {})
    scaling = scaling and scaling | dict(original_max_position_embeddings=32)
    return get_rope(64, rotary_dim, 128, 10000, is_neox, scaling, torch.float32)


@pytest.mark.parametrize(
    ("kind", "alone", "fused"),
    [
        (RMSNorm, "rms_norm", "fused_add_rms_norm"),
        (GemmaRMSNorm, "offset_rms_norm", "offset_add_rms_norm"),
    ],
)
@pytest.mark.parametrize("shape", [(5, 48), (2, 3, 48), (0, 48)])
def test_norms(kind, alone, fused, shape, log):
    layer, (x, residual) = adopted(kind(48, eps=0.3)), torch.randn(2, *shape)
    assert not log()
    expected = layer.forward_native(x), layer.forward_native(x.clone(), residual.clone())
    with calls(**{alone: 1, fused: 1}):
        torch.testing.assert_close((layer(x), layer(x, residual)), expected)
    assert log() == [f"llm-kernels serves {kind.__name__}"]


@pytest.mark.parametrize(
    ("make", "op"),
    [
        (SiluAndMul, "silu_and_mul"),
        (partial(GeluAndMul, "tanh"), "gelu_and_mul"),
        (partial(GeluAndMul, "none"), "gelu_and_mul"),
    ],
)
def test_activations(make, op):
    layer, x = adopted(make()), 3 * torch.randn(7, 80)
    with calls(**{op: 1}):
        torch.testing.assert_close(layer(x), layer.forward_native(x))
    with calls():
        torch.testing.assert_close(layer(x.double()), layer.forward_native(x.double()))


@pytest.mark.parametrize(
    "options", [{}, dict(rotary_dim=32, is_neox=False), dict(scaling=LLAMA_3), dict(scaling=YARN)]
)
def test_rotary_on_slices_of_qkv(options, monkeypatch):
    layer, positions = adopted(rope(monkeypatch, **options)), torch.tensor([0, 99, 7])
    query, key, _ = torch.randn(3, 384).split([256, 64, 64], dim=1)
    expected = layer.forward_native(positions, query, key)
    with calls(rotary_embedding=1):
        torch.testing.assert_close(layer(positions, query, key), expected)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(var_hidden_size=16), "part of the row"),
        (dict(cast_x_before_out_mul=True), "round in another way"),
        (dict(fp32_residual=True), "round in another way"),
        (dict(override_orig_dtype=torch.float16), "round in another way"),
        (dict(weight_dtype=torch.float16), "dtypes or layouts"),
    ],
)
def test_other_norms_are_left(options, reason, log):
    layer, x = adopted(RMSNorm(48, **options)), torch.randn(5, 48)
    with calls():
        assert torch.equal(layer(x), layer.forward_native(x))
        layer(x)
    (line,) = log()
    assert line.startswith("llm-kernels leaves calls of RMSNorm to SGLang") and reason in line


def test_a_norm_writes_only_what_sglang_would():
    layer, (x, residual, third) = adopted(RMSNorm(48)), torch.randn(3, 2, 3, 48)
    for tensors in ((x, x), (x[:, :2], residual[:, :2]), (x, residual, third)):
        expected = layer.forward_native(*(each.clone() for each in tensors))
        with calls():
            torch.testing.assert_close(layer(*tensors), expected)


def test_fused_kernels_are_kept(monkeypatch, log):
    norm, rotary = RMSNorm(48), rope(monkeypatch)
    linear = SimpleNamespace(
        quant_method=object.__new__(Fp8LinearMethod), input_scale=torch.ones(1)
    )
    norm.fuse_input_quant(linear)
    for layer in (norm, rotary):
        layer._resolve_forward_method = lambda: lambda *args, **kwargs: "fused"
        layers.adopt(layer)
    positions, (query, key) = torch.arange(2), torch.ones(2, 2, 64)
    with calls():
        assert norm(torch.ones(2, 48)) == "fused"
        assert rotary(positions, query, key, fused_set_kv_buffer_arg=object()) == "fused"
    assert [line.rpartition(": ")[2] for line in log()] == [
        "its kernel also quantises",
        "its kernel also writes the cache",
    ]
    linear.input_scale = None  # it now quantises each token by itself
    with calls(rms_norm=1):
        norm(torch.ones(2, 48))


def test_sglang_may_still_fuse_an_activation_with_quantisation():
    """This is the condition of its DenseSiluAndMulQuant, whose kernel needs a GPU."""
    layer = adopted(SiluAndMul())
    assert type(layer) is SiluAndMul and layer._forward_method == layer.forward_cuda


def test_layers_with_another_forward_are_left(monkeypatch):
    multimodal = rope(monkeypatch, scaling=dict(rope_type="default", mrope_section=[8, 12, 12]))
    with pytest.raises(Unserved, match="a forward of their own"):
        layers.adopt(multimodal)
    pinned = RMSNorm(48)
    pinned._forward_method = pinned.forward_triton
    with pytest.raises(Unserved, match="the model has chosen"):
        layers.adopt(pinned)
