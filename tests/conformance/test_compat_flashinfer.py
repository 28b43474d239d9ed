"""compat.flashinfer gives each of FlashInfer's parameters its meaning."""

import doctest

import pytest
import torch
from torch import float16, int32, int64

import llm_kernels as K
from llm_kernels.compat import flashinfer
from llm_kernels.compat.flashinfer import sampling

from .cases import INF, NAN
from .compare import assert_all_same_bits, assert_same_bits
from .drop_in import assert_one_graph_serves, assert_refused, fp8_like
from .drop_in import data as data

PROBS = [0.3, 0.1, 0.4, 0.2, 0.0]
LLAMA = dict(
    rope_type="llama3",
    factor=8,
    low_freq_factor=1,
    high_freq_factor=4,
    original_max_position_embeddings=8192,
)


def rows(data, count, row=PROBS):
    return data.tensor(row, torch.float32).expand(count, -1)


def test_the_docstring(device):
    with device:
        assert doctest.testmod(flashinfer, extraglobs={"torch": torch}, verbose=False) == (0, 3)


def test_norms(data):
    x, residual, weight = data.normal(3, 2, 16), data.normal(3, 2, 16), data.normal(16)
    for norm, add_norm, offset in [
        (flashinfer.rmsnorm, flashinfer.fused_add_rmsnorm, 0.0),
        (flashinfer.gemma_rmsnorm, flashinfer.gemma_fused_add_rmsnorm, 1.0),
    ]:
        want, inplace = K.rms_norm(x, weight, 0.5, weight_offset=offset), x.clone()
        assert norm(inplace, weight, 0.5, inplace, False) is inplace
        assert_all_same_bits([inplace, norm(x, weight, eps=0.5)], [want, want])
        got, want = (x.clone(), residual.clone()), (x.clone(), residual.clone())
        add_norm(*got, weight, 0.5)
        K.fused_add_rms_norm(*want, weight, 0.5, weight_offset=offset)
        assert_all_same_bits(got, want)


def test_quantising_norms(data):
    x, residual, weight = data.normal(3, 16), data.normal(3, 16), data.normal(16)
    scale = data.tensor([0.25], torch.float32)

    def codes(values):
        return K.scaled_fp8_quant(K.rms_norm(values, weight, 0.5), scale, out=fp8_like(x))[0]

    for given in (scale, scale[0].half(), 0.25):
        out, total = fp8_like(x), residual.clone()
        flashinfer.rmsnorm_quant(out, x, weight, given, 0.5)
        assert_same_bits(out, codes(x))
        flashinfer.fused_add_rmsnorm_quant(out, x, total, weight, given, 0.5)
        assert_all_same_bits([out, total], [codes(x + residual), x + residual])


def test_activations(data):
    x, out = data.normal(3, 2, 10), data.normal(3, 2, 5)
    for function, want in [
        (flashinfer.silu_and_mul, K.silu_and_mul(x)),
        (flashinfer.gelu_and_mul, K.gelu_and_mul(x)),
        (flashinfer.gelu_tanh_and_mul, K.gelu_and_mul(x, approximate="tanh")),
    ]:
        assert function(x, out, False) is out
        assert_all_same_bits([out, function(input=x)], [want, want])


@pytest.mark.parametrize("enable_pdl", [None, False])
def test_plain_launches(data, enable_pdl):
    x = data.normal(3, 16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        flashinfer.silu_and_mul(x, enable_pdl=enable_pdl)
        flashinfer.gelu_tanh_and_mul(x, enable_pdl=enable_pdl)
        flashinfer.rmsnorm_quant(fp8_like(x), x, x[0], 0.25, enable_pdl=enable_pdl)
    called = {event.name for event in profile.events()}
    for name in ("silu_and_mul", "gelu_and_mul", "rms_norm", "fp8_quant_static"):
        assert (f"llm_kernels::serial_{name}" in called) == (enable_pdl is False)


@pytest.mark.parametrize("is_neox", [False, True])
def test_rope_with_a_cache(data, is_neox):
    qkv, cache, positions = data.normal(3, 32), data.normal(9, 4), data.tensor([8, 0, 3])
    q, k, _ = qkv.split([16, 8, 8], 1)
    want = q.clone(), k.clone()
    K.rotary_embedding(positions, *want, 8, cache, is_neox)
    got = flashinfer.apply_rope_with_cos_sin_cache(positions, q, k, 8, cache, is_neox)
    flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q, k, 8, cache, is_neox)
    assert_all_same_bits([*got, q, k], [*want, *want])


@pytest.mark.parametrize(
    ("family", "options", "theta", "scaling"),
    [
        ("rope", (), 1e4, None),
        ("rope", (16, True, 2.5, 300), 300, dict(rope_type="linear", factor=2.5)),
        ("llama31_rope", (), 5e5, LLAMA),
        (
            "llama31_rope",
            (16, True, 3, 300, 2, 9, 100),
            300,
            dict(zip(LLAMA, ("llama3", 3, 2, 9, 100), strict=True)),
        ),
    ],
)
def test_rope_without_a_cache(data, family, options, theta, scaling):
    q, k = data.normal(7, 2, 32), data.normal(7, 1, 32)
    # The second sequence is empty, and the first and last rows are in none.
    ragged = data.tensor([1, 3, 3, 6]), data.tensor([90, 50, 7])
    positions = data.tensor([0, 90, 91, 7, 8, 9, 0])
    width, interleave = options[:2] or (32, False)
    cache = K.rotary_cache(width, 100, theta, scaling=scaling, device=data.device)
    want = q.clone(), k.clone()
    K.rotary_embedding(positions, *want, 32, cache, not interleave)
    for name, where in (f"apply_{family}", ragged), (f"apply_{family}_pos_ids", (positions,)):
        returned, inplace = getattr(flashinfer, name)(q, k, *where, *options), (q * 1, k * 1)
        assert getattr(flashinfer, f"{name}_inplace")(*inplace, *where, *options) is None
        torch.testing.assert_close([*returned, *inplace], [*want, *want], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "filters", "options", "kept"),
    [
        ("sampling_from_probs", (), {}, {0, 1, 2, 3}),
        ("sampling_from_logits", (), {}, {0, 1, 2, 3}),
        ("top_k_sampling_from_probs", (2,), {}, {0, 2}),
        ("top_p_sampling_from_probs", (0.75,), {}, {0, 2, 3}),
        ("min_p_sampling_from_probs", (0.6,), {}, {0, 2}),
        *(
            (f"top_k_top_p_sampling_from_{source}", filters, dict(filter_apply_order=order), kept)
            for source in ("probs", "logits")
            for filters, order, kept in [
                ((3, 0.75), "top_k_first", {0, 2}),
                ((3, 0.75), "joint", {0, 2, 3}),
                ((2, 0.95), "joint", {0, 2}),
                ((4, 0.6), "joint", {0, 2}),
            ]
        ),
    ],
)
def test_samplers(data, name, filters, options, kept):
    count = 4000
    probs = rows(data, count)
    want = torch.tensor([p * (token in kept) for token, p in enumerate(PROBS)])
    want /= want.sum()
    per_row = [torch.tensor(value).to(data.device).repeat(count) for value in filters]
    for given in (filters, per_row):
        scores = probs.log() if "logits" in name else probs
        ids = getattr(flashinfer, name)(scores, *given, seed=5, offset=8, **options)
        assert (ids.dtype, set(ids.tolist())) == (int32, kept)
        # Four standard deviations.
        torch.testing.assert_close(
            ids.cpu().bincount(minlength=5) / count, want, rtol=0, atol=0.032
        )


def test_where_the_randomness_comes_from(data):
    def draw(**keys):
        return tuple(sampling.sampling_from_probs(rows(data, 64), **keys).tolist())

    generator = torch.Generator(data.device).manual_seed(1)
    first = draw(generator=generator)
    assert len({first, draw(generator=generator), draw(), draw(), draw(seed=1), draw(seed=1)}) == 6
    assert draw(generator=generator.manual_seed(1)) == first

    keyed = draw(seed=2**64 - 3, offset=4)
    assert keyed == draw(seed=data.tensor([-3], int64), offset=data.tensor([4] * 64, int64))
    assert keyed == draw(seed=data.tensor([-3], int64).view(torch.uint64), offset=4)
    assert len({keyed, draw(seed=-3, offset=5), draw(seed=-2, offset=4)}) == 3


@pytest.mark.parametrize("order", ["top_k_first", "joint"])
def test_batch_invariant_draws_and_their_logprobs(data, order):
    """Whole numbers make ties, which the joint order must break as the other does."""
    logits, steps = data.whole(60, 12), data.cyclic(60, 60)
    top_k, top_p, temperature = steps % 7 + 1, (steps % 9 + 1) / 9.7, steps % 4 / 2 + 0.5
    options = dict(seeds=steps, offsets=steps * 0 + 3, temperature=temperature)
    filters = dict(top_k=top_k, top_p=top_p)
    scaled = (logits / temperature[:, None]).log_softmax(1)
    if order == "joint":
        mass = scaled.exp().sort(descending=True).values.cumsum(1)
        filters = dict(top_k=top_k.minimum((mass < top_p[:, None]).sum(1) + 1))
    want = K.sample(logits, **options, **filters, return_logprobs=True, logprobs_mode="processed")

    given = dict(seed=steps, offset=3, batch_invariant=True, temperature=temperature.double())
    out, kept_out = data.stale(60), data.normal(60)
    buffers = dict(out=out, return_logprob=True, kept_logprob_out=kept_out)
    ids, logprobs, kept = sampling.top_k_top_p_sampling_from_logits(
        logits, top_k, top_p, None, order, **given, **buffers
    )
    assert ids is out and kept is kept_out
    torch.testing.assert_close([ids.long(), kept], list(want))
    torch.testing.assert_close(logprobs, scaled.gather(1, want[0][:, None])[:, 0])

    ids, logprobs = sampling.sampling_from_logits(logits, **given, logprob_out=kept_out)
    want = K.sample(logits, **options, return_logprobs=True, logprobs_mode="scaled")
    assert_all_same_bits([ids.long(), kept_out], want)


@pytest.mark.parametrize("index_type", [int32, int64])
def test_indices_and_rows_with_nothing_to_draw(data, index_type):
    probs = data.tensor([PROBS, PROBS[::-1], [0, 0, NAN, 0, -1]], torch.float32)
    indices, top_k = data.tensor([0, 1] * 40 + [2, 3, -1], index_type), data.tensor([1, 2, 2])
    ids, valid = sampling.top_k_sampling_from_probs(
        probs, top_k, indices, seed=0, offset=0, return_valid=True
    )
    assert ids.dtype == index_type
    assert [set(part.tolist()) for part in (ids[:80:2], ids[1:80:2], ids[80:])] == [
        {2},
        {2, 4},
        {0},
    ]
    assert valid.tolist() == [True] * 80 + [False] * 3


def test_no_rows(data):
    assert sampling.top_k_top_p_sampling_from_probs(rows(data, 0), 2, 0.5, None, "joint").shape == (
        0,
    )
    assert sampling.top_p_renorm_probs(rows(data, 0), 0.5).shape == (0, 5)


def test_softmax(data):
    logits, temperature = data.normal(3, 9, dtype=float16), data.tensor([0.5, 2, 0], float16)
    logits[:, 4] = -INF
    wide, even = logits.float(), (logits[2] > -INF) / 8
    torch.testing.assert_close(sampling.softmax(logits), wide.softmax(1))
    torch.testing.assert_close(sampling.softmax(logits, 0.5), (wide * 2).softmax(1))
    want = torch.stack([(wide[0] * 2).softmax(0), (wide[1] / 2).softmax(0), even])
    torch.testing.assert_close(sampling.softmax(logits, temperature, True), want)


def test_masks_keep_ties(data):
    weights = data.tensor([[3, 1, 4, 2], [2, 4, 2, 2], [0, 0, 0, 0]], float16)
    kept = weights * data.tensor([[1, 0, 1, 0], [1, 1, 1, 1], [0, 0, 0, 0]])
    want = (kept / kept.sum(1, keepdim=True)).nan_to_num()
    torch.testing.assert_close(sampling.top_k_renorm_probs(weights / 10, 2), want)
    torch.testing.assert_close(sampling.top_p_renorm_probs(weights / 10, 0.55), want)
    masked = sampling.top_k_mask_logits(weights, data.tensor([3, 1, 9]))
    assert masked.dtype == float16
    assert masked.tolist() == [[3, -INF, 4, 2], [-INF, 4, -INF, -INF], [0] * 4]


@pytest.mark.large
@pytest.mark.compile
def test_a_step_traces(data):
    def step(q, k, weight, indptr, seeds):
        q, k = flashinfer.apply_llama31_rope(flashinfer.rmsnorm(q, weight), k, indptr, indptr[1:])
        probs = sampling.softmax(flashinfer.silu_and_mul(q + k).flatten(1), 0.7)
        keyed = sampling.top_k_top_p_sampling_from_probs(probs, 5, 0.9, seed=seeds, offset=2)
        return keyed, sampling.top_k_sampling_from_probs(probs, 1)

    def arguments(tokens):
        heads = data.normal(tokens, 3, 8), data.normal(tokens, 3, 8)
        return *heads, data.normal(8), data.tensor([0, 1, 2, 4, tokens]), data.cyclic(99, tokens)

    assert_one_graph_serves(step, arguments)


def test_options_that_are_missing(data):
    x, lacks = data.normal(2, 8), dict(error=NotImplementedError)
    assert_refused("backend must be 'auto'", flashinfer.rmsnorm, x, x[0], backend="cuda", **lacks)
    for name, value in dict(batch_invariant=True, out_dtype=float16, out=x).items():
        assert_refused(f"softmax: {name} is not", sampling.softmax, x, **{name: value}, **lacks)
    codes = fp8_like(x, torch.float8_e5m2)
    assert_refused("got torch.float8_e5m2", flashinfer.rmsnorm_quant, codes, x, x[0], 1.0)


def test_bad_rope_arguments(data):
    q, k, ids = data.normal(2, 2, 8), data.normal(2, 1, 8), data.tensor([3, 4])
    by_ids, ragged = flashinfer.apply_rope_pos_ids_inplace, flashinfer.apply_llama31_rope_inplace
    assert_refused("q must have shape", by_ids, q[0], k, ids)
    assert_refused("key must have shape", by_ids, q, k[:1], ids)
    assert_refused(r"pos_ids must have shape \[2\]", by_ids, q, k, ids[:1])
    for width in (0, 3, 10):
        assert_refused("rotary_dim must be even and from 2", by_ids, q, k, ids, width)
    assert_refused("rope_scale must be positive", by_ids, q, k, ids, rope_scale=0)
    assert_refused(r"indptr must have shape \[3\]", ragged, q, k, ids, ids)
    assert_refused("high_freq_factor", ragged, q, k, ids, ids[:1], high_freq_factor=0.5)


def test_bad_sampling_arguments(data):
    probs, out, draw = rows(data, 2), data.stale(2), sampling.top_k_top_p_sampling_from_logits
    for changes, message in [
        (dict(logits=probs[0]), r"logits must have shape \[rows, vocabulary\]"),
        (dict(logits=PROBS), "logits must be a tensor"),
        (dict(top_k=2.0), "top_k must be an integer or a tensor"),
        (dict(top_k=data.tensor([1, 2, 3])), r"top_k must have shape \[2\]"),
        (dict(top_p=1.5), "top_p must be from 0 to 1"),
        (dict(indices=probs[:, 0]), "indices must have dtype"),
        (dict(logits=probs[:0], indices=out * 0), "at least 1"),
        (dict(filter_apply_order="top_p_first"), "filter_apply_order must be"),
        (dict(seed=out * 0, offset=0), "seed must have dtype"),
        (dict(seed=1, offset=0, batch_invariant=True), "a value for each row"),
        (dict(logprob_out=data.normal(3)), r"logprob_out must have shape \[2\]"),
        (dict(out=data.stale(3)), r"out must have shape \[2\]"),
    ]:
        assert_refused(message, draw, **dict(logits=probs, top_k=2, top_p=0.5, out=out) | changes)
    assert_refused("NaN", draw, probs * NAN, 2, 0.5, check_nan=True, out=out, error=ValueError)
    assert_refused("temperature must not be negative", sampling.softmax, probs, -1.0)
