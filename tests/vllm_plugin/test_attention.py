"""vLLM's attention layer, on the cache and metadata of its FlashAttention backend."""

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionMetadata

from llm_kernels.integrations._vllm import model

from .harness import assert_near, calls

pytestmark = pytest.mark.usefixtures("engine")

HEADS, KV_HEADS, SIZE, PAGE = 4, 2, 128, 16
TABLE = [[5, 1, 3], [2, 4, 0], [0, 0, 0]]  # the last sequence pads the batch


def attention(size=SIZE, **options):
    return Attention(
        HEADS, size, 0.1, KV_HEADS, prefix="attn", attn_backend=FlashAttentionBackend, **options
    )


def exact(query, key, value, window, cap):
    """One whole sequence."""
    key, value = (each.float().repeat_interleave(HEADS // KV_HEADS, 1) for each in (key, value))
    scores = 0.1 * torch.einsum("qhd,khd->hqk", query.float(), key)
    scores = cap * (scores / cap).tanh() if cap else scores
    behind = torch.arange(len(query))[:, None] - torch.arange(len(query))
    weights = scores.masked_fill((behind < 0) | (behind >= (window or 99)), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value).flatten(1)


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize(("window", "cap"), [(None, None), (9, 2.0)])
def test_prefill_then_a_mixed_step_then_decode(window, cap, heads_first, config, log):
    layer = attention(per_layer_sliding_window=window, logits_soft_cap=cap)
    model.adopt(layer, config)
    assert "serves attention layers x 1" in log.text
    cache = torch.full((6, PAGE, KV_HEADS, 2 * SIZE), torch.nan).transpose(1, 2)
    layer.kv_cache = cache.contiguous() if heads_first else cache
    widths = [HEADS, KV_HEADS, KV_HEADS]
    qkv = torch.randn(2, 40, sum(widths), SIZE)
    expected = [exact(*each.split(widths, 1), window, cap) for each in qkv]
    for spans in (((0, 35), (0, 3)), ((35, 36), (3, 20)), ((36, 37), (20, 21))):
        places = [(s, i) for s, span in enumerate(spans) for i in range(*span)]
        slots = torch.tensor([TABLE[s][i // PAGE] * PAGE + i % PAGE for s, i in places] + [-1])
        rows = torch.stack([qkv[place] for place in places] + [qkv[0, 0]] * 2)
        first, tokens = len(range(*spans[0])), len(places)
        step = FlashAttentionMetadata(
            num_actual_tokens=tokens + 1,
            max_query_len=max(first, tokens - first),
            query_start_loc=torch.tensor([0, first, tokens, tokens]).int(),
            max_seq_len=40,
            seq_lens=torch.tensor([spans[0][1], spans[1][1], 0]).int(),
            block_table=torch.tensor(TABLE).int(),
            slot_mapping=slots,
        )
        with (
            set_forward_context({"attn": step}, config, slot_mapping={"attn": slots}),
            calls(write_kv_cache=1, paged_attention=1),
        ):
            got = layer(*(each.flatten(1) for each in rows.split(widths, 1)))
        assert_near(got[:tokens], torch.stack([expected[s][i] for s, i in places]), 0.01)


@pytest.mark.parametrize(
    ("options", "reason"),
    [(dict(size=80), "80 channels"), (dict(attn_type="encoder_decoder"), "an encoder")],
)
def test_what_stays_with_vllm(options, reason, config, log):
    layer = attention(**options)
    model.adopt(layer, config)
    assert type(layer.impl) is FlashAttentionBackend.get_impl_cls()
    assert reason in log.text
