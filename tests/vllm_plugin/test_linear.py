"""vLLM's linear layers and output head, loaded by its own loaders, run our products."""

import pytest
import torch
from vllm import envs
from vllm.config.lora import LoRAConfig
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.model_executor.models.qwen3 import Qwen3MLP

from llm_kernels.integrations._vllm import model

from .checkpoints import CONFIGS, load, quant_config, tolerance
from .harness import assert_near, calls, finish_loading, no_default_device, reload_in_place

pytestmark = pytest.mark.usefixtures("engine")

HIDDEN, INNER = 256, 512
FORMATS = [name for name in CONFIGS if name != "groups of 16"]


def op_of(format):
    return {"pla": "linear", "fp8": "fp8_linear"}.get(format[:3], "int4_linear")


def mlp(format):
    """Returns the layer, and what it should compute."""
    layer = Qwen3MLP(HIDDEN, INNER, "silu", quant_config(format), prefix="mlp")
    reload.record_metadata_for_reloading(layer)
    return layer, fill(layer, format)


def fill(layer, format):
    gate, up = (load(layer.gate_up_proj, format, INNER, HIDDEN, shard) for shard in (0, 1))
    down = load(layer.down_proj, format, HIDDEN, INNER)
    silu = torch.nn.functional.silu
    return lambda x: (silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T


@pytest.mark.parametrize("format", FORMATS)
def test_qkv_with_a_bias(format):
    layer = linear.QKVParallelLinear(HIDDEN, 128, 2, 1, quant_config=quant_config(format))
    shards = zip("qkv", (256, 128, 128), strict=True)
    weight = torch.cat([load(layer, format, rows, HIDDEN, shard) for shard, rows in shards])
    layer.bias.normal_()
    finish_loading(layer)
    for x in (torch.randn(5, HIDDEN), torch.randn(2, 90, 2 * HIDDEN)[:, :70, :HIDDEN]):
        with calls(**{op_of(format): 1}):
            got, _ = layer(x)
        assert_near(got, x.float() @ weight.T + layer.bias, tolerance(format))


@pytest.mark.parametrize("format", FORMATS)
def test_an_mlp_takes_two_launches_and_no_more_memory(format, log):
    layer, exact = mlp(format)
    before = sum(each.nbytes for each in layer.parameters())
    finish_loading(layer)
    row_scales = 4 * (2 * INNER + HIDDEN)
    assert sum(each.nbytes for each in layer.parameters()) <= before + row_scales
    assert "linear layers x 2, gates inside products x 1" in log.text
    x = torch.randn(7, HIDDEN)
    with calls(**{op_of(format): 2}):
        assert_near(layer(x), exact(x), tolerance(format))


def test_with_adapters_the_gate_stays_apart(config):
    config.lora_config = LoRAConfig()
    layer, exact = mlp("awq")
    finish_loading(layer)
    x = torch.randn(7, HIDDEN)
    with calls(int4_linear=2, silu_and_mul=1):
        assert_near(layer(x), exact(x), tolerance("awq"))


@pytest.mark.compile
@pytest.mark.parametrize("format", ["plain", "awq", "fp8 blocks", "fp8 static"])
def test_one_graph_takes_any_number_of_tokens(format):
    layer, exact = mlp(format)
    finish_loading(layer)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    first, inputs = torch.randn(300, HIDDEN), [torch.randn(n, HIDDEN) for n in (2, 33)]
    torch._dynamo.mark_dynamic(first, 0)
    with no_default_device():
        compiled(first)
        with torch.compiler.set_stance("fail_on_recompile"):
            for x in inputs:
                assert_near(compiled(x), exact(x), tolerance(format))


@pytest.mark.parametrize(
    ("mode", "format"),
    [("layerwise", name) for name in ("plain", "awq", "fp8 static")]
    + [("direct", name) for name in FORMATS],
)
def test_reloaded_weights_lie_where_a_graph_reads_them(mode, format, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    layer, _ = mlp(format)
    loaded, x = finish_loading(layer), torch.randn(7, HIDDEN)
    assert reloads_directly(loaded) == (mode == "direct")
    for _ in range(2):
        exact = reload_in_place(loaded, lambda: fill(layer, format))
        assert_near(layer(x), exact(x), tolerance(format))


def test_an_input_that_the_layer_before_has_quantised():
    layer = linear.RowParallelLinear(HIDDEN, 128, False, quant_config=quant_config("fp8 blocks"))
    weight = load(layer, "fp8 blocks", 128, HIDDEN)
    finish_loading(layer)
    codes = torch.randn(5, HIDDEN).to(torch.float8_e4m3fn)
    scales = torch.rand(2, 5, dtype=torch.float32).T  # column-major
    x = QuantizedActivation(codes, scales, torch.bfloat16, codes.shape, kFp8Dynamic128Sym)
    with calls(fp8_linear=1):
        got, _ = layer(x)
    exact = codes.float() * scales.repeat_interleave(128, 1) @ weight.T
    assert_near(got, exact, tolerance("plain"))


def test_a_product_under_autocast_stays_with_torch(device):
    layer = linear.ReplicatedLinear(HIDDEN, 64, bias=False)
    weight, x = load(layer, "plain", 64, HIDDEN), torch.randn(3, HIDDEN).float()
    finish_loading(layer)
    with calls(), torch.autocast(device.type, torch.bfloat16):
        got, _ = layer(x)
    assert_near(got, x @ weight.T, tolerance("plain"))


def test_the_output_head():
    head = ParallelLMHead(1000, HIDDEN)
    weight, x = load(head, "plain", 1000, HIDDEN), torch.randn(3, HIDDEN)
    finish_loading(head)
    with calls(linear=1):
        assert_near(LogitsProcessor(1000)(head, x), x.float() @ weight.T, tolerance("plain"))


def test_the_layers_taken_are_in_the_key_of_compiled_graphs():
    before = envs.compile_factors()
    finish_loading(mlp("plain")[0])
    assert envs.compile_factors() != before


OBSTACLES = {
    "groups have 16": ("groups of 16", lambda config, patch: None),
    "linear_backend is set": (
        "plain",
        lambda config, patch: patch.setattr(config.kernel_config, "linear_backend", "torch"),
    ),
    "only on Hopper": ("awq", lambda config, patch: patch.setattr(model, "is_hopper", bool)),
    "it is 0.37.0": ("awq", lambda config, patch: patch.setattr("vllm.__version__", "0.37.0")),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_stays_with_vllm_gets_one_line(reason, config, log, monkeypatch):
    format, arrange = OBSTACLES[reason]
    monkeypatch.setattr(
        "vllm.model_executor.layers.quantization.compressed_tensors.schemes."
        "compressed_tensors_wNa16.choose_mp_linear_kernel",
        lambda config: type("Kernel", (), {"__init__": lambda *args, **names: None}),
    )
    layers = torch.nn.ModuleList(
        linear.RowParallelLinear(HIDDEN, 128, quant_config=quant_config(format)) for _ in range(2)
    )
    methods = [layer.quant_method for layer in layers]
    arrange(config, monkeypatch)
    model.adopt(layers, config)
    assert [layer.quant_method for layer in layers] == methods
    (line,) = {id(each): each for each in log.records if each.name == "vllm.llm_kernels"}.values()
    assert "to vLLM" in line.getMessage()
    assert reason in line.getMessage()
