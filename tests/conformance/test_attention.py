"""`paged_attention` and `merge_attention`, against dense attention in float64."""

import functools
import itertools
import math
from dataclasses import replace

import pytest
import torch

import llm_kernels as K

from .attention import (
    BF16,
    DECODES,
    FN,
    FNUZ,
    FP16,
    FP32,
    MIXED,
    Answer,
    Batch,
    assert_error,
    check,
    draw,
    nans,
)
from .calls import Call
from .cases import FLOATS, INF, NAN, each, each_float, each_index_type, hostile_indices
from .compare import FP32_EPS, assert_all_same_bits, assert_rounded_once, bits
from .good_calls import t
from .graphs import capture
from .test_huge import carve
from .test_huge import memory as memory

each_fp8 = each("fp8", (FN, FNUZ))
large = functools.partial(pytest.param, marks=pytest.mark.large)


def three_keys(rig, queries, dtype=FP32):
    """Keys whose terms in the softmax are 1, 2 and 5 at a scale of ln 2, with one-hot values."""
    keys = rig.tensor([[[0, 9, 9, 9]], [[1, 9, 9, 9]], [[math.log2(5), 9, 9, 9]]], dtype)
    values = 24 * torch.eye(3, dtype=dtype, device=rig.home)[:, None]
    return Batch([rig.tensor([[[1, 0, 0, 0]]] * queries, dtype)], [keys], [values]).paged(rig, 2)


@pytest.mark.parametrize(
    ("options", "rows", "sums"),
    [
        ({}, [[0, 0, 0], [24, 0, 0], [8, 16, 0], [3, 6, 15]], [0, 1, 3, 8]),
        ({"causal": False}, [[3, 6, 15]] * 2, [8, 8]),
        ({"window": 1}, [[0, 24, 0], [0, 0, 24]], [2, 5]),
        ({"window": 2}, [[8, 16, 0], [0, 48 / 7, 120 / 7]], [3, 7]),
        ({"sinks": 4}, [[0, 0, 0], [4.8, 0, 0], [24 / 7, 48 / 7, 0], [2, 4, 10]], [4, 5, 7, 12]),
        ({"scale": 0.0}, [[8, 8, 8]], [3]),
        ({"scale": None}, [[4.1084, 6.7736, 13.1181]], [5.8417]),
        ({"softcap": 0.5}, [[5.7134, 8.8817, 9.4048]], [4.2006]),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_literal_values(rig, options, rows, sums):
    options = {"scale": math.log(2)} | options
    if "sinks" in options:
        options["sinks"] = rig.tensor([options["sinks"]]).log()
    out, lse = rig.run(three_keys(rig, len(rows)).call(**options))
    torch.testing.assert_close(out[:, 0], rig.tensor(rows), rtol=1e-4, atol=0)
    torch.testing.assert_close(lse[:, 0].exp(), rig.tensor(sums), rtol=1e-4, atol=0)


@each_float
@each_index_type
def test_prefill_and_decode_in_one_call(rig, dtype, index_type):
    batch = draw(rig, MIXED, dtype)
    paged = batch.paged(rig, index_type=index_type)
    for causal in (True, False):
        batch.answer(causal=causal).assert_matches(*rig.run(paged.call(causal=causal)))


@each_float
def test_without_query_starts_each_sequence_has_one_query(rig, dtype):
    batch = draw(rig, DECODES, dtype)
    batch.answer().assert_matches(*rig.run(batch.paged(rig).call(query_starts=None)))


def test_max_query_len_is_only_a_hint(rig):
    batch = draw(rig)
    paged, answer = batch.paged(rig), batch.answer()
    for hint in (1, 2, 21, 10_000):
        answer.assert_matches(*rig.run(paged.call(max_query_len=hint)))


def test_out_without_the_lse(rig):
    batch = draw(rig, value_size=48)
    paged, answer = batch.paged(rig), batch.answer()
    for out in (None, rig.output(*answer.out.shape, dtype=BF16)):
        (got,) = rig.run(paged.call(return_lse=False, out=out))
        answer.assert_matches(got)


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(1, 1), (3, 3), (6, 2), (7, 1), (16, 2), large(40, 8), large(71, 1)]
)
def test_grouped_heads(rig, heads, kv_heads):
    for lengths in (MIXED, DECODES):
        check(rig, draw(rig, lengths, FP16, heads, kv_heads))


@pytest.mark.parametrize("page_size", [1, 2, 5, 16, 48, 64, 256])
def test_page_sizes(rig, page_size):
    ends = [(2, page_size + step) for step in (-1, 0, 1)]
    check(rig, draw(rig, [*MIXED, *ends], FP16, heads=2, kv_heads=1), page_size)


@pytest.mark.parametrize(
    "size", [1, 7, 46, 64, 80, 96, 128, 256, *map(large, (32, 72, 112, 192, 257, 512, 575, 576))]
)
def test_head_sizes(rig, size):
    for lengths in (MIXED[1:4], DECODES):
        check(rig, draw(rig, lengths, rig.random.choice(FLOATS[:2]), 2, 1, size))


@pytest.mark.parametrize(("size", "value_size"), [(192, 128), (64, 3)])
def test_narrower_values(rig, size, value_size):
    """The default scale follows the keys' size."""
    check(rig, draw(rig, size=size, value_size=value_size))


@pytest.mark.parametrize("fp8", [None, FN], ids=["bf16", "fp8"])
def test_latent_attention_reads_its_values_from_the_keys(rig, fp8):
    def latent(key_cache, value_cache, **others):
        return K.paged_attention(key_cache=key_cache, value_cache=key_cache[..., :512], **others)

    batch = draw(rig, [(1, 70), (2, 9), (1, 17)], heads=16, kv_heads=1, size=576, fp8=fp8)
    batch = replace(batch, values=[keys[..., :512] for keys in batch.keys], v_scale=batch.k_scale)
    got = rig.run(batch.paged(rig).call(latent, value_cache=None, scale=0.05))
    batch.answer(scale=0.05).assert_matches(*got)


@pytest.mark.parametrize("order", ["2PRH", "P2RH", "P2HR", "PHR2", "H2PR"])
def test_engines_layouts(rig, order):
    """Keys and values (2) share a tensor of pages, rows and heads. The query is part of a qkv."""
    batch = draw(rig)
    paged = batch.paged(rig).on(rig.device)
    both = torch.stack([paged.key_cache, paged.value_cache])
    layout = [*map("2PRH".index, order), 4]
    cache = torch.empty_permuted(both.shape, layout, dtype=BF16, device=rig.device).copy_(both)
    qkv = torch.cat([paged.query, torch.full_like(paged.query, NAN)], dim=1)
    paged = replace(paged, query=qkv[:, :4], key_cache=cache[0], value_cache=cache[1])
    batch.answer().assert_matches(*K.paged_attention(**vars(paged), return_lse=True))


@pytest.mark.parametrize("window", [1, 2, 16, 17, 36, 70, 2**31 - 1])
def test_windows(rig, window):
    check(rig, draw(rig, (*MIXED, (1, 200)), FP16), rig.random.choice((1, 16)), window=window)


def test_pages_behind_the_window_may_be_freed(rig):
    batch = draw(rig, [(1, 100), (5, 100)])
    paged = batch.paged(rig)
    paged.key_cache[paged.block_table[0, :5]] = paged.value_cache[paged.block_table[0, :5]] = NAN
    paged.block_table[1, :4] = -1
    batch.answer(window=20).assert_matches(*rig.run(paged.call(window=20)))


@each_float
@pytest.mark.parametrize("softcap", [0.25, 3.0, 50.0])
def test_soft_caps(rig, dtype, softcap):
    check(rig, draw(rig, MIXED[:4], dtype), softcap=softcap, scale=0.4)


@each_float
def test_sinks(rig, dtype):
    """One that is absent, one that is slight, one that matters and one that would overflow exp."""
    check(rig, draw(rig, (*MIXED, (2, 0)), dtype), sinks=rig.tensor([-INF, -3, 5, 120]))


def test_a_sink_is_neither_scaled_nor_capped(rig):
    options = dict(sinks=rig.tensor([4.0, 6, 3, 5]), softcap=2.0, scale=0.3, window=24)
    check(rig, draw(rig, fp8=FN), **options)


@each_fp8
@each_float
def test_fp8_caches(rig, fp8, dtype):
    batch = draw(rig, MIXED[:4], dtype, fp8=fp8)
    check(rig, batch)
    check(rig, replace(batch, k_scale=batch.k_scale[:1], v_scale=None))
    check(rig, replace(batch, k_scale=None, v_scale=batch.v_scale[1:]), scale=0.004)


@each_fp8
def test_every_fp8_code_is_read_exactly(rig, fp8):
    codes = torch.arange(256, device=rig.home).to(torch.uint8).view(fp8).view(1, 1, 256)
    keys = nans(1, 1, 256, dtype=fp8, device=rig.home)
    bits(keys).copy_(bits(codes).where(~codes.float().isnan(), 0))
    for dtype, heads in itertools.product((FP16, BF16), (1, 20)):
        batch = Batch([rig.normal(1, heads, 256, dtype=dtype, std=0.01)], [keys], [keys])
        check(rig, batch)
        out, _ = rig.run(replace(batch, values=[codes]).paged(rig).call())
        want = codes.float().expand(out.shape)
        torch.testing.assert_close(out.float(), want, rtol=0, atol=0, equal_nan=True)


@each_float
def test_scores_far_from_zero(rig, dtype):
    """Scores of hundreds overflow a bare exp, and where all are negative they underflow it."""
    batch = draw(rig, [(1, 150), (20, 90)], dtype)
    for scale in (8.0, -8.0):
        check(rig, batch, scale=scale)
    queries, keys = [-q.abs() for q in batch.queries], [k.abs() for k in batch.keys]
    check(rig, replace(batch, queries=queries, keys=keys), scale=4.0)


def test_products_and_sums_past_the_range_of_fp16(rig):
    batch = draw(rig, [(1, 150), (20, 90)], FP16)
    queries, keys = ([x * 256 for x in each] for each in (batch.queries, batch.keys))
    values = [(v.abs() * 30_000).clamp(max=60_000) for v in batch.values]
    check(rig, Batch(queries, keys, values), scale=2.0**-21)


@pytest.mark.parametrize("step", [0.5, -0.5])
def test_scores_that_rise_or_fall_all_along(rig, step):
    """A running maximum moves at every key, or never."""
    batch = draw(rig, [(3, 300)], FP16)
    batch.queries[0][..., 0] = 8 * step
    batch.keys[0][..., 0] = torch.arange(300, device=rig.home)[:, None]
    check(rig, batch)


@each_float
def test_a_query_that_sees_no_key_gives_zeros(rig, dtype):
    batch = draw(rig, [(1, 0), (5, 2), (1, 20), (3, 0)], dtype)
    for causal, blind in ((True, [0, 1, 2, 3, 7, 8, 9]), (False, [0, 7, 8, 9])):
        out, lse = check(rig, batch, causal=causal)
        assert not out[blind].any()
        assert (lse[blind] == -INF).all()


def test_a_cache_or_a_table_with_no_pages(rig):
    paged = draw(rig, DECODES).paged(rig)
    empty = dict(key_cache=paged.key_cache[:0], value_cache=paged.value_cache[:0])
    for change in (empty, dict(block_table=paged.block_table[:, :0])):
        out, lse = rig.run(paged.call(**change))
        assert not out.any()
        assert (lse == -INF).all()


def test_no_tokens(rig):
    out, lse = rig.run(draw(rig, [(0, 5), (0, 0)], value_size=32).paged(rig).call())
    assert (out.shape, lse.shape) == ((0, 4, 32), (0, 4))


@each_float
def test_unwritten_rows_change_no_bit(rig, dtype):
    """They are NaN in every other test. A weight of 0 would not hide that, nor an infinity."""
    paged = draw(rig, MIXED, dtype).paged(rig)
    runs = []
    for stale in (0.0, NAN, INF, -60_000.0):
        caches = {
            name: vars(paged)[name].nan_to_num(stale) for name in ("key_cache", "value_cache")
        }
        call = paged.call(**caches)
        runs.append(call(call.tensors(rig.device)))
        assert_all_same_bits(runs[-1], runs[0])


def test_a_nan_stays_in_its_sequence_and_head(rig):
    batch = draw(rig, [(3, 20), (3, 20), (1, 20)])
    answer = batch.answer()
    batch.queries[0][1, 3, 5] = batch.keys[1][0, 0, 5] = NAN
    spoiled = torch.zeros(7, 4, dtype=torch.bool, device=rig.home)
    spoiled[1, 3] = spoiled[3:6, :2] = True
    out, lse = rig.run(batch.paged(rig).call())
    assert out[spoiled].isnan().all()
    Answer(*(part[~spoiled] for part in vars(answer).values())).assert_matches(
        out[~spoiled], lse[~spoiled]
    )


@each_index_type
def test_table_entries_past_a_sequence_hold_anything(rig, index_type):
    batch = draw(rig, (*MIXED, (1, 32), (1, 0)))
    paged = batch.paged(rig, 8, index_type)
    table = paged.block_table
    hostile = rig.tensor(hostile_indices(len(paged.key_cache), index_type), index_type)
    past = 8 * torch.arange(table.shape[1], device=rig.home) >= paged.seq_lens[:, None]
    table[past] = hostile.repeat(table.numel())[: past.sum()]
    batch.answer().assert_matches(*rig.run(paged.call()))


@each_index_type
@pytest.mark.parametrize("page_size", [1, 4, 16])
def test_a_page_out_of_range_hides_its_keys(rig, index_type, page_size):
    batch = draw(rig, [(1, 200), (20, 150), (1, 1), (2, 70)], heads=2, kv_heads=1)
    paged = batch.paged(rig, page_size, index_type)
    table = rig.spoil(paged.block_table, len(paged.key_cache))
    table[1, 0] = table[2, 0] = len(paged.key_cache)
    gone = (table != paged.block_table).repeat_interleave(page_size, dim=1)
    hidden = [row[: len(keys)] for row, keys in zip(gone, batch.keys, strict=True)]
    batch.answer(hidden).assert_matches(*rig.run(paged.call(block_table=table)))


def test_a_length_past_the_table_sees_the_keys_that_it_holds(rig):
    """The queries keep their positions, so a window may hold none of those keys."""
    batch = draw(rig, [(1, 33), (12, 40), (3, 70), (2, 32)])
    paged = batch.paged(rig)
    hidden = [torch.arange(len(keys), device=rig.home) >= 32 for keys in batch.keys]
    for window in (None, 6):
        got = rig.run(paged.call(block_table=paged.block_table[:, :2], window=window))
        batch.answer(hidden, window=window).assert_matches(*got)


@each_index_type
def test_hostile_lengths(rig, index_type):
    lengths = hostile_indices(33, index_type)
    batch = draw(rig, [(2, 32)] * len(lengths), heads=2, kv_heads=1)
    paged = batch.paged(rig, 16, index_type)
    lengths[1] = 34  # for 33, which would leave a query inside the table
    change = dict(block_table=paged.block_table[:, :2], seq_lens=rig.tensor(lengths, index_type))
    hidden = [rig.tensor([length < 0] * 32, torch.bool) for length in lengths]
    batch.answer(hidden, causal=False).assert_matches(*rig.run(paged.call(**change)))


@each_index_type
@pytest.mark.parametrize(
    ("starts", "meant"),
    [
        ([0, 2, 3, 7], [0, 2, 3, 7]),
        ([0, 0, 0, 0], [0, 0, 0, 0]),
        ([0, 6, 2, 9], [0, 6, 6, 9]),
        ([0, 4, 11, 12], [0, 4, 10, 10]),
        ([-3, 4, -1, 10], [0, 4, 4, 10]),
        ([2, 4, 8, 10], [2, 4, 8, 10]),
        (["min", 3, "max", 5], [0, 3, 10, 10]),
    ],
    ids=str,
)
def test_query_starts_are_made_monotonic_and_clamped(rig, index_type, starts, meant):
    """Of the ten tokens, those that are in no sequence get zeros."""
    starts = [getattr(torch.iinfo(index_type), s) if isinstance(s, str) else s for s in starts]
    batch = draw(rig, [(10, 20), (0, 35), (0, 12)])
    query, paged = batch.queries[0], batch.paged(rig, 16, index_type)
    out, lse = rig.run(paged.call(query_starts=rig.tensor(starts, index_type)))
    queries = [query[start:end] for start, end in itertools.pairwise(meant)]
    inside = slice(meant[0], meant[-1])
    replace(batch, queries=queries).answer().assert_matches(out[inside], lse[inside])
    for outside in (slice(meant[0]), slice(meant[-1], None)):
        assert not out[outside].any()
        assert (lse[outside] == -INF).all()


def test_query_starts_that_fall_among_many_sequences(rig):
    """More sequences than a warp has lanes, of which every seventh ends ahead of its start."""
    starts = [n - 3 * (n % 7 == 6) for n in range(71)]
    meant = list(itertools.accumulate(starts, max))
    batch = draw(rig, [(b - a, 5 + a) for a, b in itertools.pairwise(meant)], heads=1, kv_heads=1)
    got = rig.run(batch.paged(rig).call(query_starts=rig.tensor(starts, torch.int32)))
    batch.answer().assert_matches(*got)


@pytest.mark.parametrize(
    ("lengths", "kv_heads"),
    [([(1, 1400)], 1), ([(17, 1100)], 1), ([(1, 3)] * 64 + [(1, 2600)], 4)],
    ids=["decode", "chunk", "among many"],
)
def test_keys_that_are_split_among_blocks(rig, lengths, kv_heads):
    batch = draw(rig, lengths, BF16, kv_heads, kv_heads, size=32)
    check(rig, batch, sinks=rig.normal(kv_heads) + 9)


@pytest.mark.parametrize("fp8", [None, FN], ids=["bf16", "fp8"])
@pytest.mark.parametrize(
    ("lengths", "kv_heads", "window"),
    [
        ([(1, 560), (2, 300)], 1, None),
        ([(1, 45), (1, 700)], 1, None),
        ([(2, 1000)], 2, 590),
        ([(1, 600), (0, 900), (1, 0), (3, 257)], 2, None),
    ],
    ids=["alike", "one is short", "window", "gaps"],
)
def test_few_decodes_are_split_with_no_plan(rig, lengths, kv_heads, window, fp8):
    """Each has as many parts as it has steps, up to its share of the GPU."""
    batch = draw(rig, lengths, BF16, 2 * kv_heads, kv_heads, size=32, fp8=fp8)
    check(rig, batch, sinks=rig.normal(2 * kv_heads) + 5, window=window)


@pytest.mark.large
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([(1, 8193)], {}),
        ([(1, 40), (1, 5000), *[(1, 70)] * 9], {}),
        ([(4, 4100), (1, 2048)], {"window": 1500}),
        ([(300, 300), (1, 3000), (130, 1100)], {}),
        ([(270, 700)], {"window": 129}),
        ([(1, 3)] * 300 + [(2, 40)], {}),
    ],
    ids=["one", "skewed", "window", "chunks", "windowed chunk", "many"],
)
def test_long_contexts_and_batches(rig, lengths, options):
    """Where the keys are split, the sink must still count once."""
    batch = draw(rig, lengths, rig.random.choice(FLOATS[:2]), heads=2, kv_heads=1, size=128)
    check(rig, batch, sinks=rig.tensor([-INF, 9.0]), **options)


@pytest.mark.large
@each("size", (64, 96, 128, 256, 512))
@pytest.mark.parametrize(("dtype", "fp8"), [(BF16, None), (FP16, None), (BF16, FN), (FP16, FN)])
def test_long_keys_at_each_tuned_size(rig, size, dtype, fp8):
    """Short and tall tiles, split and whole. A wrong hint gives each to the other's kernel."""
    batch = draw(rig, [(1, 1300), (35, 1200), (2, 90), (70, 75)], dtype, 4, 2, size, fp8=fp8)
    paged, answer = batch.paged(rig), batch.answer()
    for hint in (1, 27, 70):
        answer.assert_matches(*rig.run(paged.call(max_query_len=hint)))


@pytest.mark.large
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "fp8"),
    [(32, 8, 128, None), (12, 4, 80, FN), (20, 20, 64, None), (8, 4, 256, None)],
)
def test_one_sequence_among_padding(rig, heads, kv_heads, size, fp8):
    """The blocks of a cluster share such a call, though some may have no keys."""
    for length, first, end in (1100, 0, 4), (70, 1, 3), (1, 0, 1), (0, 0, 4), (9, 2, 2):
        batch = draw(rig, [(4, length)], BF16, heads, kv_heads, size, fp8=fp8)
        sinks, query = rig.normal(heads), batch.queries[0]
        starts = rig.tensor([first, end], torch.int32)
        got = rig.run(batch.paged(rig).call(query_starts=starts, sinks=sinks))
        blind = batch.with_keys(slice(0))
        parts = (blind, query[:first]), (batch, query[first:end]), (blind, query[end:])
        answers = (replace(keys, queries=[rows]).answer(sinks=sinks) for keys, rows in parts)
        Answer.join(answers).assert_matches(*got)


@pytest.mark.large
def test_more_tall_tiles_than_run_at_once(rig):
    lengths = [(n, n + rig.random.choice((0, 0, 130, 300))) for n in range(3, 60)]
    check(rig, draw(rig, lengths, heads=12, kv_heads=4))


@each_fp8
def test_fp8_keys_under_queries_outside_the_range_of_fp16(rig, fp8):
    batch = draw(rig, DECODES, fp8=fp8)
    for factor in (2.0**-60, 2.0**60):
        queries = [query * factor for query in batch.queries]
        check(rig, replace(batch, queries=queries), scale=0.1 / factor)


@each("dtype", FLOATS[:2])
@pytest.mark.parametrize("lengths", [[(40, 150), (1, 90)], large([(1, 3000)] * 3 + [(16, 2000)])])
def test_the_error_is_that_of_flash_attention(rig, dtype, lengths):
    """That rounds the weights and the result. Any further 16-bit step would pass the margin."""
    batch = draw(rig, lengths, dtype)
    out, _ = rig.run(batch.paged(rig).call())
    exact, peer = batch.answer().out, batch.answer(weight_type=dtype).out.to(dtype)
    assert (out - exact).norm() <= 1.25 * (peer - exact).norm()


@pytest.mark.huge
@pytest.mark.large
@pytest.mark.parametrize(
    ("fp8", "size"), [(None, 128), (FN, 128), (None, 1)], ids=["bf16", "fp8", "slots"]
)
def test_pages_past_2_to_the_31(rig, memory, fp8, size):
    """With a head size of 1, the slot passes 2^31 as well as the offset."""
    batch = draw(rig, [(1, 40), (5, 20)], heads=2, kv_heads=1, size=size, fp8=fp8)
    paged = batch.paged(rig).on(rig.device)
    first = 2**31 // (16 * size) - 2
    shape = fp8 or BF16, first + len(paged.key_cache), 16, 1, size
    keys, values = carve(memory, shape, shape)
    bits(keys[first:]).copy_(bits(paged.key_cache))
    bits(values[first:]).copy_(bits(paged.value_cache))
    paged = replace(
        paged, key_cache=keys, value_cache=values, block_table=paged.block_table + first
    )
    batch.answer().assert_matches(*K.paged_attention(**vars(paged), return_lse=True))


@pytest.mark.accelerator
def test_one_graph_serves_any_lengths(rig):
    batch = draw(rig, [(8, 1500)] * 4)
    query, paged = torch.cat(batch.queries), batch.paged(rig).on(rig.device)
    step = functools.partial(K.paged_attention, **vars(paged), return_lse=True)
    paged.seq_lens.fill_(8)
    step()
    replay, results = capture(rig.device, step)
    for starts, lengths in ([0, 1, 2, 3, 32], [1500, 3, 0, 29]), ([0, 30, 30, 31, 32], [900] * 4):
        paged.query_starts.copy_(torch.tensor(starts))
        paged.seq_lens.copy_(torch.tensor(lengths))
        replay()
        queries = [query[start:end] for start, end in itertools.pairwise(starts)]
        keys, values = (
            [tokens[:length] for tokens, length in zip(each, lengths, strict=True)]
            for each in (batch.keys, batch.values)
        )
        Batch(queries, keys, values).answer().assert_matches(*results)


@pytest.fixture
def attend(rig, pytestconfig):
    """Runs a batch on a backend that is always batch invariant."""
    if pytestconfig.getoption("backend") != "cpu":
        pytest.skip("only the CPU's kernels are always batch invariant")
    return lambda batch, page_size=16, **options: K.paged_attention(
        **vars(batch.paged(rig, page_size)) | options, return_lse=True
    )


def joined(results):
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


@each_float
def test_the_same_bits_alone_and_among_others(rig, attend, dtype):
    batch = draw(rig, (*MIXED, (1, 1100)), dtype)
    alone = [attend(batch.select(i)) for i in range(7)]
    for order in (range(7), (6, 3, 3, 0, 2, 1), (6, 0, 5) * 6):
        assert_all_same_bits(attend(batch.select(*order)), joined(alone[i] for i in order))
    decodes = attend(batch.select(0, 6, 5), query_starts=None, max_query_len=1)
    assert_all_same_bits(decodes, joined(alone[i] for i in (0, 6, 5)))


@pytest.mark.parametrize("length", [150, large(2300)])
@pytest.mark.parametrize("kind", ["plain", "window", "capped fp8"])
def test_the_same_bits_however_the_prompt_is_cut(rig, attend, length, kind):
    """In fp32, where no rounding of the result hides another order of the sums."""
    batch = draw(rig, [(150, length)], FP32, fp8=FN if "fp8" in kind else None)
    options = {
        "plain": {},
        "window": dict(window=length // 2 + 2),
        "capped fp8": dict(softcap=5.0, sinks=rig.normal(4)),
    }[kind]
    whole = attend(batch, **options)
    for page_size, cuts in (1, [64]), (7, [1, 2, 35, 99]), (256, [3, 129, 147, 148, 149]):
        chunks = [
            replace(
                batch.with_keys(slice(length - 150 + end)), queries=[batch.queries[0][start:end]]
            )
            for start, end in itertools.pairwise([0, *cuts, 150])
        ]
        assert_all_same_bits(joined(attend(each, page_size, **options) for each in chunks), whole)


def test_a_nan_value_reaches_only_the_queries_that_see_it(rig, attend):
    """Or a query's result would depend on what else is in its chunk."""
    batch = draw(rig, [(12, 20)])
    want, _ = attend(batch, window=3)
    batch.values[0][12] = NAN
    got, _ = attend(batch, window=3)
    assert got[4:7].isnan().all()
    assert_all_same_bits([got[:4], got[7:]], [want[:4], want[7:]])


def test_merged_bits_do_not_depend_on_the_batch(rig, attend):
    parts = [rig.normal(*shape) for shape in [(37, 3, 46), (37, 3)] * 2]
    alone = [K.merge_attention(*(part[i : i + 1] for part in parts)) for i in range(37)]
    assert_all_same_bits(K.merge_attention(*parts), joined(alone))


@each_float
def test_merge_literal_values(rig, dtype):
    """A side that saw no key adds nothing, whatever it holds. No lse overflows."""
    a = rig.tensor([[[8, -16]] * 3 + [[NAN, INF], [8, -16], [NAN, 1]]], dtype)
    b = rig.tensor([[[0, 16]] * 3 + [[0, 16], [NAN, -INF], [1, NAN]]], dtype)
    a_lse = rig.tensor([[math.log(3), 500, -500, -INF, 2, -INF]])
    b_lse = rig.tensor([[0, 500, -800, -7, -INF, -INF]])
    merged, lse = rig.run(Call(K.merge_attention, a, a_lse, b, b_lse))
    want = [[6, -8], [4, 0], [8, -16], [0, 16], [8, -16], [0, 0]]
    torch.testing.assert_close(merged, rig.tensor([want], dtype))
    want = [math.log(4), 500 + math.log(2), -500, -7, 2, -INF]
    torch.testing.assert_close(lse, rig.tensor([want]))


@each_float
@pytest.mark.parametrize("size", [1, 46, 128, 576])
def test_merge_is_rounded_once(rig, dtype, size):
    a, b = (rig.normal(9, 5, size, dtype=dtype) for _ in "ab")
    lses = rig.normal(2, 9, 5, std=2.0)
    out = rig.output(*a.shape, dtype=dtype)
    merged, lse = rig.run(Call(K.merge_attention, a, lses[0], b, lses[1], out=out))
    terms = lses.double().softmax(0)[..., None] * torch.stack([a, b])
    assert_rounded_once(merged, terms.sum(0), 16 * FP32_EPS * terms.abs().sum(0))
    torch.testing.assert_close(lse, lses.double().logsumexp(0).float(), rtol=0, atol=4e-6)


@each_float
def test_merging_two_halves_gives_the_whole(rig, dtype):
    """A shared prefix and each sequence's own keys. The sink goes with one of them."""
    batch, sinks = draw(rig, [(1, 90), (7, 47), (3, 43), (1, 300)], dtype), rig.normal(4) + 4
    prefix = rig.run(batch.with_keys(slice(40)).paged(rig).call(causal=False, sinks=sinks))
    suffix = rig.run(batch.with_keys(slice(40, None)).paged(rig).call())
    answer = batch.answer(sinks=sinks)
    answer.out_error *= 2  # the halves are rounded too
    answer.assert_matches(*rig.run(Call(K.merge_attention, *prefix, *suffix)))


I32 = torch.int32
GOOD_ATTENTION = dict(query=t(FP16, 5, 4, 8), out=t(FP16, 5, 4, 6), block_table=t(I32, 2, 3))
GOOD_ATTENTION |= dict(key_cache=t(FP16, 7, 3, 2, 8), value_cache=t(FP16, 7, 3, 2, 6))
GOOD_ATTENTION |= dict(seq_lens=t(I32, 2), query_starts=t(I32, 3))
FP8_CACHES = dict(key_cache=t(FN, 7, 3, 2, 8), value_cache=t(FN, 7, 3, 2, 6))
# fmt: off
BAD_ATTENTION = [
    (dict(query=t(FP16, 5, 32)), "query must have shape [tokens, heads, size], got shape [5, 32]"),
    (dict(query=t(FP16, 5, 4, 577)), "query must have a size from 1 to 576, got shape [5, 4, 577]"),
    (dict(query=t(FP16, 5, 3, 8)),
     "key_cache must have a head count that divides query's 3, got shape [7, 3, 2, 8]"),
    (dict(key_cache=t(FP16, 7, 3, 2, 9)),
     "key_cache must have shape [pages, page_size, kv_heads, 8], got shape [7, 3, 2, 9]"),
    (dict(key_cache=t(FP16, 7, 0, 2, 8)),
     "key_cache must have a page_size from 1 to 2147483647, got shape [7, 0, 2, 8]"),
    (dict(key_cache=t(BF16, 7, 3, 2, 8)),
     "key_cache must have the dtype of query (float16), float8_e4m3fn or float8_e4m3fnuz, "
     "got bfloat16"),
    (dict(value_cache=t(FN, 7, 3, 2, 6)),
     "value_cache must have the dtype of key_cache (float16), got float8_e4m3fn"),
    (dict(value_cache=t(FP16, 6, 3, 2, 6)),
     "value_cache must have shape [7, 3, 2, value_size], got shape [6, 3, 2, 6]"),
    (dict(seq_lens=t(I32, 3)), "seq_lens must have shape [2], got shape [3]"),
    (dict(query_starts=t(I32, 2)), "query_starts must have shape [3], got shape [2]"),
    (dict(query_starts=None),
     "block_table must have a row for each of 5 tokens, got shape [2, 3]"),
    (dict(out=t(FP16, 5, 4, 8)), "out must have shape [5, 4, 6], got shape [5, 4, 8]"),
    (dict(sinks=t(FP32, 2)), "sinks must have shape [4], got shape [2]"),
    (dict(k_scale=t(FP32, 1)),
     "k_scale must be None unless the cache is in fp8, got a cache of float16"),
    (dict(FP8_CACHES, v_scale=t(FP32, 4)),
     "v_scale must have one element or shape [2], got shape [4]"),
    (dict(window=0), "window must be from 1 to 2147483647, got 0"),
    (dict(window=4, causal=False), "window must be None unless causal, got 4"),
    (dict(scale=NAN), "scale must be finite, got nan"),
    (dict(softcap=-1.0), "softcap must be finite and not negative, got -1"),
    (dict(max_query_len=-1), "max_query_len must be from 0 to 2147483647, got -1"),
]
GOOD_MERGE = dict.fromkeys(["a", "b", "out"], t(FP16, 5, 4, 8))
GOOD_MERGE |= dict.fromkeys(["a_lse", "b_lse"], t(FP32, 5, 4))
BAD_MERGES = [
    (dict(b=t(FP16, 5, 4, 6)), "b must have shape [5, 4, 8], got shape [5, 4, 6]"),
    (dict(b=t(BF16, 5, 4, 8)), "b must have the dtype of a (float16), got bfloat16"),
    (dict(a_lse=t(FP32, 4, 5)), "a_lse must have shape [5, 4], got shape [4, 5]"),
    (dict(b_lse=t(FP16, 5, 4)), "b_lse must have dtype float32, got float16"),
]
# fmt: on


@pytest.mark.parametrize(("changes", "error"), BAD_ATTENTION, ids=[e for _, e in BAD_ATTENTION])
def test_bad_attention(device, changes, error):
    assert_error(device, K.paged_attention, GOOD_ATTENTION | changes, error)


def test_attention_cannot_overwrite_its_query(device):
    query = GOOD_ATTENTION["query"].make(device)
    error = "out must not overlap query, got tensors that may share memory"
    changes = dict(query=query, out=query[..., :6])
    assert_error(device, K.paged_attention, GOOD_ATTENTION | changes, error)


@pytest.mark.parametrize(("changes", "error"), BAD_MERGES, ids=[e for _, e in BAD_MERGES])
def test_bad_merges(device, changes, error):
    assert_error(device, K.merge_attention, GOOD_MERGE | changes, error)
