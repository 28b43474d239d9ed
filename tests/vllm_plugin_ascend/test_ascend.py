"""vllm-ascend keeps its layers, and its punica wrapper runs our sgmv and bgmv."""

import logging
from functools import partial
from importlib import import_module
from unittest import mock

import pytest
import torch
from vllm_plugin.harness import calls, load_plugins

from kernels_common._ops import lora as _lora

HIDDEN, WIDTHS, ADAPTERS = 32, (24, 16), [7, 9, 4]  # the id 0 is the base model
IDS = [9, 9, 0, 7, 7, 7, 4, 9]
KINDS = {"sgmv": True, "bgmv": False}  # whether the batch counts as a prefill
each_kind = pytest.mark.parametrize("kind", KINDS)


def make_wrapper(rank=8):
    from vllm.config.lora import LoRAConfig
    from vllm.lora.punica_wrapper import get_punica_wrapper

    config = LoRAConfig(max_lora_rank=rank, max_loras=len(ADAPTERS))
    return get_punica_wrapper(16, 8, "cpu", lora_config=config)


def assign(wrapper, ids, kind="sgmv", sampled=None):
    from vllm.lora.layers import LoRAMapping

    mapping = LoRAMapping(ids, sampled or ids, is_prefill=KINDS[kind])
    wrapper.update_metadata(mapping, ADAPTERS, len(ADAPTERS) + 1, 128)


def whole(*shape, dtype=torch.half):
    """Numbers whose products and sums here are exact."""
    return torch.randint(-1, 2, shape).to(dtype)


def weights(rank=8, widths=WIDTHS):
    a = tuple(whole(len(ADAPTERS), 1, rank, HIDDEN) for _ in widths)
    return a, tuple(whole(len(ADAPTERS), 1, width, rank) for width in widths)


def product(x, ids, *stacks):
    """Each row times its adapter's matrix in each stack, or zeros."""
    for stack in stacks:
        matrices = {adapter: stack[slot, 0].float() for slot, adapter in enumerate(ADAPTERS)}
        matrices[0] = torch.zeros(stack.shape[2:])
        x = torch.stack([matrices[i] @ row.float() for i, row in zip(ids, x, strict=True)])
    return x


def delta(x, ids, a, b):
    return torch.cat([product(x, ids, *pair) for pair in zip(a, b, strict=True)], 1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_every_layer_is_vllm_ascends():
    from vllm.model_executor.custom_op import op_registry_oot

    load_plugins()  # vLLM may load a plugin again
    assert {"RMSNorm", "SiluAndMul", "RotaryEmbedding"} <= op_registry_oot.keys()
    assert {layer.__module__.partition(".")[0] for layer in op_registry_oot.values()} == {
        "vllm_ascend"
    }


def test_the_plugin_imports_nothing_ahead_of_vllm_ascends_patches(start_up):
    assert "llm_kernels.integrations._vllm" in start_up
    early = ("vllm_ascend", "vllm.lora", "vllm.model_executor")
    assert not [name for name in start_up if name.startswith(early)]


@each_kind
@pytest.mark.parametrize("rank", [8, 128])  # from 128 on, vllm-ascend has only torch ops
def test_linear(kind, rank):
    wrapper, (a, b) = make_wrapper(rank), weights(rank)
    for ids in (IDS, [4, 0, 9]):
        assign(wrapper, ids, kind)
        x, y = whole(len(ids), HIDDEN), whole(len(ids), sum(WIDTHS))
        want = y + 0.5 * delta(x, ids, a, b)
        with calls(**{f"{kind}_shrink": 2, f"{kind}_expand": 2}):
            wrapper.add_lora_linear(y, x, a, b, 0.5, WIDTHS)
        assert torch.equal(y.float(), want)


def test_a_batch_with_no_adapter_launches_nothing():
    wrapper, y = make_wrapper(), torch.ones(2, sum(WIDTHS), dtype=torch.half)
    assign(wrapper, [0, 0])
    with calls():
        wrapper.add_lora_linear(y, whole(2, HIDDEN), *weights(), 1.0, WIDTHS)
    assert (y == 1).all()


@each_kind
def test_embedding(kind):
    wrapper, (_, (b,)) = make_wrapper(), weights(widths=[24])
    assign(wrapper, IDS, kind)
    x, y = whole(len(IDS), 8), whole(len(IDS), 24)
    want = y + product(x, IDS, b)
    with calls(**{f"{kind}_expand": 1}):
        wrapper.add_lora_embedding(y, x, b)
    assert torch.equal(y.float(), want)


def test_logits_follow_the_sampled_rows():
    wrapper, (a, b), sampled = make_wrapper(), weights(widths=[128]), [7, 0, 9]
    assign(wrapper, IDS, sampled=sampled)
    x, y = whole(3, HIDDEN), whole(3, 128)
    want = y + 2 * delta(x, sampled, a, b)
    with calls(bgmv_shrink=1, bgmv_expand=1):
        wrapper.add_lora_logits(y, x, *a, *b, 2.0)
    assert torch.equal(y.float(), want)


def test_experts():
    wrapper, experts = make_wrapper(), torch.arange(len(IDS)) % 2
    a, b = whole(len(ADAPTERS), 2, 8, HIDDEN), whole(len(ADAPTERS), 2, 24, 8)
    assign(wrapper, IDS)
    x, y = whole(len(IDS), HIDDEN), whole(len(IDS), 24)
    first, second = (product(x, IDS, a[:, e, None], b[:, e, None]) for e in range(2))
    want = y + torch.where(experts[:, None] == 0, first, second)
    with calls(bgmv_shrink=1, bgmv_expand=1):
        enabled = torch.ones(len(ADAPTERS), dtype=torch.int32)
        wrapper.add_lora_fused_moe(y, x, (a,), (b,), expert_ids=experts, adapter_enabled=enabled)
    assert torch.equal(y.float(), want)


@each_kind
def test_a_captured_graph_follows_later_batches(kind, monkeypatch):
    """A graph replays the same launches on the same memory, and runs no Python of the wrapper's."""
    wrapper, (a, b), graph = make_wrapper(), weights(), []

    def capture(op, *args, **kwargs):
        graph.append(partial(op, *args, **kwargs))

    for name in (f"{kind}_shrink", f"{kind}_expand"):
        monkeypatch.setattr(_lora, name, partial(capture, getattr(_lora, name)))
    x, y = whole(len(IDS), HIDDEN), whole(len(IDS), sum(WIDTHS))
    assign(wrapper, [7] * len(IDS), kind)
    wrapper.add_lora_linear(y, x, a, b, 1.0, WIDTHS)
    assert len(graph) == 4

    # More segments than were captured, then fewer, with rows of padding.
    for ids in (IDS, [4, 9], [0]):
        assign(wrapper, ids, kind)
        padded = ids + [0] * (len(IDS) - len(ids))
        want = y.copy_(whole(*y.shape)) + delta(x.copy_(whole(*x.shape)), padded, a, b)
        for launch in graph:
            launch()
        assert torch.equal(y.float(), want)


@pytest.mark.compile
def test_one_compiled_graph_follows_later_batches():
    wrapper, (_, (b,)) = make_wrapper(), weights(widths=[24])
    compiled = torch.compile(
        wrapper.add_lora_embedding, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for ids in ([7, 7, 9], IDS[1:]):
        assign(wrapper, ids)
        x, y = whole(len(ids), 8), whole(len(ids), 24)
        want = y + product(x, ids, b)
        compiled(y, x, b)
        assert torch.equal(y.float(), want)


@each_kind
def test_adapters_of_another_dtype_are_left_to_vllm_ascend(kind, monkeypatch):
    theirs = mock.Mock()
    monkeypatch.setattr(torch.ops, "_C_ascend", theirs, raising=False)
    wrapper = make_wrapper()
    assign(wrapper, IDS, kind)
    x, y = (whole(len(IDS), width, dtype=torch.bfloat16) for width in (HIDDEN, sum(WIDTHS)))
    with calls():
        wrapper.add_lora_linear(y, x, *weights(), 1.0, WIDTHS)
    assert [call[0] for call in theirs.mock_calls] == 2 * [f"{kind}_shrink"] + 2 * [
        f"{kind}_expand"
    ]


def test_kernels_of_another_signature_are_left_alone(caplog, monkeypatch):
    def changed(inputs, lora_a_weights, output_tensor, lora_indices_tensor, scaling=1.0, gain=1):
        pass

    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    monkeypatch.setattr(import_module("vllm_ascend.lora.lora_ops"), "bgmv_shrink", changed)
    assert make_wrapper().bgmv_shrink is changed
    assert "leaves vllm-ascend's LoRA unchanged" in caplog.text
    assert "gain=1" in caplog.text
