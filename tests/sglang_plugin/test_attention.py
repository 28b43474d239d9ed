"""The calls of FlashAttention that the whole engine's tests do not make."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend

from llm_kernels.integrations._routing import Unserved
from llm_kernels.integrations._sglang import attention

from .harness import assert_near, calls


def arguments(size=64):
    """Three queries on the last of five keys, in pages of four. A graph has padded the rest."""
    key, value = torch.randn(2, 3, 4, 1, size).half()
    return dict(
        q=torch.randn(4, 2, size).half(),
        k_cache=key,
        v_cache=value,
        page_table=torch.tensor([[2, 0], [0, 0], [1, 1]]).int(),
        cache_seqlens=torch.tensor([5, 0]).int(),
        cu_seqlens_q=torch.tensor([0, 3, 3]).int(),
        cu_seqlens_k_new=torch.tensor([0, 5, 5]).int(),
        max_seqlen_q=4,
        softmax_scale=0.2,
        causal=True,
        softcap=0.0,
        num_splits=0,
    )


def test_sinks_in_a_padded_batch_with_its_own_output():
    call, sinks, out = arguments(), torch.tensor([2.0, -1.0]), torch.empty(4, 2, 64).half()
    with calls(paged_attention=1):
        assert attention._attend(**call, sinks=sinks, window_size=(2, 0), out=out) is out
    key, value = (call[name][[2, 0]].view(8, 64)[:5].float() for name in ("k_cache", "v_cache"))
    seen = torch.ones(3, 5).bool().tril(2).triu()[:, None]
    scores = (0.2 * call["q"][:3].float() @ key.T).where(seen, -torch.inf)
    weights = torch.cat([scores, sinks[:, None].expand(3, 2, 1)], 2).softmax(2)[..., :5]
    assert_near(out[:3], weights @ value, 2e-3)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (dict(causal=False), "not causal"),
        (dict(ver=4), "FlashAttention 4"),
        (dict(return_softmax_lse=True), "softmax's sum"),
        (dict(k_descale=torch.ones(1), rel_bias=None), "they pass k_descale$"),
        (arguments(96), "another size"),
        (dict(v_cache=torch.ones(3, 4, 1, 128).half()), "another size"),
        (dict(q=torch.ones(4, 2, 64)), "dtypes differ"),
        (dict(out=torch.empty(8, 2, 64).half()), "padded"),
    ],
)
def test_other_calls_are_left(change, reason):
    with calls(), pytest.raises(Unserved, match=reason):
        attention._attend(**arguments() | change)


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("attn_backend", object(), "its backend is object"),
        ("decode_attention_backend", "fa3", "chosen by name"),
        ("use_mla", True, "latent"),
        ("dtype", torch.float32, "not in fp16 or bf16"),
        ("kv_cache_dtype", torch.float8_e4m3fn, "a dtype of its own"),
        ("head_dim", 80, "80 channels"),
    ],
)
def test_other_models_are_left(field, value, reason):
    backend = object.__new__(FlashAttentionBackend)
    vars(backend).update(use_mla=False, kv_cache_dtype=torch.float16, _get_scheduler_metadata=id)
    names, config = SimpleNamespace(**dict.fromkeys(attention._NAMES)), SimpleNamespace(head_dim=64)
    runner = SimpleNamespace(attn_backend=backend, server_args=names, model_config=config)
    runner.dtype = torch.float16
    (owner,) = (each for each in (runner, backend, names, config) if field in vars(each))
    setattr(owner, field, value)
    with pytest.raises(Unserved, match=reason):
        attention.adopt(runner)
    assert backend._get_scheduler_metadata is id
