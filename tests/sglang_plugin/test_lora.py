"""What the whole engine does not reach on a CPU: graphs, a second rank, and adapters left alone."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.lora.backend.chunked_backend import ChunkedSgmvLoRABackend
from sglang.srt.lora.backend.triton_backend import TritonLoRABackend
from sglang.srt.lora.layers import BaseLayerWithLoRA, ReplicatedLinearWithLoRA
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from llm_kernels.integrations._routing import Unserved
from llm_kernels.integrations._sglang import lora

from .harness import calls

SLOTS, RANK, HIDDEN, WIDTH = 3, 4, 16, 8


@pytest.fixture
def manager(arguments):
    backend = ChunkedSgmvLoRABackend(SLOTS, torch.device("cpu"), arguments)
    layer = ReplicatedLinearWithLoRA(SimpleNamespace(output_size=WIDTH), backend)
    layer.set_lora_info(torch.randn(SLOTS, RANK, HIDDEN), torch.randn(SLOTS, WIDTH, RANK))
    pool = SimpleNamespace(max_lora_rank=RANK, uid_to_buffer_id={None: 0})
    pool.load_lora_weight_to_buffer = lambda *arguments: None
    parts = dict(lora_backend=backend, memory_pool=pool, lora_modules=[dict(first=layer)])
    return SimpleNamespace(**parts, embed_tokens_module=None, lm_head_module=None, layer=layer)


def prepare(backend, slots, lengths=None, graph=False):
    """As SGLang's manager does before each step. Slot 0 is the base model's."""
    batch = SimpleNamespace(
        forward_mode=ForwardMode.EXTEND if lengths else ForwardMode.DECODE,
        batch_size=len(slots),
        extend_seq_lens=torch.tensor(lengths or [], dtype=torch.int32),
        extend_seq_lens_cpu=lengths,
        extend_num_tokens=sum(lengths or []),
    )
    ranks = [RANK if slot and slot in slots else 0 for slot in range(SLOTS)]
    backend._prepare_lm_head_batch_info = lambda *arguments: (None, None)
    graphs = graph and not lengths, graph and bool(lengths)
    backend.prepare_lora_batch(batch, slots, ranks, [1.0] * SLOTS, *graphs)
    backend.batch_info.has_active_lora = any(slots)


def forward(manager, x, **options):
    return manager.lora_backend.forward_with_base(
        manager.layer, x, lambda: torch.ones(len(x), WIDTH), **options
    )


def exact(layer, x, slots):
    deltas = layer.lora_b @ layer.lora_a * torch.arange(SLOTS).bool()[:, None, None]
    return 1 + (deltas[slots] @ x[..., None])[..., 0]


@pytest.mark.parametrize(
    ("captured", "replays"),
    [
        (None, [([2, 1, 0, 2], None), ([1, 2], None)]),
        ([4], [([2, 1], [1, 3]), ([0, 2], [1, 2])]),
    ],
    ids=["decode", "prefill"],
)
def test_a_graph_captured_with_no_adapter_reads_each_steps(captured, replays, manager, monkeypatch):
    lora.adopt(manager, False)
    backend, x, launches = manager.lora_backend, torch.randn(4, HIDDEN), []
    backend.init_decode_cuda_graph_batch_info(8, 1)
    backend.init_prefill_cuda_graph_batch_info(8)
    prepare(backend, [0] * len(captured or x), captured, graph=True)
    with monkeypatch.context() as capture:
        capture.setattr(lora, "add_lora", lambda *arguments: launches.append(arguments))
        out = forward(manager, x)
    for slots, lengths in replays:
        prepare(backend, [1, 1, 1], [2, 2, 2])  # an eager step between
        prepare(backend, slots, lengths, graph=True)
        out.fill_(1)
        lora.add_lora(*launches[0])
        by_token = torch.tensor(slots).repeat_interleave(torch.tensor(lengths or 1)).tolist()
        padded = by_token + [0] * (len(x) - len(by_token))
        torch.testing.assert_close(out, exact(manager.layer, x, padded))


def test_padding_gets_no_adapter_and_ranks_are_summed_once(manager):
    lora.adopt(manager, False)
    prepare(manager.lora_backend, [2, 1], [1, 2])
    x = torch.randn(4, HIDDEN)
    with calls(add_lora=1):
        got = forward(manager, x, all_reduce=lambda share: 2 * share)
    torch.testing.assert_close(got, 2 * exact(manager.layer, x, [2, 1, 1, 0]))


def test_a_buffer_of_two_layers_is_scaled_once(manager):
    twin = ReplicatedLinearWithLoRA(manager.layer.base_layer, manager.lora_backend)
    twin.set_lora_info(manager.layer.lora_a, manager.layer.lora_b)
    manager.lora_modules[0]["second"], expected = twin, twin.lora_b.clone()
    lora.adopt(manager, False)
    adapter = SimpleNamespace(config=SimpleNamespace(r=RANK), scaling=3.0)
    manager.memory_pool.load_lora_weight_to_buffer("name", 1, adapter)
    expected[1] *= 3
    assert torch.equal(twin.lora_b, expected)


OBSTACLES = {
    "its backend is TritonLoRABackend": lambda manager: setattr(
        manager.lora_backend, "__class__", TritonLoRABackend
    ),
    "layers of BaseLayerWithLoRA": lambda manager: manager.lora_modules.append(
        dict(other=BaseLayerWithLoRA(None, manager.lora_backend))
    ),
    "rank is over 512": lambda manager: setattr(manager.memory_pool, "max_lora_rank", 513),
    "on the device already": lambda manager: manager.memory_pool.uid_to_buffer_id.update(name=1),
    "other kernels read": lambda manager: True,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_the_pool_is_otherwise_left_alone(reason, manager):
    has_latent_attention = OBSTACLES[reason](manager)
    before = type(manager.lora_backend), manager.memory_pool.load_lora_weight_to_buffer
    with pytest.raises(Unserved, match=reason):
        lora.adopt(manager, has_latent_attention)
    assert (type(manager.lora_backend), manager.memory_pool.load_lora_weight_to_buffer) == before
