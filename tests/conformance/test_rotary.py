"""rotary_embedding, against float64."""

import pytest
import torch

import llm_kernels as K

from .calls import Call, free, in_place
from .cases import FLOATS, INDEX_TYPES, NAN, each, each_float, each_index_type, ladder, sweep
from .compare import FP32_EPS, assert_rounded_once, assert_same_bits
from .layouts import DENSE

CACHE_ROWS = 50

each_pairing = pytest.mark.parametrize("neox", [True, False], ids=["neox", "gptj"])


def assert_rotated(got, before, positions, head_size, cache, neox, offset=0, inverse=False):
    heads = before.numel() // (positions.numel() * head_size)
    got, before = (t.reshape(positions.numel(), heads, head_size) for t in (got, before))
    positions, pairs = positions.flatten().long(), cache.shape[1] // 2
    inside = (positions >= 0) & (positions < len(cache))
    cos, sin = cache[positions[inside]].double()[:, None].chunk(2, dim=-1)
    sin = -sin if inverse else sin
    end = offset + 2 * pairs
    first = slice(offset, offset + pairs) if neox else slice(offset, end, 2)
    second = slice(offset + pairs, end) if neox else slice(offset + 1, end, 2)

    x, y = before[inside][..., first].double(), before[inside][..., second].double()
    for channels, p, q in [(first, x * cos, -y * sin), (second, y * cos, x * sin)]:
        error = 2 * FP32_EPS * (p.abs() + q.abs())  # two products and their sum
        assert_rounded_once(got[inside][..., channels], p + q, error)
    for kept in (~inside, (..., slice(offset)), (..., slice(end, None))):
        assert_same_bits(got[kept], before[kept], "changed outside the rotated channels")


def rotate(rig, positions, query, key, head_size, cache, neox, **options):
    heads = in_place(query), in_place(key)
    call = Call(K.rotary_embedding, free(positions), *heads, head_size, cache, neox, **options)
    results = rig.run(call)
    for got, before in zip(results, call.written(call.args), strict=True):
        assert_rotated(got, before.values, positions, head_size, cache, neox, **options)
    return results


def rotate_random(
    rig, dtype, neox, tokens=(5,), heads=(3, 1), head_size=64, rotated=None, **options
):
    """Each call draws whether heads are flat, the index type, and whether the cache is fp32."""
    positions = rig.integers(0, CACHE_ROWS, *tokens, dtype=rig.random.choice(INDEX_TYPES))
    cache_type = options.pop("cache_type", rig.random.choice((dtype, torch.float32)))
    cache = rig.normal(CACHE_ROWS, rotated or head_size, dtype=cache_type)

    def draw(count):
        shape = rig.random.choice([(count, head_size), (count * head_size,)])
        return None if count is None else rig.normal(*tokens, *shape, dtype=dtype)

    key = None if heads[1] is None else draw(heads[1])
    rotate(rig, positions, draw(heads[0]), key, head_size, cache, neox, **options)


@each_float
@pytest.mark.parametrize(
    ("neox", "options", "want"),
    [
        (True, {}, [-3, -1, 1, 3, 5, 6]),
        (False, {}, [-2, 1, -0.5, 3.5, 5, 6]),
        (True, {"inverse": True}, [3, 3, -1, 1, 5, 6]),
        (True, {"offset": 2}, [1, 2, -5, -1, 3, 5]),
        (False, {"offset": 1, "inverse": True}, [1, 3, -2, 4.5, 0.5, 6]),
    ],
)
def test_literal_values(rig, dtype, neox, options, want):
    cache = rig.tensor([[1, 1, 0, 0], [0, 0.5, 1, 0.5]], dtype)
    head = [1, 2, 3, 4, 5, 6]
    heads = rig.tensor([head, head], dtype)
    positions = rig.tensor([1, 0], torch.int64)
    for got in rotate(rig, positions, heads, heads, 6, cache, neox, **options):
        assert got.tolist() == [want, head]


@each_float
@each_pairing
@each("cache_type", FLOATS)
def test_cache_types(rig, dtype, neox, cache_type):
    for head_size in (6, 128):
        for inverse in (False, True):
            options = {"cache_type": cache_type, "inverse": inverse}
            rotate_random(rig, dtype, neox, head_size=head_size, **options)


@each_float
@each_pairing
@sweep("pair_counts", sorted({*ladder(520, steps=(1, 4, 8)), 2100}), large_above=40)
def test_head_sizes(rig, dtype, neox, pair_counts):
    for pairs in pair_counts:
        rotate_random(rig, dtype, neox, head_size=2 * pairs)


@each_float
@each_pairing
def test_partial_rotation(rig, dtype, neox):
    windows = [(128, 64, 0), (128, 32, 96), (192, 64, 128), (80, 20, 0), (96, 24, 8), (7, 2, 5)]
    windows += [(65, 64, 0), (68, 64, 0), (72, 64, 1), (72, 64, 2), (72, 64, 4), (72, 64, 8)]
    for head_size, rotated, offset in windows:
        rotate_random(rig, dtype, neox, head_size=head_size, rotated=rotated, offset=offset)


@each_float
@each_pairing
def test_many_heads_that_are_not_aligned(rig, dtype, neox):
    for head_size, rotated in [(24, 24), (20, 20), (10, 10), (11, 10)]:
        for heads in [(8, 4), (9, 17), (7, None)]:
            rotate_random(rig, dtype, neox, (2, 3), heads, head_size, rotated)


@each_pairing
@sweep("counts", ladder(130), large_above=9)
def test_head_counts(rig, neox, counts):
    for count in counts:
        for keys in (None, 0, 3, count):
            dtype = rig.random.choice(FLOATS)
            rotate_random(rig, dtype, neox, heads=(count, keys), head_size=128)
    rotate_random(rig, torch.bfloat16, neox, heads=(0, 2))


@each_pairing
@sweep("counts", [*ladder(4100), 70_001], large_above=33)
def test_token_counts(rig, neox, counts):
    for count in counts:
        head_size = 16 if count > 4100 else rig.random.choice((20, 64, 128))
        rotate_random(rig, rig.random.choice(FLOATS), neox, (count,), head_size=head_size)


@pytest.mark.large
@each_pairing
def test_model_shapes(rig, neox):
    for tokens, heads in [(130, (128, 1)), (600, (32, 8)), (1100, (28, 4))]:
        rotate_random(rig, torch.bfloat16, neox, (tokens,), heads, head_size=128)


@each_float
@each_pairing
def test_batches(rig, dtype, neox):
    for tokens in [(1, 1), (1, 7), (7, 1), (3, 5), (2, 17)]:
        rotate_random(rig, dtype, neox, tokens)


@each_pairing
@each_index_type
@pytest.mark.parametrize("head_size", [6, 64])
def test_positions_outside_the_cache(rig, neox, index_type, head_size):
    for rows in (CACHE_ROWS, 1, 0):
        positions = rig.spoil(rig.integers(0, CACHE_ROWS, 60, dtype=index_type), rows)
        positions[0], positions[2] = 0, rows - 1
        query, key = (rig.normal(60, count, head_size, dtype=torch.float16) for count in (2, 1))
        query[1::3, :, ::2] = -0.0
        rotate(rig, positions, query, key, head_size, rig.normal(rows, head_size), neox)


@each_float
@each_pairing
def test_nan_stays_in_its_pair(rig, dtype, neox):
    query, cache = rig.normal(4, 2, 96, dtype=dtype), rig.normal(4, 64, dtype=dtype)
    query[1, 0, 5], query[..., 64:], cache[2, 40] = NAN, NAN, NAN
    (got,) = rotate(rig, rig.tensor([0, 1, 2, 3], torch.int64), query, None, 96, cache, neox)
    assert got[..., :64].isnan().sum(dim=(1, 2)).tolist() == [0, 2, 4, 0]


# For each way of sharing memory: the parent's shape, its positions' shape, and query and key in it.
VIEWS = {
    "tail of each head": ((2, 2, 192), (2,), lambda t: (t[..., 128:], None)),
    "fused qkv": ((5, 512), (5,), lambda t: (t[:, :256], t[:, 256:384])),
    "fused, per head": ((5, 8, 64), (5,), lambda t: (t[:, :4], t[:, 4:6])),
    "interleaved": ((5, 4, 3, 64), (5,), lambda t: (t[:, :, 0], t[:, :, 1])),
    "unlike head strides": ((5, 9, 64), (5,), lambda t: (t[:, 0:6:2], t[:, 6:8])),
    "heads first": ((2, 6, 5, 64), (2, 5), lambda t: t.transpose(1, 2).split([4, 2], dim=2)),
    "part of each batch": ((2, 7, 256), (2, 5), lambda t: (t[:, 1:6, :128], t[:, 1:6, 128:192])),
}


@each_float
@each_pairing
@pytest.mark.parametrize("view", VIEWS)
def test_views_of_one_parent(rig, dtype, neox, view):
    shape, tokens, split = VIEWS[view]
    parent, cache = rig.normal(*shape, dtype=dtype), rig.normal(CACHE_ROWS, 64)
    positions = rig.integers(0, CACHE_ROWS, *tokens, dtype=torch.int64)

    def rotate_views(positions, parent, cache):
        K.rotary_embedding(positions, *split(parent), 64, cache, neox)

    (got,) = rig.run(Call(rotate_views, positions, in_place(parent), cache), [DENSE] * 3)
    for part, before in zip(split(got), split(parent), strict=True):
        if part is not None:
            assert_rotated(part, before, positions, 64, cache, neox)
            part.copy_(before)
    assert_same_bits(got, parent, "changed outside query and key")


@each_float
@each_pairing
@pytest.mark.parametrize(
    ("section", "interleaved", "axes"),
    [
        ([16, 24, 24], False, [0] * 16 + [1] * 24 + [2] * 24),  # Qwen2.5-VL
        ([24, 20, 20], True, [0, 1, 2] * 20 + [0] * 4),  # Qwen3-VL
        ([11, 11, 10], True, [0, 1, 2] * 10 + [0, 1]),  # Qwen3.5
        ([3, 0, 2], False, [0, 0, 0, 2, 2]),
        ([1, 2, 3], False, [0, 1, 1, 2, 2, 2]),
        ([5, 9, 2], False, [0] * 5 + [1] * 9 + [2] * 2),
        ([4, 1, 2], True, [0, 1, 2, 0, 0, 2, 0]),
        ([100, 190, 10], False, [0] * 100 + [1] * 190 + [2] * 10),
    ],
    ids=lambda value: "" if isinstance(value, list) and len(value) > 3 else str(value),
)
def test_mrope(rig, dtype, neox, section, interleaved, axes):
    size = 2 * len(axes) + 16
    for tokens, offset in [((9,), 8), ((2, 3), 8), ((9,), 1)]:
        options = {"offset": offset, "inverse": neox}
        positions = rig.integers(0, CACHE_ROWS, 3, *tokens, dtype=rig.random.choice(INDEX_TYPES))
        positions = positions.clone()
        positions.view(3, -1)[[0, 1, 2], [0, 2, 4]] = rig.tensor(
            [-1, CACHE_ROWS, -5], positions.dtype
        )
        cache = rig.normal(CACHE_ROWS, 2 * len(axes), dtype=rig.random.choice((dtype, FLOATS[2])))
        query, key = (rig.normal(*tokens, heads, size, dtype=dtype) for heads in (3, 1))
        arguments = free(positions), in_place(query), in_place(key), size, cache, neox
        mrope = {"mrope_section": section, "mrope_interleaved": interleaved}
        results = rig.run(Call(K.rotary_embedding, *arguments, **options, **mrope))

        by_column = positions.flatten(1)[axes * 2].T.long()
        own_rows = cache.gather(0, by_column.clamp(0, CACHE_ROWS - 1))
        rows = rig.tensor([-1, 1, -1, 3, -1, 5, 6, 7, 8][: len(own_rows)], torch.int64)
        for got, before in zip(results, (query, key), strict=True):
            assert_rotated(got, before, rows, size, own_rows, neox, **options)


def test_mrope_of_text_alone_is_plain_rotary(rig):
    positions, query = rig.integers(0, CACHE_ROWS, 5), rig.normal(5, 2, 16, dtype=torch.float16)
    arguments = positions, in_place(query), None, 16, rig.normal(CACHE_ROWS, 16)
    (got,) = rig.run(Call(K.rotary_embedding, *arguments, mrope_section=(2, 3, 3)))
    assert_rotated(got, query, positions, 16, arguments[-1], True)
    for options in ({"mrope_section": (4, 4)}, {"mrope_interleaved": True}):
        with pytest.raises(RuntimeError, match="mrope_section must have three entries"):
            rig.run(Call(K.rotary_embedding, *arguments, **options))
