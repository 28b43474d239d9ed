"""Sampling, against the contract worked out in plain Python.

Where the reference is what some backends run, `draw` tests it beside the backend.
"""

import functools
import itertools
import math
from contextlib import nullcontext

import pytest
import torch
from torch import bfloat16, float16, float32, int32, int64

import llm_kernels as K
from kernels_common._philox import philox

from .calls import Call, use_reference
from .cases import FLOATS, INF, NAN
from .compare import assert_all_same_bits
from .drop_in import assert_one_graph_serves, assert_refused

PROCESSED = dict(return_logprobs=True, logprobs_mode="processed")
# The outputs that Random123 publishes for Philox4x32-10, each after its counter and key.
KNOWN_WORDS = [
    "0 0 0 0  0 0  6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff " * 6 + "408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1",
]


@pytest.fixture(params=["backend", "reference"])
def draw(request, rig):
    """Draws from one row, once for each seed. A setting in a list goes in a tensor."""
    on_backend = request.param == "backend"
    device = rig.device if on_backend else rig.home

    def draw(row, count=200, dtype=float32, **options):
        for name, value in options.items():
            if isinstance(value, list):
                options[name] = torch.tensor(value).to(device).expand(count)
        logits = torch.as_tensor(row, dtype=dtype).to(device).expand(count, -1)
        options = dict(seeds=torch.arange(count).to(device)) | PROCESSED | options
        with nullcontext() if on_backend else use_reference():
            return [result.cpu() for result in K.sample(logits, **options)]

    return draw


def exact(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The probability of each token that is kept, by its id."""
    ranked = sorted((i for i, x in enumerate(row) if x > -INF), key=lambda i: -row[i])
    ranked = ranked[:top_k] if top_k > 0 else ranked
    weights = [math.exp((row[i] - row[ranked[0]]) / temperature) for i in ranked]
    kept, ahead, wanted = {}, 0.0, top_p * sum(weights)
    for token, weight in zip(ranked, weights, strict=True):
        if (ahead < wanted or not kept or top_p == 1) and weight >= min_p:
            kept[token] = weight
        ahead += weight
    total = sum(kept.values())
    return {token: weight / total for token, weight in kept.items()}


def assert_drawn_from(result, chances, every=True, slack=0.0):
    """A processed log-probability gives away the mass of all that was kept, drawn or not."""
    ids, logprobs = result
    seen = set(ids.tolist())
    assert seen == set(chances) if every else seen <= set(chances)
    want = torch.tensor([math.log(chances[token]) for token in ids.tolist()])
    torch.testing.assert_close(logprobs, want, rtol=0, atol=1e-5 + slack)


def evenly(*ids):
    return dict.fromkeys(ids, 1 / len(ids))


def logs(*weights):
    return [math.log(weight) for weight in weights]


@pytest.mark.parametrize("line", KNOWN_WORDS)
def test_philox(line):
    words = [torch.tensor(int(word, 16)) for word in line.split()]
    assert list(philox(words[:4], words[4:6])) == words[6:]


@pytest.mark.parametrize(
    ("seed", "offset"), [(0, 0), (1, 2**32), (-(2**63), 2**63 - 1), (0x123456789ABCDEF, -2)]
)
def test_the_draw_is_the_one_that_kernels_are_promised(rig, draw, seed, offset):
    row, steps = rig.normal(203, std=0.5).cpu(), torch.arange(51)
    words = [torch.tensor(n >> shift & 0xFFFFFFFF) for n in (offset, seed) for shift in (0, 32)]
    bits = torch.stack(philox((*words[:2], steps, 0 * steps), words[2:]), 1).flatten()[:203]
    waits = -torch.log1p(-((bits >> 1).double() + 0.5) / 2**31)
    for temperature in (0.3, 1.0, 5.0):
        ids, _ = draw(row, 1, seeds=[seed], offsets=[offset], temperature=temperature)
        assert ids.item() == (row.double() / temperature - waits.log()).argmax()


@pytest.mark.parametrize(
    ("row", "settings", "kept"),
    [
        ([1, 3, 3, 2, 3, 3], dict(top_k=3), (1, 2, 4)),
        ([-0.0, 0.0, -0.0, 0.0], dict(top_k=3), (0, 1, 2)),
        ([5] * 4, dict(top_p=0.5), (0, 1)),
        ([5] * 4, dict(top_p=0.501), (0, 1, 2)),
        ([5] * 10, dict(top_p=0.1), (0,)),  # in fp32, 0.1 is a little more than a tenth
        ([5] * 200, dict(top_k=8, top_p=0.5), (0, 1, 2, 3)),
        ([5] * 200, dict(top_k=3, top_p=1 - 2**-24), (0, 1, 2)),
        ([0] * 63 + [1] * 3 + [0] * 70 + [1] * 3, dict(top_k=4), (63, 64, 65, 136)),
        ([1, 3, 3], dict(top_p=0.0), (1,)),
        ([1, 3, 3], dict(temperature=0.0), (1,)),
        ([1, 3, 3], dict(temperature=1e-30), (1, 2)),
        ([1, 3, 3], dict(min_p=1.0), (1, 2)),
        ([1, 3, -INF, 2], dict(temperature=3e38), (0, 1, 3)),
        ([7], dict(top_k=5, top_p=0.5, min_p=0.5), (0,)),
        *(([2] * 3, dict(top_k=k), (0, 1, 2)) for k in (0, -1, 3, 4, 2**32 + 1, -(2**63))),
        ([NAN, -INF, -9, -NAN, -9], {}, (2, 4)),
        ([NAN, -INF, -9, NAN, -9], dict(top_k=4, top_p=0.99), (2, 4)),
        ([NAN, -INF, -9, NAN, -9], dict(temperature=0.0), (2,)),
        ([-INF] * 500 + [4, 4], dict(top_k=3), (500, 501)),
        ([60000, INF, NAN, INF, INF], {}, (1, 3, 4)),
        ([60000, INF, NAN, INF, INF], dict(top_k=2, temperature=3e38), (1, 3)),
        ([60000, INF, NAN, INF, INF], dict(top_p=0.3, min_p=0.5), (1,)),
    ],
)
def test_ties_and_edges(draw, row, settings, kept):
    for dtype in FLOATS:
        assert_drawn_from(draw(row, 60, dtype, **settings), evenly(*kept))
    per_row = {name: [value] for name, value in settings.items()}
    assert_drawn_from(draw(row, 60, **per_row), evenly(*kept))


def test_the_ends_of_fp32(draw):
    assert_drawn_from(draw([-3e38, 3e38, 3e38, 0], temperature=1e-3, top_p=0.9), evenly(1, 2))
    assert_drawn_from(draw([-3e38, -INF, -3e38], top_k=2), evenly(0, 2))
    assert_drawn_from(draw([1, 1 + 2**-23, 1, 1 - 2**-24], top_k=2), evenly(0, 1))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        (dict(top_p=0.75), (4, 3, 2)),
        (dict(top_p=0.75, top_k=3), (4, 3)),  # 7 / 9 of what top-k kept
        (dict(top_p=0.75, temperature=0.5), (16, 9)),
        (dict(top_p=0.75, min_p=0.4), (4, 3, 2)),  # min-p first would leave two
        (dict(min_p=0.4), (4, 3, 2)),
        (dict(min_p=0.4, temperature=0.5), (16, 9)),
    ],
)
def test_the_order_of_the_steps(draw, settings, weights):
    chances = {token: w / sum(weights) for token, w in zip((2, 0, 3), weights, strict=False)}
    assert_drawn_from(draw(logs(3, 1, 4, 2), **settings), chances)


@pytest.mark.parametrize(
    ("name", "values", "kept"),
    [
        ("temperature", (NAN, -1.0, -INF, -0.0, 1e-45), evenly(1)),
        ("temperature", (INF,), evenly(0, 1, 2)),
        ("top_p", (-1.0, -INF, 1e-45), evenly(1)),
        ("top_p", (NAN, 2.0, INF), {0: 0.2, 1: 0.4, 2: 0.4}),
        ("min_p", (2.0, INF), evenly(1, 2)),
        ("min_p", (NAN, -1.0, -INF, 1e-45), {0: 0.2, 1: 0.4, 2: 0.4}),
    ],
)
def test_a_rows_setting_out_of_range(draw, name, values, kept):
    for value in values:
        assert_drawn_from(draw([*logs(1, 2, 2), -INF, NAN], **{name: [value]}), kept)


@pytest.mark.parametrize("mode", ["raw", "scaled", "processed"])
def test_nothing_to_draw(draw, mode):
    for row in ([-INF] * 70, [NAN] * 3, [-INF, NAN]):
        for settings in ({}, dict(temperature=0.0), dict(top_k=2, top_p=0.5, min_p=0.1)):
            ids, logprobs = draw(row, 4, logprobs_mode=mode, **settings)
            assert (ids.tolist(), logprobs.tolist()) == ([0] * 4, [-INF] * 4)


def test_a_one_hot_row_with_no_limits(draw):
    row = torch.full((32_000,), -INF).index_fill_(0, torch.tensor(31_999), 0)
    assert_drawn_from(draw(row, 3, top_k=2**30, top_p=1.0), {31_999: 1})
    assert_drawn_from(draw(row, 3, top_k=[2**30], top_p=[1.0]), {31_999: 1})


@pytest.mark.parametrize(
    ("mode", "temperature", "divisor"), [("raw", 0.6, 1), ("scaled", 0.6, 0.6), ("scaled", 0.0, 1)]
)
def test_logprobs_ignore_the_filters(rig, draw, mode, temperature, divisor):
    row = [NAN, *rig.normal(1000, std=3.0).tolist()]
    settings = dict(temperature=temperature, top_k=20, top_p=0.9, min_p=0.01)
    result = draw(row, 20, logprobs_mode=mode, **settings)
    assert_drawn_from(result, exact(row, divisor), every=False)
    assert torch.equal(result[0], draw(row, 20, **settings)[0])


@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        *itertools.product((63, 65, 4099), FLOATS),
        pytest.param(70_001, bfloat16, marks=pytest.mark.large),
    ],
)
def test_random_rows(rig, draw, dtype, width):
    """In 16 bits, most cuts fall among ties."""
    for std, settings in [
        (0.01, dict(top_k=width // 2)),
        (1, dict(top_k=width // 64 + 1, top_p=0.6)),
        (3, dict(top_k=width // 64, min_p=0.03)),
        (3, dict(top_p=0.9, temperature=0.7)),
        (0.5, dict(top_p=0.3, temperature=2.0)),
        (40, dict(top_k=50, temperature=30.0)),
    ]:
        row = rig.normal(width, dtype=dtype, std=std)
        chances = exact(row.tolist(), **settings)
        # Among so many tokens, rounding may move top-p's cut by one.
        slack = min(chances.values()) if "top_p" in settings and len(chances) > 5000 else 0
        assert_drawn_from(draw(row, 2, dtype, **settings), chances, every=False, slack=slack)


def shaped_row(rig, shape, width):
    """Rows on which the maxima of a kernel's chunks say much, little or nothing."""
    noise, ids = rig.normal(width).cpu(), torch.arange(width)
    return {
        "peaked": noise * 3,
        "flat": noise / 10 - 50,
        "ties": noise.sign(),
        "rising": ids * (12 / width),
        "neighbours": torch.where((ids >= 70) & (ids < 80), noise / 2 + 14, noise),
        "masked": torch.where(ids % 97 == 96, noise, torch.where(ids % 2 == 0, -INF, NAN)),
    }[shape]


@pytest.mark.parametrize("shape", ["peaked", "flat", "ties", "rising", "neighbours", "masked"])
@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (9000, bfloat16),
        (4501, float32),
        pytest.param(140_008, float16, marks=pytest.mark.large),
    ],
)
def test_rows_of_any_shape_draw_as_the_reference(rig, shape, width, dtype):
    """Few or thousands of tokens are kept. A kernel need find top-p's cut only for a logprob."""
    settings = [  # top_k, top_p, min_p
        *((k, 1.0, 0.0) for k in (0, 2, 60, 300, width - 9)),
        *((0, p, 0.0) for p in (0.003, 0.1, 0.7, 0.97)),
        *((k, 0.6, 0.3) for k in (0, 40, 3001)),
        (0, 1.0, 0.02),
    ]
    top_k, top_p, min_p = map(rig.tensor, zip(*settings, strict=True), (int32, float32, float32))
    logits = shaped_row(rig, shape, width).to(rig.home, dtype).expand(len(settings), -1)
    seeds = rig.integers(0, 2**62, len(settings), dtype=int64)
    options = dict(seeds=seeds, temperature=0.8, top_k=top_k, top_p=top_p, min_p=min_p)
    call = Call(K.sample, logits, **options, **PROCESSED)
    (ids, logprobs), (want_ids, want_logprobs) = rig.run(call), rig.reference(call)
    assert ids.tolist() == want_ids.tolist()
    assert rig.run(Call(K.sample, logits, **options))[0].tolist() == want_ids.tolist()
    # Among so many tokens, rounding may move top-p's cut by one.
    slack = torch.where((top_p < 1) & (want_logprobs < -8), want_logprobs.exp(), 0)
    assert ((logprobs - want_logprobs).abs() <= 1e-5 + slack).all()


@pytest.mark.large
@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_a_wide_row_has_the_same_bits_alone_and_among_more_rows_than_sms(rig, mode):
    rows, width = 200, 40_000
    padded = rig.normal(1, width + 1, dtype=bfloat16, std=2.0).to(rig.device)
    tensors = dict(
        seeds=torch.arange(rows),
        top_k=torch.tensor([0, 0, 50, 9000]).repeat(rows // 4),
        top_p=torch.tensor([1.0, 0.9, 0.2, 0.99, 0.5]).repeat(rows // 5),
    )

    def run(row, count):
        options = {name: tensor[:count].to(rig.device) for name, tensor in tensors.items()}
        return K.sample(row.expand(count, -1), return_logprobs=True, logprobs_mode=mode, **options)

    whole = run(padded[:, 1:].clone(), rows)
    for count in (1, 20):
        assert_all_same_bits(run(padded[:, 1:], count), [result[:count] for result in whole])


@pytest.mark.large
def test_the_widest_row(rig):
    logits = torch.zeros(2, 2**20, dtype=bfloat16, device=rig.home)
    logits[0, -1] = 40
    ids, logprobs = rig.run(
        Call(K.sample, logits, seeds=rig.tensor([1, 2], int64), top_p=0.5, **PROCESSED)
    )
    assert ids[0] == 2**20 - 1
    assert 0 <= ids[1] < 2**19
    assert logprobs.tolist() == pytest.approx([0, -19 * math.log(2)], abs=2e-6)


def p_value(counts, chances):
    """Of Pearson's chi-square test."""
    expected = chances * counts.sum()
    assert expected.min() > 5
    statistic = ((counts - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2).item()


@pytest.mark.large
@pytest.mark.parametrize("varied", ["seeds", "offsets"])
@pytest.mark.parametrize(
    "settings", [{}, dict(top_k=30, top_p=0.9), dict(min_p=0.1)], ids=["all", "k-p", "min-p"]
)
def test_frequencies(rig, varied, settings):
    """The counts refute a temperature that is a fifth off. Successive draws are unrelated."""
    count, row = 20_000, torch.linspace(-1.5, 1.5, 70)[torch.arange(70) * 29 % 70]
    steps = torch.arange(count).to(rig.device)
    keys = dict(seeds=steps * 0 + 7, offsets=steps * 0) | {varied: steps}
    ids = K.sample(row.to(rig.device).expand(count, -1), temperature=0.8, **keys, **settings).cpu()
    chances = exact(row.tolist(), 0.8, **settings)
    kept, right = list(chances), torch.tensor(list(chances.values()), dtype=torch.float64)
    counts = ids.bincount(minlength=70)[kept]
    assert counts.sum() == count
    assert p_value(counts, right) > 1e-3
    assert p_value(counts, (row[kept].double() / 0.64).softmax(0)) < 1e-6

    classes = right.new_zeros(3).index_add_(0, torch.tensor(kept) % 3, right)
    pairs = (ids[::2] % 3 * 3 + ids[1::2] % 3).bincount(minlength=9)
    assert p_value(pairs, classes.outer(classes).flatten()) > 1e-3


@pytest.mark.large
def test_the_tail_of_a_wide_row_is_drawn_as_often_as_it_should_be(rig):
    """Each token of the tail has a chance of 2e-6, which coarse noise would not resolve."""
    count, row = 1000, torch.zeros(2**17).index_fill_(0, torch.tensor(5), math.log(3 * 2**17))
    logits = row.to(rig.device).expand(count, -1)
    ids = K.sample(logits, seeds=torch.arange(count).to(rig.device)).cpu()
    counts = torch.where(ids == 5, 8, ids // 2**14).bincount()
    assert p_value(counts, torch.tensor([1 / 32] * 8 + [3 / 4], dtype=torch.float64)) > 1e-3


@pytest.mark.parametrize(
    ("rows", "width"), [(24, 3001), pytest.param(150, 6000, marks=pytest.mark.large)]
)
@pytest.mark.parametrize("serve", [nullcontext, use_reference], ids=["backend", "reference"])
def test_a_row_depends_on_neither_its_batch_nor_the_threads(rig, request, serve, rows, width):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    device = rig.device if serve is nullcontext else rig.home
    tensors = dict(
        logits=rig.normal(rows, width, dtype=bfloat16, std=2.0),
        seeds=rig.integers(0, 2**62, rows, dtype=int64),
        offsets=rig.integers(0, 9999, rows, dtype=int64),
        temperature=rig.integers(0, 5, rows) / 3,
        top_k=rig.integers(-200, 200, rows),
        top_p=rig.integers(5, 12, rows) / 10,
        min_p=rig.integers(0, 2, rows) / 50,
    )

    def run(chosen, threads):
        torch.set_num_threads(threads)
        with serve():
            return K.sample(**{k: v[chosen].to(device) for k, v in tensors.items()}, **PROCESSED)

    whole = run(slice(None), 1)
    for chosen in ([0], [rows - 1], [7, 2, 7], list(range(rows))[::-1]):
        assert_all_same_bits(run(chosen, 3), [result[chosen] for result in whole])


def test_the_reference_takes_a_large_batch_in_parts(rig, monkeypatch):
    logits, seeds = rig.normal(7, 50), rig.integers(0, 99, 7, dtype=int64)
    call = Call(K.sample, logits, seeds=seeds, top_k=seeds // 4, **PROCESSED)
    whole = rig.reference(call)
    monkeypatch.setattr("kernels_common._ops.sample._MAX_LOGITS", 150)
    assert_all_same_bits(rig.reference(call), whole)


def test_outputs(rig):
    logits, seeds = rig.normal(5, 99).to(rig.device), torch.arange(5).to(rig.device)
    want = K.sample(logits, seeds=seeds, return_logprobs=True)
    assert [result.dtype for result in want] == [int64, float32]
    assert torch.equal(K.sample(logits, seeds=seeds, offsets=seeds * 0), want[0])
    ids, logprobs = seeds.new_zeros(5, 2, dtype=int32)[:, 1], logits.new_zeros(5)
    assert K.sample(logits, seeds=seeds, out=ids) is ids
    assert torch.equal(ids.long(), want[0])
    got = K.sample(logits, seeds=seeds, return_logprobs=True, out=(ids.zero_(), logprobs))
    assert got[0] is ids and got[1] is logprobs
    assert_all_same_bits([ids.long(), logprobs], want)
    assert K.sample(logits[:0], seeds=seeds[:0]).shape == (0,)


@pytest.mark.compile
def test_compiles(rig):
    def function(logits, seeds, top_p):
        return K.sample(logits, seeds=seeds, temperature=0.8, top_k=9, top_p=top_p, **PROCESSED)

    def arguments(rows):
        tensors = rig.normal(rows, 99), torch.arange(rows), torch.full((rows,), 0.8)
        return [tensor.to(rig.device) for tensor in tensors]

    assert_one_graph_serves(function, arguments)


def test_bad_arguments(device):
    logits, seeds = torch.ones(2, 8, device=device), torch.arange(2, device=device)
    out, floats = seeds + 77, torch.ones(2, device=device)
    wide = logits.new_empty(1, 2**20 + 1).zero_().expand(2, -1)
    for changes, message in [
        (dict(logits=logits[0], out=None), r"logits must have shape \[rows, vocabulary\]"),
        (dict(logits=logits[:, :0]), "logits must have a vocabulary from 1 to 1048576"),
        (dict(logits=wide), "logits must have a vocabulary from 1 to 1048576"),
        (dict(seeds=3), "seeds must be a tensor, got int"),
        (dict(seeds=seeds.int()), "seeds must have dtype int64, got int32"),
        (dict(offsets=seeds[:1]), r"offsets must have shape \[2\], got shape \[1\]"),
        (dict(temperature=floats[:, None]), r"temperature must have shape \[2\]"),
        (dict(temperature=None), "temperature must be a number or a tensor, got None"),
        *((dict(temperature=t), "temperature must be finite and not") for t in (-1.0, NAN, INF)),
        *((dict(top_p=p), "top_p must be from 0 to 1") for p in (-0.1, 1.1, NAN)),
        *((dict(min_p=p), "min_p must be from 0 to 1") for p in (-0.1, 1.1, NAN)),
        (dict(top_k=2.5), "top_k must be an integer or a tensor or None, got float"),
        (dict(top_k=floats), "top_k must have dtype int32 or int64, got float32"),
        (dict(logprobs_mode="kept"), "logprobs_mode must be 'raw', 'scaled' or 'processed'"),
        (dict(return_logprobs=True), r"out must be \(ids, logprobs\) with return_logprobs"),
        (dict(return_logprobs=True, out=(out, None)), "out must be a tensor or a tuple of 2"),
        (dict(out=(out, floats)), "out must be one tensor without return_logprobs"),
        (dict(out=seeds), "ids must not overlap seeds"),
    ]:
        call = dict(logits=logits, seeds=seeds, out=out) | changes
        assert_refused(f"^sample: {message}", K.sample, watch=[out], **call)
