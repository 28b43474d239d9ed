"""Qwen3's decoder layers, whose norms quantise and whose rotary is inside the cache write."""

from types import SimpleNamespace

import pytest
import torch
from transformers import Qwen3Config, Qwen3MoeConfig
from vllm.compilation.backends import split_graph
from vllm.config.lora import LoRAConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.models.qwen3 import Qwen3DecoderLayer
from vllm.model_executor.models.qwen3_moe import Qwen3MoeDecoderLayer
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionMetadata

from llm_kernels.integrations._vllm import parts

from .checkpoints import load, quant_config
from .harness import assert_near, calls, finish_loading, no_default_device

HIDDEN, INNER, HEADS, SIZE, PAGE, NAME = 384, 256, 2, 128, 16, "layers.0.self_attn.attn"
SHAPE = dict(
    hidden_size=HIDDEN,
    intermediate_size=INNER,
    num_attention_heads=HEADS,
    num_key_value_heads=1,
    head_dim=SIZE,
    max_position_embeddings=64,
    rms_norm_eps=0.1,
)
THEIR_CUTS = ["vllm::unified_attention_with_output", "vllm::unified_kv_cache_update"]
FUSIONS = "norms that quantise x 2, rotaries inside cache writes x 1"


@pytest.fixture
def build(engine, monkeypatch):
    """Returns a function that loads the same layer each time, with the parts that are on."""
    backend = "vllm.model_executor.layers.attention.attention.get_attn_backend"
    monkeypatch.setattr(backend, lambda *args, **options: FlashAttentionBackend)
    monkeypatch.setattr(rotary_embedding, "_ROPE_DICT", {})

    def build(format, moe=False, **changes):
        torch.manual_seed(1)
        engine.compilation_config.static_forward_context.clear()
        if moe:
            text = Qwen3MoeConfig(**SHAPE, mlp_only_layers=[0])
            whole = SimpleNamespace(
                model_config=SimpleNamespace(hf_text_config=text),
                cache_config=None,
                quant_config=quant_config(format),
            )
            layer = Qwen3MoeDecoderLayer(whole, "layers.0")
        else:
            text = Qwen3Config(**SHAPE | changes)
            layer = Qwen3DecoderLayer(text, None, quant_config(format), "layers.0")
        block = layer.self_attn
        for shard, rows in zip("qkv", (HEADS * SIZE, SIZE, SIZE), strict=True):
            load(block.qkv_proj, format, rows, HIDDEN, shard)
        for shard in (0, 1):
            load(layer.mlp.gate_up_proj, format, INNER, HIDDEN, shard)
        load(block.o_proj, format, HIDDEN, HEADS * SIZE)
        load(layer.mlp.down_proj, format, HIDDEN, INNER)
        for name, weight in layer.named_parameters():
            if name.endswith("norm.weight"):
                weight.normal_(1, 0.5)
        finish_loading(layer)
        block.attn.kv_cache = torch.full((4, PAGE, 1, 2 * SIZE), torch.nan).transpose(1, 2)
        return layer

    return build


def steps(forward, config):
    """The results of a prefill as the first layer, and of a padded step as a later one."""
    torch.manual_seed(2)
    results, pages = [], torch.tensor([[3, 1]]).int()
    for first, end, padding in ((0, 19, 0), (19, 22, 2)):
        positions, tokens = torch.arange(first, end + padding), end - first
        slots = (pages[0, positions // PAGE] * PAGE + positions % PAGE)[:tokens]
        step = FlashAttentionMetadata(
            num_actual_tokens=tokens,
            max_query_len=tokens,
            query_start_loc=torch.tensor([0, tokens]).int(),
            max_seq_len=end,
            seq_lens=torch.tensor([end]).int(),
            block_table=pages,
            slot_mapping=slots,
        )
        x, residual = (torch.randn(len(positions), HIDDEN) for _ in range(2))
        context = set_forward_context({NAME: step}, config, slot_mapping={NAME: slots})
        with context, no_default_device():
            outputs = forward(positions, x, residual if first else None)
        results += [each[:tokens] for each in outputs]
    return torch.cat(results)


def unfused(build, config, monkeypatch, *args, **changes):
    with monkeypatch.context() as patch:
        patch.setattr(parts, "ON", parts.ON - {"norm", "rotary"})
        return steps(build(*args, **changes), config)


@pytest.mark.parametrize(
    ("format", "changes", "norms"),
    [
        ("fp8 blocks", {}, dict(norm_group_fp8_quant=4, fp8_linear=8)),
        ("fp8 blocks", dict(moe=True), dict(norm_group_fp8_quant=4, fp8_linear=8)),
        ("fp8 channels", {}, dict(fused_add_rms_norm_fp8_quant=4, fp8_linear=8)),
        ("fp8 static", {}, dict(rms_norm=1, fused_add_rms_norm=3, fp8_linear=8)),
        ("plain", dict(qk_norm=False), dict(rms_norm=1, fused_add_rms_norm=3, linear=8)),
    ],
)
def test_the_bits_are_those_of_the_parts(format, changes, norms, build, config, monkeypatch):
    want = unfused(build, config, monkeypatch, format, **changes)
    layer = build(format, **changes)
    with calls(**norms, norm_rotary_cache=2, paged_attention=2):
        assert torch.equal(steps(layer, config), want)


def test_a_run_that_only_measures_memory(build, config):
    layer = build("fp8 blocks")
    attention = layer.self_attn.attn
    attention.kv_cache, attention.impl.vllm_flash_attn_version = torch.tensor([]), 3
    with set_forward_context(None, config), calls(norm_group_fp8_quant=2, fp8_linear=4):
        assert layer(torch.arange(3), torch.randn(3, HIDDEN), None)[0].isfinite().all()


@pytest.mark.compile
def test_vllm_cuts_its_graph_at_our_op(build, config, monkeypatch, log):
    want, cuts = unfused(build, config, monkeypatch, "fp8 blocks"), []
    compilation = config.compilation_config
    compilation.mode, compilation.splitting_ops = 3, list(THEIR_CUTS)
    layer = build("fp8 blocks")
    assert FUSIONS in log.text

    def backend(graph, inputs):
        whole, pieces = split_graph(graph, compilation.splitting_ops)
        cuts.append([piece.is_splitting_graph for piece in pieces])
        return whole

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    assert_near(steps(compiled, config), want.float(), 0)
    assert cuts == [[False, True, False]] * 2


def with_adapters(config):
    config.lora_config = LoRAConfig()


def with_sums_in_norms(config):
    config.compilation_config.pass_config.fuse_allreduce_rms = True


def with_one_graph(config):
    config.compilation_config.mode, config.compilation_config.splitting_ops = 3, []


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (with_adapters, "norms that"),
        (with_sums_in_norms, "norms that"),
        (with_one_graph, "rotaries"),
    ],
)
def test_what_keeps_them_apart(change, left, build, config, log):
    change(config)
    build("fp8 blocks")
    assert [each in log.text for each in ("norms that", "rotaries")] == [
        left != "norms that",
        left != "rotaries",
    ]


def test_a_rotary_with_its_own_forward_stays(build, log):
    build("plain", rope_parameters=dict(rope_type="default", mrope_section=[16, 24, 24]))
    assert "attention layers x 1" in log.text and "rotaries" not in log.text
