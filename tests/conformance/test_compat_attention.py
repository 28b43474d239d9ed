"""The drop-ins for FlashAttention, and for vLLM's cache write and merge."""

import math
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import llm_kernels as K
from kernels_common._ops.fp8 import codes_dtype
from llm_kernels.compat import vllm as ops
from llm_kernels.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

from .attention import BF16, DECODES, FN, FP16, FP32, MIXED, draw, nans, starts_of
from .calls import Call, in_place
from .cases import INF, NAN, hostile_indices
from .compare import assert_all_same_bits, assert_same_bits, bits
from .drop_in import assert_one_graph_serves, assert_refused

I32 = torch.int32
EVEN = (3, 20), (3, 3), (3, 33)
# FlashAttention's way to say each of our options.
MASKS = [
    ({}, dict(causal=False)),
    (dict(causal=True), {}),
    (dict(window_size=(-1, 0)), {}),
    (dict(window_size=(0, 0)), dict(window=1)),
    (dict(window_size=[6, 0]), dict(window=7)),
    (dict(causal=True, window_size=(6, 6)), dict(window=7)),
    (dict(causal=True, window_size=(2**31 - 1, -1)), {}),
    (dict(window_size=(500, 500)), dict(causal=False)),
    (dict(causal=True, softcap=1.5, softmax_scale=0.3), dict(softcap=1.5, scale=0.3)),
]
each_mask = pytest.mark.parametrize(("theirs", "ours"), MASKS, ids=[str(m) for m, _ in MASKS])


def cumulative(rig, sequences):
    return rig.tensor(starts_of(map(len, sequences)), I32)


def packed(rig, batch):
    """The first seven arguments of `flash_attn_varlen_func`."""
    tensors = [torch.cat(each) for each in (batch.queries, batch.keys, batch.values)]
    starts = [cumulative(rig, each) for each in (batch.queries, batch.keys)]
    return *tensors, *starts, max(map(len, batch.queries)), max(map(len, batch.keys))


def contiguous(rig, batch, capacity=40):
    """Caches with a row for each sequence, NaN after its keys, and the lengths."""
    caches = []
    for sequences in (batch.keys, batch.values):
        shape = len(sequences), capacity, *sequences[0].shape[1:]
        caches.append(nans(*shape, dtype=sequences[0].dtype, device=rig.home))
        for row, tokens in zip(caches[-1], sequences, strict=True):
            bits(row[: len(tokens)]).copy_(bits(tokens))
    return *caches, rig.tensor([len(keys) for keys in batch.keys], I32)


def assert_batched(answer, out, lse):
    assert lse.shape == (out.shape[0], out.shape[2], out.shape[1])
    answer.assert_matches(out.flatten(0, 1), lse.mT.flatten(0, 1))


@each_mask
def test_varlen(rig, theirs, ours):
    batch = draw(rig, (*MIXED, (4, 2), (1, 0)))
    call = Call(flash_attn_varlen_func, *packed(rig, batch), **theirs, return_softmax_lse=True)
    out, lse = rig.run(call)
    batch.answer(**ours).assert_matches(out, lse.T)


def test_varlen_by_position(rig):
    batch = draw(rig)
    paged, (q, _, _, *lengths) = batch.paged(rig), packed(rig, batch)
    options = 0.0, 0.2, True, (9, -1), 4.0, None, True, True, paged.block_table
    call = Call(flash_attn_varlen_func, q, paged.key_cache, paged.value_cache, *lengths, *options)
    out, lse, probabilities = call(call.tensors(rig.device))
    batch.answer(scale=0.2, window=10, softcap=4.0).assert_matches(out, lse.T)
    assert lse.is_contiguous()
    assert probabilities.numel() == 0


def test_varlen_uses_only_the_first_seqused_k_keys(rig):
    """Also with no bounds on the lengths, and last strides other than 1."""
    batch = draw(rig, EVEN)
    q, k, v, *starts, _, _ = (
        x.to(rig.device) if torch.is_tensor(x) else x for x in packed(rig, batch)
    )
    q, k, v = (x.mT.contiguous().mT for x in (q, k, v))
    out = flash_attn_varlen_func(q, k, v, *starts, seqused_k=starts[0].new_tensor([9, 3, 9]))
    batch.with_keys(slice(9)).answer(causal=False).assert_matches(out)


@pytest.mark.parametrize("fp8", [None, FN], ids=["bf16", "fp8"])
def test_varlen_as_vllm_calls_it(rig, fp8):
    """Its descales are there for any cache, and count only for fp8."""
    batch, sinks = draw(rig, fp8=fp8), rig.normal(4, dtype=BF16) + 3
    batch = replace(batch, v_scale=batch.v_scale[:1]) if fp8 else batch
    paged, unused = batch.paged(rig).on(rig.device), torch.full((1,), 7.0, device=rig.device)
    out = torch.full_like(paged.query, NAN)
    returned = flash_attn_varlen_func(
        q=paged.query,
        k=paged.key_cache,
        v=paged.value_cache,
        out=out,
        cu_seqlens_q=paged.query_starts,
        max_seqlen_q=21,
        seqused_k=paged.seq_lens,
        max_seqlen_k=70,
        causal=True,
        alibi_slopes=None,
        window_size=None,
        block_table=paged.block_table,
        softcap=0,
        scheduler_metadata=None,
        fa_version=3,
        q_descale=unused.expand(6, 2),
        k_descale=(paged.k_scale if fp8 else unused).expand(6, 2),
        v_descale=(paged.v_scale if fp8 else unused).expand(6, 2),
        num_splits=0,
        s_aux=sinks.to(rig.device),
        cp_world_size=1,
    )
    assert returned is out
    batch.answer(sinks=sinks).assert_matches(out)


def test_as_nano_vllm_decodes(rig):
    """A graph's spare rows have no keys, and the table is padded with -1."""
    batch = draw(rig, (*DECODES, (1, 0)))
    paged = batch.paged(rig, 256)
    paged.block_table[:, 1:] = paged.block_table[-1] = -1
    tensors = paged.query.unsqueeze(1), paged.key_cache, paged.value_cache
    named = dict(cache_seqlens=paged.seq_lens, block_table=paged.block_table, softmax_scale=0.1)
    (out,) = rig.run(Call(flash_attn_with_kvcache, *tensors, **named, causal=True))
    batch.answer(scale=0.1).assert_matches(out.squeeze(1))


def test_as_mini_sglang_calls_it(rig):
    """It passes `cu_seqlens_k_new` with no new keys, which appends nothing."""
    batch = draw(rig)
    paged = batch.paged(rig, 1)
    call = Call(
        flash_attn_with_kvcache,
        q=paged.query,
        k_cache=paged.key_cache,
        v_cache=paged.value_cache,
        page_table=paged.block_table,
        cache_seqlens=paged.seq_lens,
        cu_seqlens_q=paged.query_starts,
        cu_seqlens_k_new=cumulative(rig, batch.keys),
        max_seqlen_q=21,
        sm_margin=0,
        num_splits=0,
        pack_gqa=None,
        causal=True,
        ver=3,
        out=rig.output(*paged.query.shape, dtype=BF16),
        return_softmax_lse=True,
    )
    out, lse = rig.run(call)
    batch.answer().assert_matches(out, lse.T)


@each_mask
def test_contiguous_caches(rig, theirs, ours):
    batch = draw(rig, EVEN, value_size=32)
    *caches, lengths = contiguous(rig, batch)
    named = dict(theirs, cache_seqlens=lengths, return_softmax_lse=True)
    got = rig.run(Call(flash_attn_with_kvcache, torch.stack(batch.queries), *caches, **named))
    assert_batched(batch.answer(**ours), *got)


@pytest.mark.parametrize("cache_seqlens", [None, 11])
def test_one_length_for_all_and_a_window_for_lone_queries(rig, cache_seqlens):
    batch = draw(rig, [(1, 24)] * 3)
    q, *caches = map(torch.stack, (batch.queries[:2], batch.keys, batch.values))
    named = dict(cache_seqlens=cache_seqlens, window_size=(5, 5), sinks=rig.normal(4))
    out = rig.output(*q.shape, dtype=BF16)
    (out,) = rig.run(Call(flash_attn_with_kvcache, q, *caches, **named, out=out))
    answer = (
        batch.select(0, 1).with_keys(slice(cache_seqlens)).answer(window=6, sinks=named["sinks"])
    )
    answer.assert_matches(out[:, 0])


def turned(heads, positions, cos, sin, interleaved):
    """Rotary embedding, as a product of complex numbers."""
    heads, pairs = heads.double(), cos.shape[1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turn = torch.complex(cos.double(), sin.double())[positions, None]
    product = torch.complex(heads[..., first], heads[..., second]) * turn
    heads[..., first], heads[..., second] = product.real, product.imag
    return heads


def quarter_turns(rig, positions, pairs):
    """Cosines and sines that rotate exactly."""
    angles = rig.integers(0, 4, positions, pairs) * math.pi / 2
    return angles.cos().round().to(BF16), angles.sin().round().to(BF16)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("theirs", "ours"), [MASKS[i] for i in (0, 1, 4)], ids=["full", "causal", "window"]
)
def test_appending_with_rotary_by_position(rig, theirs, ours, interleaved):
    """Without a mask, all queries of a sequence are turned alike. `q` and `k` stay as they were."""
    batch, (cos, sin) = draw(rig, EVEN), quarter_turns(rig, 40, 24)
    rows = rig.tensor([2, 0, 1], I32)
    *caches, lengths = contiguous(rig, batch.with_keys(slice(-3)).select(1, 2, 0))
    q, k, v = (
        torch.stack([x[-3:] for x in each]) for each in (batch.queries, batch.keys, batch.values)
    )
    mask = theirs.get("causal", False), theirs.get("window_size", (-1, -1))
    options = lengths[rows], rows, None, None, 0.2, *mask, 3.0, interleaved, None, 2, True
    call = Call(flash_attn_with_kvcache, q, *map(in_place, caches), k, v, cos, sin, *options)
    *caches, out, lse = rig.run(call)

    for query, keys in zip(batch.queries, batch.keys, strict=True):
        positions = list(range(len(keys) - 3, len(keys)))
        keys[-3:] = turned(keys[-3:], positions, cos, sin, interleaved)
        query[:] = turned(query, positions if theirs else positions[:1] * 3, cos, sin, interleaved)
    assert_all_same_bits(caches, contiguous(rig, batch.select(1, 2, 0))[:2])
    assert_batched(batch.answer(**ours, scale=0.2, softcap=3.0), out, lse)


def without_new_tokens(batch, paged):
    """The caches before each query's key and value were stored, and those keys and values."""
    caches, news = [], []
    for cache, sequences in (paged.key_cache, batch.keys), (paged.value_cache, batch.values):
        cache, page_size, new = bits(cache).clone(), cache.shape[1], []
        for row, query, tokens in zip(paged.block_table, batch.queries, sequences, strict=True):
            new.append(bits(tokens[len(tokens) - len(query) :]))
            for position in range(len(tokens) - len(query), len(tokens)):
                cache[row[position // page_size], position % page_size] = 0
        caches.append(in_place(cache.view(tokens.dtype)))
        news.append(torch.cat(new).view(tokens.dtype))
    return caches, news


def test_appending_ragged_tokens_to_pages(rig):
    """The last two new tokens are in no sequence. Rotary has positions of its own."""
    batch, (cos, sin) = draw(rig), quarter_turns(rig, 60, 32)
    paged, first = batch.paged(rig, 4), [30, 5, 0, 41, 7, 59]
    caches, (k, v) = without_new_tokens(batch, paged)
    positions = [p + i for p, q in zip(first, batch.queries, strict=True) for i in range(len(q))]
    q, k = (turned(x, positions, cos, -sin, True).to(BF16) for x in (paged.query, k))
    k, v = (torch.cat([x, x[:2]]) for x in (k, v))
    named = dict(
        cache_seqlens=paged.seq_lens - paged.query_starts.diff(),
        page_table=paged.block_table.flip(0),
        cache_batch_idx=rig.tensor([5, 4, 3, 2, 1, 0], I32),
        cu_seqlens_q=paged.query_starts,
        cu_seqlens_k_new=paged.query_starts,
        rotary_seqlens=rig.tensor(first, I32),
        out=rig.output(*q.shape, dtype=BF16),
    )
    call = Call(flash_attn_with_kvcache, q, *caches, k, v, cos, sin, causal=True, **named)
    *caches, out = rig.run(call)
    assert_all_same_bits(caches, [paged.key_cache, paged.value_cache])
    batch.answer().assert_matches(out)


@pytest.mark.parametrize("codes", [False, True], ids=["16-bit tokens", "fp8 tokens"])
def test_appending_to_fp8(rig, codes):
    """16-bit tokens are quantised. fp8 ones are stored as they are, and `q` has a scale too."""
    scales = rig.tensor([[2, 0.5]]), rig.tensor([[2**-5, 2**-6]]), rig.tensor([[2**-3, 2**-7]])
    batch = replace(draw(rig, [(3, 21)], fp8=FN), k_scale=scales[1][0], v_scale=scales[2][0])
    paged = batch.paged(rig, 4)
    caches, (k, v) = without_new_tokens(batch, paged)
    q = paged.query.to(FN) if codes else paged.query
    if codes:
        batch.queries = [(q.float() * rig.tensor([[2], [2], [0.5], [0.5]])).to(BF16)]
    else:
        k, v = ((x.float() * s.T).to(BF16) for x, s in zip((k, v), scales[1:], strict=True))
    named = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    named |= dict(k=k[None], v=v[None], cache_seqlens=18, page_table=paged.block_table)
    *caches, out = rig.run(Call(flash_attn_with_kvcache, q[None], *caches, **named, causal=True))
    assert_all_same_bits(caches, [paged.key_cache, paged.value_cache])
    assert out.dtype == BF16
    batch.answer().assert_matches(out[0])


def test_a_token_with_no_place_is_dropped(rig):
    """Neither a full row nor an index out of range spills into another sequence's keys."""
    cache, hostile = rig.normal(3, 4, 1, 8, dtype=BF16), hostile_indices(3, torch.int64)
    rows = rig.tensor([0, 2, 1, *hostile], torch.int64)
    lengths = rig.tensor([3, -1, 4] + [1] * len(hostile), I32)
    new = rig.normal(len(rows), 2, 1, 8, dtype=BF16)
    want = cache.clone()
    want[0, 3], want[2, 0] = new[0, 0], new[1, 1]
    for table in (None, rig.tensor([[0], [1], [2]], I32)):
        named = dict(cache_seqlens=lengths, cache_batch_idx=rows, block_table=table)
        call = Call(flash_attn_with_kvcache, new, *[in_place(cache)] * 2, new, new, **named)
        *caches, out = rig.run(call)
        assert_all_same_bits(caches, [want, want])
        assert out[:3].all()
        assert not out[3:].any()


@pytest.mark.parametrize("shape", [(0, 1), (2, 0)], ids=["no sequences", "no queries"])
def test_no_tokens(rig, shape):
    q, cache = rig.normal(*shape, 2, 8, dtype=BF16), in_place(rig.normal(2, 4, 2, 8, dtype=BF16))
    call = Call(flash_attn_with_kvcache, q, cache, cache, q, q, *quarter_turns(rig, 4, 4), 1)
    assert rig.run(call)[2].shape == q.shape
    q, starts = q.flatten(0, 1), rig.tensor([0] * (shape[0] + 1), I32)
    assert rig.run(Call(flash_attn_varlen_func, q, q, q, starts, starts, 0, 0))[0].shape == q.shape


def step(q, k, v, k_cache, v_cache, lengths, table, cos, sin):
    """Each drop-in once, by the ways that compute the most from tensors."""
    starts = torch.arange(len(q) + 1, dtype=I32, device=q.device) * 2
    tokens = [x.flatten(0, 1) for x in (q, k, v)]
    first = flash_attn_varlen_func(*tokens, starts, starts, 2, 2, return_softmax_lse=True)
    ops.reshape_and_cache_flash(*tokens[1:], k_cache, v_cache, table[:, 0] * 4, "auto", 1.0, 1.0)
    named = dict(block_table=table, causal=True, window_size=(3, 0), return_softmax_lse=True)
    out, lse = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cos, sin, lengths, **named)
    merged = torch.empty_like(first[0])
    ops.merge_attn_states(merged, *first, out.flatten(0, 1), lse.transpose(0, 1).flatten(1))
    return merged, k_cache, v_cache


def step_arguments(rig, sequences):
    tensors = [rig.normal(sequences, 2, heads, 16, dtype=FP16) for heads in (6, 3, 3)]
    tensors += [rig.normal(40, 4, 3, 16, dtype=FP16) for _ in "kv"]
    table = torch.arange(2 * sequences, dtype=I32).view(-1, 2)
    tensors += [rig.integers(1, 7, sequences), table, *quarter_turns(rig, 9, 8)]
    return [tensor.to(rig.device) for tensor in tensors]


def test_no_value_is_read_on_the_host(rig):
    """A fake tensor has none, so reading one raises."""
    arguments = step_arguments(rig, 5)
    with FakeTensorMode() as mode:
        assert step(*map(mode.from_tensor, arguments))[0].shape == (10, 6, 16)


@pytest.mark.large
@pytest.mark.compile
def test_one_graph_serves_any_batch(rig):
    assert_one_graph_serves(step, lambda sequences: step_arguments(rig, sequences))


def appending(rig):
    q, k, v, k_cache, v_cache, lengths, table, cos, sin = step_arguments(rig, 5)
    named = dict(q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v, rotary_cos=cos, rotary_sin=sin)
    return named | dict(cache_seqlens=lengths, block_table=table)


def varlen(rig):
    q, k, v = (x.flatten(0, 1) for x in step_arguments(rig, 5)[:3])
    starts = torch.tensor([0, 4, 10], dtype=I32, device=rig.device)
    return dict(q=q, k=k, v=v, cu_seqlens_q=starts, cu_seqlens_k=starts, out=torch.ones_like(q))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dropout_p", 0.1),
        ("alibi_slopes", torch.ones(6)),
        ("cache_leftpad", torch.zeros(5, dtype=I32)),
        ("qv", torch.ones(1)),
        ("attention_chunk", 8),
        ("cp_world_size", 2),
        ("score_mod", abs),
        ("window_size", (2, -1)),
        ("window_size", (2, 2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_that_we_lack_is_named(rig, name, value):
    for function, named in (flash_attn_with_kvcache, appending), (flash_attn_varlen_func, varlen):
        message = f"{function.__name__}: {name}.* is not supported"
        assert_refused(message, function, **named(rig), **{name: value}, error=NotImplementedError)


def test_a_window_to_the_right_and_scales_by_sequence_are_lacked(rig):
    named = varlen(rig) | dict(error=NotImplementedError)
    assert_refused(
        "window_size", flash_attn_varlen_func, **named, window_size=(-1, 4), max_seqlen_q=6
    )
    named["k"] = named["v"] = torch.zeros_like(named["k"], dtype=torch.uint8).view(FN)
    scales = torch.ones(2, 3, device=rig.device)
    assert_refused(
        "a v_descale that is not one row", flash_attn_varlen_func, **named, v_descale=scales
    )


def test_wrong_keywords(rig):
    named = appending(rig) | dict(error=TypeError)
    assert_refused(
        "unexpected keyword argument 'casual'", flash_attn_with_kvcache, **named, casual=True
    )
    table = named["block_table"]
    assert_refused(
        "one of block_table and page_table", flash_attn_with_kvcache, **named, page_table=table
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda q: q[0], r"q must have shape \[batch, length, heads, size\]"),
        ("q", lambda q: q[:, :, :4], "a head count that divides query's 4"),
        ("k", lambda k: k[:4], r"k must have shape \[5, 2, 3, 16\]"),
        ("k", lambda k: k.float(), "k must have dtype torch.float16"),
        ("v", lambda v: None, "v must be a tensor, got None"),
        ("v", lambda v: v[..., :8], "write_kv_cache: value"),
        ("rotary_sin", lambda sin: None, "rotary_sin must be a tensor, got None"),
        ("rotary_cos", lambda cos: cos.repeat(1, 2), r"rotary_cos must .* at most 8\]"),
        ("cache_seqlens", lambda lengths: None, "cache_seqlens must be given with k and v"),
        ("cache_seqlens", lambda lengths: lengths[:4], r"cache_seqlens must have shape \[5\]"),
        ("block_table", lambda table: table[:4], r"block_table must have shape \[5, 2\]"),
        ("block_table", lambda table: table.float(), "block_table must have dtype"),
        ("softmax_scale", lambda _: NAN, "scale must be finite"),
        ("window_size", lambda _: (1, 2, 3), "window_size must have two entries"),
        ("sinks", lambda _: torch.ones(5), "sinks must"),
        ("out", lambda _: torch.ones(5, 2, 6, 8), r"out must have shape \[5, 2, 6, 16\]"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_a_bad_call_appends_nothing(rig, name, change, message):
    named = appending(rig)
    named[name] = change(named.get(name))
    assert_refused(message, flash_attn_with_kvcache, **named)


def test_a_contiguous_cache_needs_a_row_for_each_sequence(rig):
    named = appending(rig) | dict(block_table=None)
    named |= {name: named[name][:4] for name in ("k_cache", "v_cache")}
    assert_refused(r"k_cache must have shape \[5 or more,", flash_attn_with_kvcache, **named)


def test_bad_varlen_calls(rig):
    named = varlen(rig)
    for change, message in [
        (dict(cu_seqlens_k=None), "cu_seqlens_k must be a tensor without block_table"),
        (dict(cu_seqlens_k=named["cu_seqlens_k"][:2]), r"cu_seqlens_k must have shape \[3\]"),
        (dict(cu_seqlens_q=6), "cu_seqlens_q must be a tensor, got int"),
        (dict(k=named["k"][None]), r"k must have shape \[keys, kv_heads, size\]"),
    ]:
        assert_refused(message, flash_attn_varlen_func, **named | change)


def test_reshape_and_cache_flash(rig):
    """The last token has no slot. The scales count only for fp8."""
    key = rig.tensor([4, 8, 12, 16], BF16).view(4, 1, 1).expand(4, 2, 1)
    slots, fp8 = rig.tensor([3, -1, 0], torch.int64), codes_dtype(key.to(rig.device))
    for kind, dtype, scales, keys, values in [
        ("auto", BF16, (rig.tensor(2.0), rig.tensor(4.0)), [12, 12, 4, 4], [-12, -12, -4, -4]),
        (
            "fp8",
            torch.uint8,
            (rig.tensor(2.0), rig.tensor([4, 0.5])),
            [6, 6, 2, 2],
            [-3, -24, -1, -8],
        ),
        ("fp8_e4m3", fp8, (2.0, 4.0), [6, 6, 2, 2], [-3, -3, -1, -1]),
    ]:
        caches = [in_place(torch.zeros(2, 2, 2, 1, device=rig.home).to(dtype))] * 2
        got = rig.run(Call(ops.reshape_and_cache_flash, key, -key, *caches, slots, kind, *scales))
        for cache, want in zip(got, (keys, values), strict=True):
            cache = cache if kind == "auto" else cache.view(fp8)
            assert cache.float().flatten().tolist() == want[:2] + [0] * 4 + want[2:]


def test_bad_cache_types(rig):
    key, slots = (
        torch.ones(1, 1, 8, device=rig.device),
        torch.zeros(1, dtype=I32, device=rig.device),
    )
    for kind, dtype, error, message in [
        (
            "fp8_e5m2",
            torch.uint8,
            NotImplementedError,
            "kv_cache_dtype='fp8_e5m2' is not supported",
        ),
        ("fp8", FP32, RuntimeError, "key_cache must have the dtype that kv_cache_dtype names"),
        ("auto", torch.uint8, RuntimeError, "key_cache must have the dtype that kv_cache_dtype"),
    ]:
        caches = key.new_zeros(2, 1, 1, 1, 8, dtype=dtype)
        arguments = key, key, *caches, slots, kind, 1.0, 1.0
        assert_refused(message, ops.reshape_and_cache_flash, *arguments, error=error)


@pytest.mark.parametrize("count", [None, 0, 3])
def test_merge_attn_states(rig, count):
    """An lse of +inf means no key. The output may be an input."""
    a, b = (rig.normal(5, 3, 16, dtype=BF16).to(rig.device) for _ in "ab")
    a_lse, b_lse = (rig.normal(5, 3).to(rig.device) for _ in "ab")
    a_lse[0, 1] = b_lse[1, 2] = -INF
    want, want_lse = K.merge_attention(a, a_lse, b, b_lse)
    if count is not None:
        want[count:], want_lse[count:] = b[count:], b_lse[count:]
    a_lse[0, 1] = INF
    out_lse = a_lse.new_zeros(3, 5)
    ops.merge_attn_states(a, a, a_lse.T.contiguous(), b, b_lse.T.contiguous(), out_lse, count)
    assert_same_bits(a, want)
    assert_same_bits(out_lse.T, want_lse)


def test_bad_merges(rig):
    a, lse = torch.ones(5, 3, 16, device=rig.device), torch.ones(3, 5, device=rig.device)
    arguments = ops.merge_attn_states, torch.zeros_like(a), a, lse, a, lse
    assert_refused("output_scale", *arguments, output_scale=lse[0, 0], error=NotImplementedError)
    assert_refused(r"output_lse must have shape \[3, 5\]", *arguments, lse.T.clone())
    assert_refused("prefill_tokens_with_context must be from 0 to 5", *arguments, None, 6)
