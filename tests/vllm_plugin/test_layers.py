"""vLLM's CustomOp layers run our ops, and agree with their own PyTorch forwards."""

from types import SimpleNamespace

import pytest
import torch
from pages import scripts
from vllm.config import CompilationConfig, CompilationMode, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.fusion.fused_act_quant import maybe_fused_act_quant
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    GroupShape,
    kFp8StaticTensorSym,
)

from llm_kernels.integrations._vllm import model

from .harness import FLOATS, assert_rounds_to, calls

pytestmark = pytest.mark.usefixtures("plugin")

ORIGINAL = {"factor": 2.0, "original_max_position_embeddings": 32}
ROTARIES = {
    "default": {},
    "partial": {"partial_rotary_factor": 0.5},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, **ORIGINAL},
    "yarn": {"rope_type": "yarn", **ORIGINAL},
    "linear": {"rope_type": "linear", "factor": 2.0},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
}


@pytest.fixture(params=["forward", "forward_cuda", "forward_hip", "forward_xpu"])
def forward(request):
    """vLLM's own choice, which here is forward_cpu, and what it would choose on each GPU."""
    return lambda layer, *args: getattr(layer, request.param)(*args)


def rotary(kind="default", neox=True):
    rotary_embedding._ROPE_DICT.clear()
    return rotary_embedding.get_rope(16, 64, neox, ROTARIES[kind], torch.float32)


def norm(dtype=torch.float32, **options):
    layer = RMSNorm(48, dtype=dtype, **options)
    if layer.has_weight:
        layer.weight.normal_()
    return layer


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("kind", ROTARIES)
def test_rotary_on_slices_of_qkv(kind, neox, dtype, forward):
    layer, positions = rotary(kind, neox), torch.randint(64, (7,))
    query, key, _ = torch.randn(7, 128).to(dtype).split([64, 32, 32], -1)
    expected = layer.forward_native(positions, query.float().clone(), key.float().clone())
    with calls(rotary_embedding=1):
        got = forward(layer, positions, query, key)
    assert got[0] is query and got[1] is key
    assert_rounds_to(query, expected[0])
    assert_rounds_to(key, expected[1])


def test_rotary_without_a_key(forward):
    layer, positions, query = rotary(), torch.arange(5), torch.randn(5, 2, 16)
    expected = layer.forward_native(positions, query.clone())
    with calls(rotary_embedding=1):
        torch.testing.assert_close(forward(layer, positions, query), expected)


def test_a_rotary_shape_that_we_lack_is_left_to_vllm():
    layer, positions, query = rotary(), torch.arange(6).view(2, 3), torch.randn(6, 32)
    expected = layer.forward_native(positions, query.clone())
    with calls():
        torch.testing.assert_close(layer.forward_cuda(positions, query), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("has_weight", [True, False])
def test_norm(has_weight, dtype, forward):
    layer, exact = norm(dtype, has_weight=has_weight), norm(has_weight=has_weight)
    exact.weight.copy_(layer.weight)
    x, residual = torch.randn(2, 5, 3, 48).to(dtype)
    with calls(rms_norm=1):
        assert_rounds_to(forward(layer, x), exact.forward_native(x.float()))
    total = x + residual
    with calls(fused_add_rms_norm=1):
        normed, summed = forward(layer, x, residual)
    assert torch.equal(summed, total)
    assert_rounds_to(normed, exact.forward_native(total.float()))


NORMS_WE_LACK = {
    "partial variance": lambda x: (norm(var_hidden_size=16), x),
    "another weight dtype": lambda x: (norm(), x.bfloat16()),
    "another residual dtype": lambda x: (norm(torch.bfloat16), x.bfloat16(), x),
    "strided columns": lambda x: (norm(), x.T.contiguous().T),
    "five dimensions": lambda x: (norm(), x[None, None, None]),
    "one tensor twice": lambda x: (norm(), x, x),
}


@pytest.mark.parametrize("case", NORMS_WE_LACK)
def test_a_norm_that_we_lack_is_left_to_vllm(case, forward):
    layer, *args = NORMS_WE_LACK[case](torch.randn(5, 48))
    expected = layer.forward_native(*(each.clone() for each in args))
    with calls():
        torch.testing.assert_close(forward(layer, *args), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("make", "op"),
    [
        (SiluAndMul, "silu_and_mul"),
        (GeluAndMul, "gelu_and_mul"),
        (lambda: GeluAndMul("tanh"), "gelu_and_mul"),
    ],
)
def test_activation(make, op, dtype, forward):
    layer, x = make(), torch.randn(5, 96).to(dtype)
    with calls(**{op: 1}):
        assert_rounds_to(forward(layer, x), layer.forward_native(x.float()))


@pytest.mark.parametrize("make", [SiluAndMul, GeluAndMul])
def test_an_activation_in_fp64_is_left_to_vllm(make):
    layer, x = make(), torch.randn(5, 96).double()
    with calls():
        assert torch.equal(layer(x), layer.forward_native(x))


GROUPS = GroupShape(1, 64)
QUANTISERS = {
    "static": ("fp8_quant_static", GroupShape.PER_TENSOR, {}, [torch.tensor(0.02)]),
    "static groups": ("fp8_quant_static", GROUPS, {}, [torch.linspace(0.01, 0.1, 10).view(5, 2)]),
    "per tensor": ("fp8_quant_per_tensor", GroupShape.PER_TENSOR, {}, []),
    "padded": ("fp8_quant_per_tensor", GroupShape.PER_TENSOR, {"num_token_padding": 17}, []),
    "per token": ("fp8_quant_per_token", GroupShape.PER_TOKEN, {}, []),
    "bounded": ("fp8_quant_per_token", GroupShape.PER_TOKEN, {}, [None, torch.tensor(1.5)]),
    "groups": ("per_group_fp8_quant", GROUPS, {}, []),
    "columns": ("per_group_fp8_quant", GROUPS, {"column_major_scales": True}, []),
    "powers of two": ("per_group_fp8_quant", GROUPS, {"use_ue8m0": True}, []),
}


@pytest.mark.parametrize("case", QUANTISERS)
def test_fp8(case, forward):
    op, shape, options, scales = QUANTISERS[case]
    layer, x = QuantFP8(case.startswith("static"), shape, **options), torch.randn(5, 128)
    expected_codes, expected_scale = layer.forward_native(x, *scales)
    with calls(**{op: 1}):
        codes, scale = forward(layer, x, *scales)
    assert torch.equal(codes.view(torch.uint8), expected_codes.view(torch.uint8))
    torch.testing.assert_close(scale.squeeze(), expected_scale.squeeze(), check_stride=True)


@pytest.mark.parametrize(
    ("shape", "size"), [(GROUPS, (5, 100)), (GroupShape.PER_TENSOR, (2, 5, 8))]
)
def test_an_fp8_shape_that_we_lack_is_left_to_vllm(shape, size):
    layer, x = QuantFP8(False, shape), torch.randn(size)
    with calls():
        torch.testing.assert_close(layer(x), layer.forward_native(x), rtol=0, atol=0)


@pytest.mark.compile
def test_layers_compile_into_one_graph():
    layers = rotary(), norm(), norm(var_hidden_size=16), SiluAndMul()
    quantise = QuantFP8(False, GroupShape.PER_TOKEN)

    def block(positions, x, residual):
        x, residual = layers[1](x + 1, residual + 1)
        query, key = layers[0](positions, *layers[2](x).split([32, 16], -1))
        codes, scales = quantise(layers[3](query))
        return codes.float(), scales, key, residual

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(torch.arange(3), torch.randn(3, 48), torch.randn(3, 48))
    args = torch.arange(7), torch.randn(7, 48), torch.randn(7, 48)
    expected = block(*args)
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        calls(fused_add_rms_norm=1, rotary_embedding=1, silu_and_mul=1, fp8_quant_per_token=1),
    ):
        torch.testing.assert_close(compiled(*args), expected)


def test_the_sample_in_the_docs_keeps_our_layers_on_under_inductor():
    """The engine needs a GPU, so only its compilation config is made."""

    def engine(model, *, compilation_config):
        return CompilationConfig(**compilation_config)

    (script,) = scripts("vllm.md")
    names = {"vllm": SimpleNamespace(LLM=engine), "model": None}
    exec(script, names)

    def run(compilation, **expected):
        compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "inductor"
        with set_current_vllm_config(VllmConfig(compilation_config=compilation)):
            layer = norm()
        with calls(**expected):
            layer(torch.randn(3, 48))

    run(names["llm"], rms_norm=1)
    run(CompilationConfig())


def test_only_layers_that_run_are_reported(config, log):
    class Theirs(RMSNorm):
        """As in the Transformers backend."""

    config.compilation_config.custom_ops = ["all", "-silu_and_mul"]
    model.adopt(torch.nn.ModuleList([norm(), norm(), Theirs(8), SiluAndMul()]), config)
    assert log.messages[-1] == "llm-kernels serves RMSNorm x 2"


@pytest.mark.compile
@pytest.mark.parametrize(("quantised", "expected"), [(True, {}), (False, {"silu_and_mul": 1})])
def test_an_op_that_vllm_fuses_stays_in_its_graph(quantised, expected, config):
    layer, x = SiluAndMul(), torch.randn(3, 48)
    config.compilation_config.mode = CompilationMode.VLLM_COMPILE
    config.compilation_config.pass_config.fuse_act_quant = True
    config.quant_config = object() if quantised else None
    model.adopt(layer, config)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compiled(x)
    with calls(**expected):
        torch.testing.assert_close(compiled(x), layer.forward_native(x))
    with calls(silu_and_mul=1):
        layer(x)


def test_vllm_still_activates_and_quantises_in_one_kernel(kernel):
    launches = kernel("_C", "silu_and_mul_quant")
    down = SimpleNamespace(_input_quant_key=kFp8StaticTensorSym, input_scale=torch.ones(1))
    with calls():
        maybe_fused_act_quant(SiluAndMul(), torch.randn(3, 48), down)
    assert len(launches) == 1
