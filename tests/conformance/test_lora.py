"""The bgmv and sgmv ops and add_lora, against float64."""

import pytest
import torch

from . import lora
from .cases import (
    FLOATS,
    INF,
    NAN,
    each,
    each_float,
    each_index_type,
    hostile_indices,
    ladder,
    sweep,
)
from .compare import assert_same_bits
from .lora import batch_of, random_batch

each_op = pytest.mark.parametrize(
    "check",
    [lora.check_shrink, lora.check_expand, lora.check_add_lora],
    ids=["shrink", "expand", "add_lora"],
)
each_form = pytest.mark.parametrize("segments", [None, 4], ids=["bgmv", "sgmv"])
# One token count for each likely kernel, from decoding to prefill.
each_regime = sweep("token_counts", [3, 20, 70, 300, 1100], large_above=20)


def half_type(rig):
    """Only 16-bit weights reach tensor cores, so sweeps of thresholds use them."""
    return rig.random.choice((torch.float16, torch.bfloat16))


@each_float
@pytest.mark.parametrize(
    ("indices", "seq_lens"),
    [([1, 1, -1, 0, 2], None), ([1, 0, -1, 1, 0], [2, 0, 1, -3, 1])],
    ids=["bgmv", "sgmv"],
)
def test_literal_values(rig, dtype, indices, seq_lens):
    batch = batch_of(rig, 5, 2, indices, seq_lens)
    x = rig.tensor([[1, 2, 3], [0, 1, 0], [7, 7, 7], [2, 0, -2], [7, 7, 7]], dtype)
    a = rig.tensor([[[1, 0, 0], [0, 0, 2]], [[1, 1, 1], [0, -2, 0]]], dtype)
    b = rig.tensor([[[1, 0], [1, 1]], [[2, 0], [0, 3]]], dtype)
    base = rig.tensor([[10] * 4] * 5, dtype)
    untouched = [10, 10, 10, 10]
    added = [[10, 16, 4, 10], [10, 11, 7, 10], untouched, [10, 11, 9, 10], untouched]
    written = [[10, 6, -6, 10], [10, 1, -3, 10], untouched, [10, 1, -1, 10], untouched]

    for low_rank_type in (torch.float32, dtype):
        low_rank = lora.shrink(rig, batch, x, a, low_rank_type, 0.5)
        assert low_rank.tolist() == [[3, -2], [0.5, -1], [0, 0], [1, -2], [0, 0]]
        assert lora.expand(rig, batch, low_rank, b, base, 1).tolist() == added
        assert lora.expand(rig, batch, low_rank, b, base, 1, False).tolist() == written
    assert lora.add_lora(rig, batch, x, a, b, base, 0.5, 1).tolist() == added
    rows = [b[:, :1], b[:, 1:]]
    assert lora.add_lora(rig, batch, x, [a, a], rows, base, 0.5, 1).tolist() == added


@each_op
@each_form
@sweep("counts", ladder(9000), large_above=33)
def test_token_counts(rig, check, segments, counts):
    for tokens in counts:
        batch = random_batch(rig, tokens, 4, segments)
        check(rig, batch, half_type(rig), rig.random.choice((8, 16, 32)), 136)


@each_op
@each_form
@sweep("token_counts", [5, 40, 300], large_above=5)
def test_ranks(rig, check, segments, token_counts):
    for tokens in token_counts:
        batch = random_batch(rig, tokens, 2, segments)
        for rank in ladder(512, steps=(1, 8)):
            check(rig, batch, half_type(rig), rank, 72)


@each_op
@each_form
@sweep("widths", sorted({*ladder(18_944, steps=(8,)), *ladder(1030), 2880}), large_above=72)
def test_widths(rig, check, segments, widths):
    for width in widths:
        for tokens in (3, 35):
            batch = random_batch(rig, tokens, 2, segments)
            check(rig, batch, half_type(rig), rig.random.choice((8, 16)), width)


@each_op
@each_form
@each_float
@each_regime
def test_dtypes_on_ragged_shapes(rig, check, segments, dtype, token_counts):
    for tokens in token_counts:
        batch = random_batch(rig, tokens, 3, segments)
        for rank, width in [(1, 1), (3, 257), (16, 520), (64, 7), (130, 200), (40, 264), (136, 8)]:
            check(rig, batch, dtype, rank, width)


@pytest.mark.large
@each_op
@each_form
def test_model_shapes(rig, check, segments):
    shapes = [(1, 64, 4096), (32, 16, 3584), (16, 512, 1536), (256, 64, 4096), (1030, 128, 1536)]
    shapes += [(1030, 512, 200)]
    for tokens, rank, width in [*shapes, (130, 16, 18_944), (4100, 16, 1024), (70_001, 8, 16)]:
        check(rig, random_batch(rig, tokens, 4, segments), torch.bfloat16, rank, width)


@pytest.mark.large
@each_form
@pytest.mark.parametrize(
    ("tokens", "rank"),
    [(2500, 8), (520, 24), (3900, 24), (1900, 56), (2500, 56), (600, 136), (2600, 136)],
)
def test_long_rows_at_each_load(rig, segments, tokens, rank):
    """A GPU's tile and split follow from its load. Each gets a ragged run of columns."""
    lora.check_shrink(rig, random_batch(rig, tokens, 3, segments), half_type(rig), rank, 1320)


@pytest.mark.large
@each_form
@pytest.mark.parametrize("rank", [24, 40, 72])
def test_an_expand_of_several_waves(rig, segments, rank):
    """The tallest tiles, with a ragged last run of columns and of ranks."""
    lora.check_expand(rig, random_batch(rig, 2100, 3, segments), half_type(rig), rank, 4616)


@each_op
@sweep("counts", [1, 2, 8, 31, 32, 33, 65, 128, 255, 256, 257, 1024, 1100], large_above=33)
def test_adapter_counts(rig, check, counts):
    for adapters in counts:
        for tokens, segments in [(9, None), (min(20 * adapters, 1500), None), (100, 12)]:
            check(rig, random_batch(rig, tokens, adapters, segments), half_type(rig), 8, 64)


@each_op
@sweep("token_counts", [30, 33, 200, 1024, 1100, 4100], large_above=200)
@pytest.mark.parametrize(
    "adapters", [65, 256, 1000, pytest.param(100_000, marks=pytest.mark.large)]
)
def test_many_loaded_adapters(rig, check, adapters, token_counts):
    """Few or many are in use, some of them alike in their low bits, by token or by segment."""
    few = [-1, adapters, 0, 16 % adapters, 256 % adapters, 65_536 % adapters, adapters - 1]
    for tokens in token_counts:
        lengths = lora.uneven_lengths(rig, tokens, 130)
        for batch in (
            batch_of(rig, tokens, adapters, rig.random.choices(few, k=tokens)),
            batch_of(rig, tokens, adapters, [adapters - 1] * tokens),
            batch_of(rig, tokens, adapters, rig.random.choices(range(adapters), k=130), lengths),
            random_batch(rig, tokens, adapters),
        ):
            check(rig, batch, half_type(rig), *((8, 8) if adapters > 1000 else (40, 64)))


@pytest.mark.large
@each_op
@pytest.mark.parametrize(("rank", "width"), [(16, 1032), (64, 1032), (72, 520), (17, 1027)])
def test_tall_tiles_of_few_among_many_adapters(rig, check, rank, width):
    indices = rig.random.choices([-1, 0, 7, 255, 299], k=2500)
    check(rig, batch_of(rig, 2500, 300, indices), half_type(rig), rank, width)


@each_op
@each_form
@sweep("token_counts", [70, 300, 2100], large_above=70)
def test_unaligned_rows(rig, check, segments, token_counts):
    """Rows start at every place within 16 bytes, and end at every place too."""
    for tokens in token_counts:
        batch, width = random_batch(rig, tokens, 3, segments), 264 if tokens < 100 else 1096
        for step, rank in enumerate([7, 16, 17, 33, 100, 64, 129, 511]):
            check(rig, batch, half_type(rig), rank, width + step)


@each_op
@sweep("counts", [0, *ladder(3000)], large_above=33)
def test_segment_counts(rig, check, counts):
    for segments in counts:
        for tokens in (12, 3 * segments + 40, min(20 * segments + 1, 9000)):
            check(rig, random_batch(rig, tokens, 5, segments), half_type(rig), 16, 64)


@each_op
@each_regime
def test_segment_lengths(rig, check, token_counts):
    for tokens in token_counts:
        for lengths in (
            [1] * tokens,
            [tokens],
            [0, 0, tokens, 0],
            [1, tokens - 2, 1],
            [tokens // 2],
            [16] * (tokens // 16),
            [15, 17, 1, 31, 33, 64, 63, 65, 128, 129, 127, 256],
        ):
            indices = [index % 3 for index in range(len(lengths))]
            check(rig, batch_of(rig, tokens, 3, indices, lengths), half_type(rig))


@each_op
@sweep("token_counts", [7, 32, 100, 600, 2100, 9000], large_above=32)
def test_adapter_distributions(rig, check, token_counts):
    for tokens in token_counts:
        for indices in (
            [5] * tokens,
            [-1] * tokens,
            [-1] * (tokens - 1) + [7],
            [row % 8 for row in range(tokens)],
            [7 - row * 8 // tokens for row in range(tokens)],
            [min(int(rig.random.expovariate(1.5)), 7) for _ in range(tokens)],
        ):
            check(rig, batch_of(rig, tokens, 8, indices), half_type(rig), 16, 64)


@each_op
@each_index_type
@each_regime
def test_hostile_indices(rig, check, index_type, token_counts):
    for tokens in token_counts:
        for adapters in (0, 1, 3):
            hostile = hostile_indices(adapters, index_type)
            indices = [index for bad in hostile for index in (bad, adapters - 1)]
            per_token = [indices[(row + tokens) % len(indices)] for row in range(tokens)]
            lengths = lora.uneven_lengths(rig, tokens, len(indices))
            for route in [(per_token, None), (indices, lengths)]:
                check(rig, batch_of(rig, tokens, adapters, *route, index_type), half_type(rig))


@each_op
@each_index_type
@each_regime
def test_hostile_segment_lengths(rig, check, index_type, token_counts):
    most, least = torch.iinfo(index_type).max, torch.iinfo(index_type).min
    cases = [[-1, 2, least, 1], [1, most, most, 3], [most] * 40, [least, least, 2], [2**30] * 260]
    cases += [[0] * 200 + [1, most // 2 + 1, most // 2 + 1, most, 2]]
    if index_type == torch.int64:
        cases += [[2**32, 1], [2**32 + 1, 1], [1 - 2**32, 2], [1, 2**31, 1]]
    for tokens in token_counts:
        for lengths in [*cases, [tokens - 1, 2, 1]]:
            indices = [index % 3 for index in range(len(lengths))]
            check(rig, batch_of(rig, tokens, 3, indices, lengths, index_type), half_type(rig))


@each_form
@each_regime
@pytest.mark.parametrize("value", [NAN, INF])
def test_a_bad_row_or_adapter_spoils_only_its_own_results(rig, segments, token_counts, value):
    for tokens in token_counts:
        for rank, width in [(16, 128), (24, 72), (5, 43)]:
            batch, dtype = random_batch(rig, tokens, 3, segments), half_type(rig)
            x, low_rank, base = (rig.normal(tokens, n, dtype=dtype) for n in (width, rank, width))
            a, b = (rig.normal(3, *shape, dtype=dtype) for shape in [(rank, width), (width, rank)])
            x[1, 0], low_rank[1, 0], a[1, 1, 0], b[1, 1, 0] = value, value, NAN, NAN
            lora.shrink(rig, batch, x, a)
            lora.expand(rig, batch, low_rank, b, base)
            lora.add_lora(rig, batch, x.nan_to_num(NAN, NAN), a, b, base)


@each_form
@sweep("token_counts", [3, 40, 300, 1100], large_above=40)
@pytest.mark.parametrize("rank", [5, 16, 64, 104, 136, 512])
def test_low_rank_rows_outside_the_range_of_fp16(rig, segments, token_counts, rank):
    """Each adapter's weights bring its rows back into range, and one has rows of every size."""
    sizes = rig.tensor([1e7, 1e-7, 1.0, 1e-9])
    for tokens in token_counts:
        for width, accumulate in [(520, True), (520, False), (515, True)]:
            batch = random_batch(rig, tokens, 4, segments)
            b = (
                rig.normal(4, width, rank).clamp(-2, 2)
                * rig.tensor([1e-5, 3e4, 1, 3e4])[:, None, None]
            )
            low_rank = rig.normal(tokens, rank) * sizes[batch.rows, None]
            plain = low_rank.clone()
            for row, factor in enumerate([1e-30, 1e-3, 1e3, 1e20]):
                low_rank[2 + 3 * row :: 16] *= factor
            low_rank[1::16, -1] = rig.tensor([3e5, NAN, INF] * tokens)[: len(low_rank[1::16])]
            base = lora.draw_base(rig, batch, width, torch.float16) / 64
            got, want = (
                lora.expand(rig, batch, rows, b.half(), base, 0, accumulate)
                for rows in (low_rank, plain)
            )
            same = (low_rank == plain).all(1)
            assert_same_bits(got[same], want[same], "a row changed its neighbour")


@each_form
def test_large_low_rank_values_beside_an_infinity(rig, segments):
    """Were they rounded to infinities of both signs, the sum would be NaN."""
    batch = random_batch(rig, 40, 1, segments)
    low_rank = rig.tensor([1e7, -1e7, INF, 0] * 4).expand(40, 16)
    b, base = (rig.tensor(1, torch.float16).expand(*shape) for shape in [(1, 64, 16), (40, 64)])
    assert lora.expand(rig, batch, low_rank, b, base)[~batch.idle].eq(INF).all()


@each_form
@each_regime
@pytest.mark.parametrize(
    ("x", "a", "b", "want"), [(40, 0.5, 2**-12, 320), (2**-20, 2**-20, 2**15, 2**-9)]
)
def test_add_lora_of_a_low_rank_row_outside_fp16(rig, segments, token_counts, x, a, b, want):
    def full(value, *shape):
        return rig.tensor(value, torch.float16).expand(shape)

    for tokens in token_counts:
        batch = random_batch(rig, tokens, 1, segments)
        operands = full(x, tokens, 4096), full(a, 1, 16, 4096), full(b, 1, 1024, 16)
        got = lora.add_lora(rig, batch, *operands, full(0, tokens, 1024))
        assert got[~batch.idle].eq(want).all()


@each_form
@each_regime
def test_column_offsets(rig, segments, token_counts):
    for tokens in token_counts:
        batch, dtype = random_batch(rig, tokens, 3, segments), half_type(rig)
        low_rank, b = rig.normal(tokens, 16), lora.draw_weights(rig, batch, 64, 16, dtype)
        for offset in (1, 2, 4, 7, 64):
            lora.expand(rig, batch, low_rank, b, lora.draw_base(rig, batch, 128, dtype), offset)
            lora.check_pairs(rig, batch, dtype, 64, [(16, 64 - offset % 8), (16, 64)], offset)


@each_form
@each("dtype", FLOATS[1:])
@each_regime
def test_lists_of_pairs(rig, segments, dtype, token_counts):
    lists = [[(16, 256), (16, 64), (16, 64)], [(8, 136), (128, 8), (32, 264)], [(64, 0), (8, 8)]]
    for tokens in token_counts:
        batch = random_batch(rig, tokens, 3, segments)
        for shapes in lists:
            lora.check_pairs(rig, batch, dtype, 264, shapes)
        for count in range(2, 8):
            ranks = rig.random.choices((1, 5, 8, 16, 24, 64) if count % 2 else (8, 32), k=count)
            widths = rig.random.choices((1, 33, 64, 72) if count % 2 else (64, 72), k=count)
            lora.check_pairs(rig, batch, dtype, 72, list(zip(ranks, widths, strict=True)))


@each_op
@each_form
def test_no_columns(rig, check, segments):
    check(rig, random_batch(rig, 5, 2, segments), torch.bfloat16, 8, 0)
