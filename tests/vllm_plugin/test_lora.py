"""vLLM's LoRA layers run our ops, on the wrapper of its CPU platform and on that of its GPUs."""

import pytest
import torch
from vllm.config.lora import LoRAConfig
from vllm.lora import layers as lora
from vllm.lora.ops.triton_ops import LoRAKernelMeta
from vllm.lora.punica_wrapper import get_punica_wrapper, punica_gpu
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.platforms import current_platform

from .harness import calls

HIDDEN, VOCABULARY = 32, 128
RANKS = {7: 8, 9: 3}  # by adapter id; the id 0 is the base model
IDS = [9, 9, 0, 7, 7, 7, 0, 9]

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.fixture(params=["cpu", "gpu"])
def wrapper(request, opt_in, monkeypatch):
    if request.param == "gpu":
        # vLLM imports this only beside Triton, though it needs none.
        monkeypatch.setattr(punica_gpu, "LoRAKernelMeta", LoRAKernelMeta, raising=False)
        name = f"{punica_gpu.__name__}.PunicaWrapperGPU"
        monkeypatch.setattr(type(current_platform), "get_punica_wrapper", lambda *self: name)
    opt_in()
    wrapper = get_punica_wrapper(16, 8, "cpu", lora_config=settings())
    assert type(wrapper).__bases__[-1].__name__ == f"PunicaWrapper{request.param.upper()}"
    assign(wrapper, IDS)
    return wrapper


def settings(dtype=torch.float32, **options):
    config = LoRAConfig(max_lora_rank=8, max_loras=2, **options)
    config.lora_dtype = dtype
    return config


def assign(wrapper, ids, sampled=None, prefill=False):
    mapping = lora.LoRAMapping(ids, sampled or ids, is_prefill=prefill)
    wrapper.update_metadata(mapping, list(RANKS), 3, VOCABULARY)


def adapt(layer, wrapper, inputs, widths, **options):
    """Loads random adapters, and returns the matrix that each id adds to the weight."""
    layer.create_lora_weights(2, settings(**options))
    layer.set_mapping(wrapper)
    deltas = {0: torch.zeros(sum(widths), inputs)}
    for slot, (adapter, rank) in enumerate(RANKS.items()):
        a = [torch.randn(rank, inputs) / 8 for _ in widths]
        b = [torch.randn(width, rank) / 8 for width in widths]
        layer.set_lora(slot, *((a, b) if len(widths) > 1 else (a[0], b[0])))
        deltas[adapter] = torch.cat([up @ down for down, up in zip(a, b, strict=True)])
    return deltas


def filled(layer):
    weight = layer.weight.normal_(std=0.1).clone()
    layer.quant_method.process_weights_after_loading(layer)
    return layer, weight


def product(x, weight, deltas, ids):
    return torch.stack([(weight + deltas[i]) @ row for i, row in zip(ids, x, strict=True)])


def qkv():
    return linear.QKVParallelLinear(HIDDEN, 8, 4, 2, bias=False)


def gate_up():
    return linear.MergedColumnParallelLinear(HIDDEN, [24, 24], bias=False)


def down():
    return linear.RowParallelLinear(HIDDEN, 40, bias=False)


LINEARS = {
    "qkv": (qkv, lora.MergedQKVParallelLinearWithLoRA, [32, 16, 16], {"add_lora": 1}),
    "gate_up": (gate_up, lora.MergedColumnParallelLinearWithLoRA, [24, 24], {"add_lora": 1}),
    "down": (down, lora.RowParallelLinearWithLoRA, [40], {"add_lora": 1}),
    "sharded qkv": (
        qkv,
        lora.MergedQKVParallelLinearWithShardedLoRA,
        [32, 16, 16],
        {"bgmv_shrink": 3, "bgmv_expand": 3},
    ),
    "sharded down": (
        down,
        lora.RowParallelLinearWithShardedLoRA,
        [40],
        {"bgmv_shrink": 1, "bgmv_expand": 1},
    ),
}


@pytest.mark.parametrize("case", LINEARS)
def test_linear_through_prefill_decode_and_no_adapter(case, wrapper):
    make, with_lora, widths, ops = LINEARS[case]
    base, weight = filled(make())
    layer = with_lora(base)
    deltas = adapt(layer, wrapper, HIDDEN, widths, fully_sharded_loras="sharded" in case)
    for ids, prefill in ((IDS, True), ([7, 0, 9], False), ([0, 0], False)):
        assign(wrapper, ids, prefill=prefill)
        x = torch.randn(len(ids), HIDDEN)
        is_skipped = not any(ids) and hasattr(wrapper, "token_mapping_meta")
        with calls(**{} if is_skipped else ops):
            got, _ = layer(x)
        torch.testing.assert_close(got, product(x, weight, deltas, ids))


def test_embedding(wrapper):
    base, weight = filled(VocabParallelEmbedding(VOCABULARY, HIDDEN))
    layer = lora.VocabParallelEmbeddingWithLoRA(base)
    deltas = adapt(layer, wrapper, VOCABULARY, [HIDDEN])
    tokens = torch.randint(VOCABULARY, (len(IDS),))
    with calls(bgmv_expand=1):
        got = layer(tokens)
    torch.testing.assert_close(got, product(torch.eye(VOCABULARY)[tokens], weight.T, deltas, IDS))


def test_logits_follow_the_sampled_rows(wrapper):
    head, weight = filled(ParallelLMHead(VOCABULARY, HIDDEN))
    base = LogitsProcessor(VOCABULARY)
    layer = lora.LogitsProcessorWithLoRA(base, HIDDEN, torch.float32, torch.device("cpu"), None)
    deltas = adapt(layer, wrapper, HIDDEN, [VOCABULARY])
    sampled, x = [7, 0, 9], torch.randn(3, HIDDEN)
    assign(wrapper, IDS, sampled)
    with calls(add_lora=1):
        got = layer(head, x)
    torch.testing.assert_close(got, product(x, weight, deltas, sampled))
    assign(wrapper, [0, 0, 0], [0])  # the log-probabilities of a prompt: more rows than samples
    torch.testing.assert_close(layer(head, x), x @ weight.T)


def test_rows_past_the_mapping_have_no_adapter(wrapper):
    base, weight = filled(down())
    layer = lora.RowParallelLinearWithLoRA(base)
    deltas, x = adapt(layer, wrapper, HIDDEN, [40]), torch.randn(5, HIDDEN)
    assign(wrapper, [7])
    torch.testing.assert_close(layer(x)[0], product(x, weight, deltas, [7, 0, 0, 0, 0]))


@pytest.mark.parametrize("wrapper", ["gpu"], indirect=True)
def test_overwriting_for_a_second_stream(wrapper):
    layer = lora.RowParallelLinearWithLoRA(down())
    deltas = adapt(layer, wrapper, HIDDEN, [40])
    assign(wrapper, [7, 9])
    x, y = torch.randn(2, HIDDEN), torch.ones(2, 40)
    weights = layer.lora_a_stacked, layer.lora_b_stacked
    with calls(bgmv_shrink=1, bgmv_expand=1):
        wrapper.add_lora_linear(y, x, *weights, 0.5, (40,), add_inputs=False)
    torch.testing.assert_close(y, product(x, 0, deltas, [7, 9]) / 2)


@pytest.mark.parametrize("wrapper", ["cpu"], indirect=True)
def test_adapters_of_another_dtype_are_left_to_vllm(wrapper):
    base, weight = filled(down())
    layer = lora.RowParallelLinearWithLoRA(base)
    adapt(layer, wrapper, HIDDEN, [40], dtype=torch.bfloat16)
    stored = (layer.lora_b_stacked[0].float() @ layer.lora_a_stacked[0].float())[:, 0]
    deltas, x = {0: 0, 7: stored[0], 9: stored[1]}, torch.randn(len(IDS), HIDDEN)
    with calls():
        got, _ = layer(x)
    torch.testing.assert_close(got, product(x, weight, deltas, IDS))


@pytest.mark.compile
def test_one_graph_follows_the_mapping(wrapper):
    base, weight = filled(qkv())
    layer = lora.MergedQKVParallelLinearWithLoRA(base)
    deltas = adapt(layer, wrapper, HIDDEN, [32, 16, 16])
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assign(wrapper, [0, 0, 0])
    compiled(torch.randn(3, HIDDEN))
    assign(wrapper, IDS[1:])
    x = torch.randn(len(IDS) - 1, HIDDEN)
    with torch.compiler.set_stance("fail_on_recompile"), calls(add_lora=1):
        got, _ = compiled(x)
    torch.testing.assert_close(got, product(x, weight, deltas, IDS[1:]))
