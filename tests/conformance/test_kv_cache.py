"""`write_kv_cache` and `norm_rotary_cache`."""

import pytest
import torch

import llm_kernels as K

from .attention import BF16, FN, FNUZ, FP16, FP32, Batch, assert_error, nans
from .calls import Arg, Call, in_place
from .cases import INF, NAN, each, each_float, each_index_type, every_bit_pattern, hostile_indices
from .compare import FP32_EPS, assert_all, assert_all_same_bits, assert_same_bits, bits
from .good_calls import t
from .layouts import DENSE, PADDED
from .test_huge import carve
from .test_huge import memory as memory

FMAX = {FN: 448, FNUZ: 224}
each_fp8 = each("fp8", FMAX)


def stale_cache(rig, pages, page_size, heads, size, dtype=BF16):
    return rig.normal(pages, page_size, heads, size).to(dtype)


def distinct_slots(rig, tokens, capacity, index_type=torch.int64):
    return rig.tensor(rig.random.sample(range(capacity), tokens), index_type)


def stored(cache, slots, rows):
    """A copy of `cache` with each row in its slot, if that exists."""
    cache, (pages, page_size) = Arg(cache).copy_to(cache.device), cache.shape[:2]
    for slot, row in zip(slots.tolist(), rows, strict=True):
        if 0 <= slot < pages * page_size:
            bits(cache)[slot // page_size, slot % page_size] = bits(row)
    return cache


def write(rig, key, value, caches, slots, **scales):
    return rig.run(Call(K.write_kv_cache, key, value, *map(in_place, caches), slots, **scales))


def check_write(rig, key, value, caches, slots):
    want = stored(caches[0], slots, key), stored(caches[1], slots, value)
    assert_all_same_bits(write(rig, key, value, caches, slots), want)


def codes_of(rig, key, value, fp8, **scales):
    """What a write makes of these rows."""
    caches = [nans(1, *rows.shape, dtype=fp8, device=rig.home) for rows in (key, value)]
    slots = torch.arange(len(key), device=rig.home)
    return [cache[0] for cache in write(rig, key, value, caches, slots, **scales)]


def test_literal_slots(rig):
    key = rig.tensor([1, 2, 3, 4, 5], BF16).view(5, 1, 1)
    caches = [key.new_full((2, 3, 1, 1), 9)] * 2
    keys, values = write(rig, key, -key, caches, rig.tensor([5, -1, 0, 6, 3], torch.int64))
    assert keys.view(2, 3).tolist() == [[3, 9, 9], [5, 9, 1]]
    assert values.view(2, 3).tolist() == [[-3, 9, 9], [-5, 9, -1]]


@each_float
@pytest.mark.parametrize(
    ("page_size", "heads", "size", "value_size"),
    [
        (1, 1, 1, 1),
        (16, 3, 46, 46),
        (5, 8, 64, 64),
        (16, 2, 96, 96),
        (256, 1, 128, 128),
        (3, 2, 192, 128),
        (2, 2, 256, 256),
        (7, 1, 576, 512),
    ],
)
def test_sizes(rig, dtype, page_size, heads, size, value_size):
    pages = 30 // page_size + 2
    key, value = (rig.normal(19, heads, width, dtype=dtype) for width in (size, value_size))
    caches = [stale_cache(rig, pages, page_size, *rows.shape[1:], dtype) for rows in (key, value)]
    check_write(rig, key, value, caches, distinct_slots(rig, 19, pages * page_size))


@pytest.mark.large
def test_many_tokens(rig):
    key, value = rig.normal(2, 2100, 2, 128, dtype=BF16)
    caches = [stale_cache(rig, 140, 16, 2, 128) for _ in "kv"]
    check_write(rig, key, value, caches, rig.spoil(distinct_slots(rig, 2100, 2240), 2240))


@each("dtype", (FP16, BF16))
def test_every_bit_pattern_is_kept(rig, dtype):
    key = every_bit_pattern(dtype).to(rig.home).view(32, 8, 256)
    caches = [key.new_zeros(2, 16, 8, 256)] * 2
    check_write(rig, key, key.flip(0), caches, distinct_slots(rig, 32, 32))


@each_index_type
def test_slots_out_of_range_are_skipped(rig, index_type):
    hostile = hostile_indices(12, index_type)
    key, value = rig.normal(2, len(hostile) + 2, 2, 64, dtype=BF16)
    caches = [stale_cache(rig, 3, 4, 2, 64) for _ in "kv"]
    for slots in ([*hostile, 11, 0], [0, 11, *hostile], [-1, -1, *hostile]):
        check_write(rig, key, value, caches, rig.tensor(slots, index_type))


def test_a_cache_with_no_pages(rig):
    key = rig.normal(2, 2, 8, dtype=BF16)
    check_write(rig, key, key, [key.new_empty(0, 4, 2, 8)] * 2, rig.tensor([0, -1], torch.int32))


@pytest.mark.parametrize("order", ["2PRH", "P2RH", "P2HR", "PHR2", "H2PR"])
def test_engines_layouts(rig, order):
    """Keys and values (2) share a tensor of pages, rows and heads, and come as parts of a qkv."""
    qkv, slots = rig.normal(9, 8, 46, dtype=BF16), distinct_slots(rig, 9, 12)
    before = rig.normal(2, 3, 4, 2, 46, dtype=BF16)
    layout = [*map("2PRH".index, order), 4]
    cache = torch.empty_permuted(before.shape, layout, dtype=BF16, device=rig.device).copy_(before)
    _, key, value = qkv.to(rig.device).split([4, 2, 2], dim=1)
    K.write_kv_cache(key, value, cache[0], cache[1], slots.to(rig.device))
    want = stored(before[0], slots, qkv[:, 4:6]), stored(before[1], slots, qkv[:, 6:])
    assert_same_bits(cache.to(rig.home), torch.stack(want))


@pytest.mark.parametrize("fp8", [None, FN], ids=["bf16", "fp8"])
def test_a_latent_cache_is_written_whole_or_as_its_two_parts(rig, fp8):
    def whole(rows, cache, slots):
        K.write_kv_cache(rows, rows[..., :512], cache, cache[..., :512], slots)

    def parts(rows, cache, slots):
        K.write_kv_cache(
            rows[..., 512:], rows[..., :512], cache[..., 512:], cache[..., :512], slots
        )

    rows, cache = rig.normal(5, 1, 576, dtype=BF16), stale_cache(rig, 3, 4, 1, 576, fp8 or BF16)
    slots = distinct_slots(rig, 5, 12)
    for function, layout in ((whole, PADDED), (whole, DENSE), (parts, DENSE)):
        (got,) = rig.run(Call(function, rows, in_place(cache), slots), [layout] * 3)
        assert_same_bits(got, stored(cache, slots, rows.to(cache.dtype)))


@each_fp8
@each_float
def test_fp8_literal_values(rig, fp8, dtype):
    """A tie goes to the even code, and a value past the format's range saturates."""
    key = rig.tensor([[[0, 3, -17, 19, 1000, -INF, NAN]] * 2], dtype)
    top = FMAX[fp8]
    keys, values = codes_of(rig, key, key, fp8, k_scale=rig.tensor([0.5, 8]))
    assert keys.float().tolist() == [
        [[0, 6, -32, 40, top, -top, top], [0, 0.375, -2, 2.5, 128, -top, top]]
    ]
    assert values.float().tolist() == [[[0, 3, -16, 20, top, -top, top]] * 2]


@each_fp8
@each_float
@pytest.mark.parametrize("size", [46, 128])
def test_fp8_codes_are_the_nearest(rig, fp8, dtype, size):
    key, value = rig.normal(2, 11, 3, size, dtype=dtype)
    scales = dict(k_scale=rig.tensor([0.011, 0.0037, 70.0]), v_scale=rig.tensor([0.023]))
    codes = codes_of(rig, key, value, fp8, **scales)
    for got, rows, scale in zip(codes, (key, value), scales.values(), strict=True):
        exact = (rows.double() / scale.view(-1, 1)).clamp(-FMAX[fp8], FMAX[fp8])
        ends = [(exact * (1 + sign * 2 * FP32_EPS)).float().to(fp8).float() for sign in (-1, 1)]
        got = got.float()
        assert_all((got == ends[0]) | (got == ends[1]), "not the nearest", got=got, exact=exact)


@each_fp8
def test_attention_reads_what_was_written(rig, fp8):
    """Each value is a code times its head's scale, so that the cache loses nothing."""
    scales = dict(k_scale=rig.tensor([0.25, 0.5]), v_scale=rig.tensor([4, 0.125]))
    key, value = (
        (rig.normal(10, 2, 64, std=4.0).to(fp8).float() * scale[:, None]).to(BF16)
        for scale in scales.values()
    )
    query, table = rig.normal(10, 4, 64, dtype=BF16), rig.tensor([[3, 0, 2]], torch.int32)
    slots = rig.tensor([12, 13, 14, 15, 0, 1, 2, 3, 8, 9], torch.int32)
    caches = write(
        rig, key, value, [nans(4, 4, 2, 64, dtype=fp8, device=rig.home)] * 2, slots, **scales
    )
    lengths = table.new_tensor([10]), table.new_tensor([0, 10])
    (out,) = rig.run(Call(K.paged_attention, query, *caches, table, *lengths, **scales))
    Batch([query], [key], [value]).answer().assert_matches(out)


@pytest.mark.huge
@pytest.mark.large
@pytest.mark.parametrize("fused", [False, True], ids=["write", "fused"])
@pytest.mark.parametrize(
    ("dtype", "size"), [(BF16, 128), (FN, 128), (FN, 2)], ids=["bf16", "fp8", "slots"]
)
def test_slots_past_2_to_the_31(rig, memory, dtype, size, fused):
    """With a head size of 2, the slot passes 2^31 as well as the offset."""
    first = 2**31 // 16 // (1 if size == 2 else size) - 1
    caches = list(carve(memory, *[(dtype, first + 3, 16, 1, size)] * 2))
    rows = rig.integers(-8, 9, 2, 4, 1, size).to(BF16)
    before, slots = (
        stale_cache(rig, 3, 16, 1, size, dtype),
        rig.tensor([15, 16, 47, 48], torch.long),
    )
    for cache in caches:
        bits(cache[first:]).copy_(bits(before))
    (key, value), far = rows.to(rig.device), (slots + 16 * first).to(rig.device)
    if fused:
        no_turn = key.new_tensor([[1, 0]])
        K.norm_rotary_cache(far * 0, key.clone(), key, value, no_turn, *caches, far)
    else:
        K.write_kv_cache(key, value, *caches, far)
    for cache, written in zip(caches, rows.to(dtype), strict=True):
        got = Arg(cache[first:]).copy_to(rig.home)
        assert got.float().tolist() == stored(before, slots, written).float().tolist()


def unfused(
    positions,
    query,
    key,
    value,
    cos_sin_cache,
    key_cache,
    value_cache,
    slots,
    q_weight=None,
    k_weight=None,
    eps=1e-6,
    weight_offset=0.0,
    is_neox=True,
    **scales,
):
    if q_weight is not None:
        K.rms_norm(query, q_weight, eps, weight_offset=weight_offset, out=query)
    key = (
        key.clone()
        if k_weight is None
        else K.rms_norm(key, k_weight, eps, weight_offset=weight_offset)
    )
    K.rotary_embedding(positions, query, key, query.shape[-1], cos_sin_cache, is_neox)
    K.write_kv_cache(key, value, key_cache, value_cache, slots, **scales)


def fused_arguments(rig, tokens=9, dtype=BF16, size=64, rotated=None, value_size=None, fp8=None):
    pages, value_size = tokens // 4 + 2, value_size or size
    angles = rig.normal(50, (rotated or size) // 2, std=3.0)
    scales = dict(k_scale=rig.tensor([0.013, 0.004]), v_scale=rig.tensor([0.021])) if fp8 else {}
    return dict(
        positions=rig.integers(0, 50, tokens, dtype=torch.int64),
        query=in_place(rig.normal(tokens, 6, size, dtype=dtype, std=3.0)),
        key=rig.normal(tokens, 2, size, dtype=dtype, std=0.3),
        value=rig.normal(tokens, 2, value_size, dtype=dtype),
        cos_sin_cache=torch.cat([angles.cos(), angles.sin()], 1).to(
            rig.random.choice((dtype, FP32))
        ),
        key_cache=in_place(stale_cache(rig, pages, 4, 2, size, fp8 or dtype)),
        value_cache=in_place(stale_cache(rig, pages, 4, 2, value_size, fp8 or dtype)),
        slots=distinct_slots(rig, tokens, pages * 4),
        q_weight=rig.normal(size, dtype=dtype),
        k_weight=rig.normal(size, dtype=dtype),
        **scales,
    )


def check_fusion(rig, arguments):
    """The rig also sees to it that `key` and `value` are left as they were."""
    steps = Call(unfused, **arguments)
    want = [Arg(result).copy_to(rig.home) for result in steps(steps.tensors(rig.device))]
    assert_all_same_bits(rig.run(Call(K.norm_rotary_cache, **arguments)), want)


@each_float
def test_fused_literal_values(rig, dtype):
    """The weights differ by channel, so that rotating before the norm would show."""
    caches = [in_place(rig.tensor([[[[9] * 4]] * 2], dtype))] * 2
    heads = rig.tensor([[[[3, -3, 3, 3]]], [[[-3, 3, 3, 3]]], [[[5, 6, 7, 8]]]], dtype)
    turns = rig.tensor([[1, 1, 0, 0], [0, -1, 1, 0]])
    one = rig.tensor([1], torch.int64)
    weights = dict(
        q_weight=rig.tensor([4, 8, 12, 16], dtype), k_weight=rig.tensor([8, 4, 4, 0], dtype)
    )
    tensors = one, in_place(heads[0]), heads[1], heads[2], turns, *caches, one
    results = rig.run(Call(K.norm_rotary_cache, *tensors, **weights, eps=7.0))
    want = [-9, 6, 3, -12], [9] * 4 + [-3, -3, -6, 0], [9] * 4 + [5, 6, 7, 8]
    for got, values in zip(results, want, strict=True):
        torch.testing.assert_close(got.flatten(), rig.tensor(values, dtype))


@each_float
@pytest.mark.parametrize("is_neox", [True, False], ids=["neox", "gptj"])
@pytest.mark.parametrize(
    "sizes",
    [
        [(46, 46), (80, 20, 24), (72, 32, 264), (96, 96), (128, 128), (256, 64)],
        pytest.param(
            [(16, 16), (64, 64), (192, 192, 128), (576, 64, 512)], marks=pytest.mark.large
        ),
    ],
    ids=["small", "large"],
)
def test_the_fusion_has_the_bits_of_its_steps(rig, dtype, is_neox, sizes):
    """The sizes are those of a key, of its rotated part and of a value."""
    for each_size in sizes:
        check_fusion(rig, fused_arguments(rig, 5, dtype, *each_size) | dict(is_neox=is_neox))


@pytest.mark.large
@each("dtype", (FP16, BF16))
@pytest.mark.parametrize("is_neox", [True, False], ids=["neox", "gptj"])
def test_the_fusion_of_many_tokens(rig, dtype, is_neox):
    """A GPU then runs its blocks in another order."""
    for sizes in ((128, 128), (72, 32, 64), (256, 256)):
        arguments = fused_arguments(
            rig, 240_000 // sizes[0], dtype, *sizes, fp8=FN if sizes[0] == 72 else None
        )
        check_fusion(rig, arguments | dict(is_neox=is_neox))


@each("weight_type", (BF16, FP32))
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_the_fusion_with_other_weights(rig, weight_type, offset):
    """The channels that are not rotated keep the sign of a weight of zero."""
    weights = {name: rig.normal(64, dtype=weight_type) for name in ("q_weight", "k_weight")}
    weights["q_weight"][-1] = -0.0
    check_fusion(rig, fused_arguments(rig, rotated=32) | weights | dict(weight_offset=offset))


def test_the_fusion_into_a_latent_cache(rig):
    def latent(function):
        return lambda key_cache, value_cache, **others: function(
            key_cache=key_cache, value_cache=key_cache[..., :32], **others
        )

    arguments = fused_arguments(rig, value_size=32) | dict(value_cache=None)
    got, want = (rig.run(Call(latent(f), **arguments)) for f in (K.norm_rotary_cache, unfused))
    assert_all_same_bits(got, want)


@each_fp8
@each_float
def test_the_fusion_into_fp8(rig, fp8, dtype):
    for size in (46, 128):
        check_fusion(rig, fused_arguments(rig, 9, dtype, size, fp8=fp8))


@pytest.mark.parametrize("absent", [["q_weight"], ["k_weight"], ["q_weight", "k_weight"]], ids=str)
def test_no_weight_means_no_norm(rig, absent):
    check_fusion(rig, fused_arguments(rig) | dict.fromkeys(absent) | dict(eps=0.5))


@pytest.mark.parametrize("tokens", [9, pytest.param(1100, marks=pytest.mark.large)])
def test_the_fusion_normalises_rows_whose_squares_leave_fp32(rig, tokens):
    arguments = fused_arguments(rig, tokens) | dict(eps=0.0)
    for heads in (arguments["query"].values, arguments["key"]):
        heads[0] *= 2.0**100
        heads[1] *= 2.0**-100
    check_fusion(rig, arguments)


@each_index_type
def test_the_fusion_with_indices_out_of_range(rig, index_type):
    """A token with no position is still normalised and stored, and one with no slot is rotated."""
    arguments = fused_arguments(rig, 56)
    arguments["positions"] = rig.spoil(arguments["positions"].to(index_type), 50)
    arguments["slots"] = rig.spoil(arguments["slots"].to(index_type), 64).roll(1)
    check_fusion(rig, arguments)


def test_the_fusion_takes_slices_of_one_qkv(rig):
    def sliced(function):
        def layer(qkv, **others):
            query, key, value = qkv.split([6, 2, 2], dim=1)
            function(query=query, key=key, value=value, **others)

        return layer

    arguments = fused_arguments(rig)
    qkv = torch.cat(
        [arguments.pop("query").values, arguments.pop("key"), arguments.pop("value")], 1
    )
    got, want = (
        rig.run(Call(sliced(function), in_place(qkv), **arguments))
        for function in (K.norm_rotary_cache, unfused)
    )
    assert_all_same_bits(got, want)
    assert_same_bits(got[0][:, 6:], qkv[:, 6:])


@pytest.mark.parametrize("fp8", [None, FN], ids=["fp32", "fp8"])
def test_the_same_bits_one_token_at_a_time(rig, pytestconfig, fp8):
    if pytestconfig.getoption("backend") != "cpu":
        pytest.skip("only the CPU's kernels are always batch invariant")
    call = Call(K.norm_rotary_cache, **fused_arguments(rig, 70, FP32, 96, fp8=fp8))
    tensors = call.tensors(rig.device)
    _, named = call.bind(tensors)
    for token in range(70):
        own = ("positions", "query", "key", "value", "slots")
        K.norm_rotary_cache(**named | {name: named[name][token : token + 1] for name in own})
    assert_all_same_bits(call.written(tensors), call(call.tensors(rig.device)))


GOOD_WRITE = dict(key=t(FP16, 1, 2, 8), value=t(FP16, 1, 2, 6), slots=t(torch.int64, 1))
GOOD_WRITE |= dict(key_cache=t(FN, 7, 3, 2, 8), value_cache=t(FN, 7, 3, 2, 6))
GOOD_FUSION = GOOD_WRITE | dict(query=t(FP16, 1, 4, 8), cos_sin_cache=t(FP32, 5, 4))
GOOD_FUSION |= dict(positions=t(torch.int64, 1), q_weight=t(FP16, 8))
# fmt: off
BAD_WRITES = [
    (dict(value=t(FP16, 2, 2, 6)), "value must have shape [1, 2, value_size], got shape [2, 2, 6]"),
    (dict(value=t(BF16, 1, 2, 6)), "value must have the dtype of key (float16), got bfloat16"),
    (dict(key_cache=t(torch.float8_e5m2, 7, 3, 2, 8)),
     "key_cache must have the dtype of key (float16), float8_e4m3fn or float8_e4m3fnuz, "
     "got float8_e5m2"),
    (dict(key_cache=t(FN, 7, 2, 3, 8)),
     "key_cache must have shape [pages, page_size, 2, 8], got shape [7, 2, 3, 8]"),
    (dict(value_cache=t(FN, 6, 3, 2, 6)),
     "value_cache must have shape [7, 3, 2, 6], got shape [6, 3, 2, 6]"),
    (dict(value_cache=t(FNUZ, 7, 3, 2, 6)),
     "value_cache must have the dtype of key_cache (float8_e4m3fn), got float8_e4m3fnuz"),
    (dict(value_cache=t(FN, 7, 3, 2, 6, strides=(0, 12, 6, 1))),
     "value_cache must not overlap itself, got shape [7, 3, 2, 6] with strides [0, 12, 6, 1]"),
    (dict(slots=t(torch.int64, 2)), "slots must have shape [1], got shape [2]"),
    (dict(slots=t(FP32, 1)), "slots must have dtype int32 or int64, got float32"),
    (dict(k_scale=t(FP16, 1)), "k_scale must have dtype float32, got float16"),
    (dict(v_scale=t(FP32, 3)), "v_scale must have one element or shape [2], got shape [3]"),
    (dict(key_cache=t(FP16, 7, 3, 2, 8), value_cache=t(FP16, 7, 3, 2, 6), v_scale=t(FP32, 1)),
     "v_scale must be None unless the cache is in fp8, got a cache of float16"),
]
BAD_FUSIONS = [
    *BAD_WRITES,
    (dict(query=t(BF16, 1, 4, 8)), "query must have the dtype of key (float16), got bfloat16"),
    *((dict(cos_sin_cache=t(FP32, 5, width)),
       f"cos_sin_cache must have an even width of at most 8, got shape [5, {width}]")
      for width in (3, 10)),
    (dict(k_weight=t(FP16, 16)), "k_weight must have shape [8], got shape [16]"),
    (dict(eps=-1.0), "eps must be finite and not negative, got -1"),
]
# fmt: on


@pytest.mark.parametrize(("changes", "error"), BAD_WRITES, ids=[e for _, e in BAD_WRITES])
def test_bad_writes(device, changes, error):
    assert_error(device, K.write_kv_cache, GOOD_WRITE | changes, error)


@pytest.mark.parametrize(("changes", "error"), BAD_FUSIONS, ids=[e for _, e in BAD_FUSIONS])
def test_bad_fusions(device, changes, error):
    """The query is not normalised ahead of a refusal of the caches."""
    assert_error(device, K.norm_rotary_cache, GOOD_FUSION | changes, error)
