"""`moe_experts` against float64: each format, routing, expert maps and LoRA."""

from dataclasses import replace

import pytest
import torch
from torch import float16, int32, int64

import llm_kernels as K
from kernels_common import _expert_tiles

from . import checkpoints
from .calls import use_composite
from .cases import FLOATS, HALVES, NAN, each, each_index_type, sweep
from .checkpoints import FORMATS
from .compare import assert_same_bits
from .experts import adapters, make, routed
from .layouts import AWKWARD
from .products import ACTIVATIONS, aligned_layouts, assert_accurate

each_format = each("format", FORMATS)


@each_format
@sweep("token_counts", [1, 2, 5, 8, 16, 17, 33, 64, 100, 129, 200, 257, 600], large_above=2)
def test_token_counts(rig, format, token_counts):
    """An expert gets from no token to several tiles. The widths are those of an uneven shard."""
    for dtype, biases in zip(HALVES, rig.random.sample((False, True), 2), strict=True):
        layer = make(rig, format, 0, hidden=264, inner=136, dtype=dtype, biases=biases)
        for tokens in token_counts[dtype == float16 :: 2]:
            routed(rig, layer, tokens, 2).check(rig)


@each_format
@sweep("token_counts", [1, 3, 40, 300], large_above=3)
def test_whole_tiles_and_each_activation(rig, format, token_counts):
    for tokens in token_counts:
        layer = make(rig, format, tokens, experts=3, hidden=256, inner=128, biases=tokens > 3)
        for activation in ACTIVATIONS:
            # Large enough that gpt-oss's form clamps.
            x = layer.x * (4 if activation == "swigluoai" else 1)
            replace(layer, x=x, activation=activation).check(rig)


@each_format
def test_small_sizes_and_fp32(rig, format):
    for dtype, (hidden, inner) in zip(FLOATS, [(8, 8), (24, 40), (72, 56)], strict=True):
        make(rig, format, 9, hidden=hidden, inner=inner, dtype=dtype, biases=True).check(rig)


@each_format
def test_tall_tiles(rig, format):
    """Small enough for an emulated GPU."""
    make(rig, format, 37, experts=2, hidden=136, inner=40, biases=True).check(rig)


def test_plain_weights_of_any_size(rig):
    for hidden, inner in [(1, 1), (13, 7), (64, 12), (20, 64)]:
        make(rig, "plain", 30, hidden=hidden, inner=inner, biases=True).check(rig)


@pytest.mark.large
@each_format
@pytest.mark.parametrize(("hidden", "inner"), [(2880, 32), (32, 2880)])
def test_long_rows(rig, format, hidden, inner):
    layer = make(rig, format, 1, experts=3, hidden=hidden, inner=inner)
    layer.check(rig)
    routed(rig, layer, 40, 2).check(rig)


@pytest.mark.accelerator
@pytest.mark.large
@each_format
@pytest.mark.parametrize(
    ("experts", "k", "hidden", "inner"),
    [(32, 8, 2048, 768), (8, 4, 2880, 2880), (4, 2, 1024, 7168)],
)
def test_the_sizes_of_models(rig, format, experts, k, hidden, inner):
    layer = make(rig, format, 0, experts, k, hidden, inner, biases=format == "mxfp4")
    for tokens in (1, 2, 8, 33, 200, 1100):
        routed(rig, layer, tokens, k).check(rig)
    layer = routed(rig, layer, 70, k)
    replace(layer, lora=adapters(rig, layer)).check(rig)


@pytest.mark.parametrize("group", [32, 64, -1])
@sweep("token_counts", [2, 3, 90], large_above=3)
def test_int4_groups_and_act_order(rig, group, token_counts):
    """Each expert has an order of its own. The two weights need agree only in being int4."""
    for tokens in token_counts:
        for ordered in [(True, True), (True, False), (False, True)]:
            layer, scales = (
                make(rig, "int4", tokens, hidden=200, inner=136),
                rig.random.choice(FLOATS),
            )
            shapes = layer.gate_up.steps.shape, layer.down.steps.shape
            layer.gate_up = checkpoints.int4(
                rig, shapes[0], scales, "gptq", group, True, ordered[0]
            )
            layer.down = checkpoints.int4(rig, shapes[1], float16, "gptq", 64, False, ordered[1])
            layer.check(rig)


def test_one_fp8_scale_for_each_expert(rig):
    layer = make(rig, "fp8", 9)
    layer.gate_up, layer.down = (
        checkpoints.fp8(rig, each.steps.shape, "one") for each in (layer.gate_up, layer.down)
    )
    packed = (each.pack(rig.device) for each in (layer.gate_up, layer.down))
    x, weights, ids = (each.to(rig.device) for each in (layer.x, layer.weights, layer.ids))
    assert_accurate(rig, K.moe_experts(x, *packed, weights, ids).to(rig.home), layer.compute)


@pytest.mark.large
@each("format", ("plain", "int4"))
@pytest.mark.parametrize(("experts", "k"), [(1, 1), (33, 33), (130, 8), (1024, 10)])
def test_expert_counts(rig, format, experts, k):
    layer = make(rig, format, 0, experts, k, hidden=32, inner=16)
    for tokens in (1, 7, 300):
        layer = routed(rig, layer, tokens, k)
        layer.ids[0, 0] = experts - 1
        layer.check(rig)


@each("format", ("plain", "fp8_blocks", "int4"))
@sweep("token_counts", [6, 70, 700, 7000], large_above=6)
def test_skewed_routing(rig, format, token_counts):
    """One expert takes half the slots, and then all: a token may name it more than once."""
    for tokens in token_counts:
        layer = make(rig, format, tokens, experts=16, hidden=64, inner=32)
        for slot in (1, 0):
            layer.ids[:, slot] = 5
            layer.check(rig)


@each_index_type
@sweep("token_counts", [1, 12, 300], large_above=12)
def test_bad_ids_add_nothing(rig, index_type, token_counts):
    """Not even their bias, nor a weight that is NaN."""
    for tokens in token_counts:
        layer = make(rig, rig.random.choice(FORMATS), tokens, k=4, hidden=64, biases=True)
        layer.ids = rig.spoil(layer.ids.to(index_type), 4)
        layer.ids[2:3] = -1
        layer.weights[(layer.ids < 0) | (layer.ids >= 4)] = NAN
        assert not layer.check(rig)[2:3].any()
        layer.expert_map = rig.spoil(rig.integers(0, 4, 4, dtype=index_type), 4)
        layer.check(rig)
        layer.expert_map[1] = 4 if index_type == int32 else 2**32
        layer.check(rig)


def test_routing_in_other_dtypes(rig):
    layer = make(rig, "plain", 5)
    layer.ids[1, 1] = -1
    for dtype in HALVES:
        layer.weights = layer.weights.to(dtype)
        want = layer.check(rig)
    assert_same_bits(replace(layer, ids=layer.ids.int().view(torch.uint32)).run(rig), want)


def test_an_expert_that_no_token_chose_is_not_used(rig):
    layer = make(rig, "plain", 9, biases=True)
    layer.ids = layer.ids % 2 + 1
    want = layer.check(rig)
    for tensor in (*layer.gate_up.tensors, *layer.down.tensors, layer.down_bias):
        tensor[::3] = NAN
    assert_same_bits(layer.run(rig), want)


@each_format
@sweep("token_counts", [1, 5, 200], large_above=5)
def test_two_halves_of_the_experts_sum_to_the_whole(rig, format, token_counts):
    def part(weight, chosen):
        tensors = tuple(checkpoints.picked(each, chosen) for each in weight.tensors)
        return replace(weight, tensors=tensors)

    for tokens in token_counts:
        layer = make(rig, format, tokens, experts=6, k=3, biases=True)
        total = 0
        for chosen in rig.normal(6).argsort().chunk(2):
            expert_map = torch.full((6,), -1, device=rig.home)
            expert_map[chosen] = torch.arange(3, device=rig.home)
            biases = {name: getattr(layer, name)[chosen] for name in ("gate_up_bias", "down_bias")}
            weights = {name: part(getattr(layer, name), chosen) for name in ("gate_up", "down")}
            total += replace(layer, expert_map=expert_map, **weights, **biases).run(rig).double()
        # Each half is rounded on its own, which costs no more than the rounding of a slot.
        assert_accurate(rig, total.to(layer.x.dtype), layer.compute, ratio=1.5)


@each_format
def test_no_tokens_no_slots_and_an_empty_map(rig, format):
    make(rig, format, 0).check(rig)
    assert not make(rig, format, 3, k=0, biases=True).run(rig).any()
    layer = make(rig, format, 3)
    call = replace(layer, expert_map=rig.tensor([], int64)).call(rig)
    assert not call(call.tensors(rig.device))[0].any()


@each("format", ("plain", "fp8", "mxfp4"))
@sweep("token_counts", [2, 3, 100], large_above=3)
def test_unaligned_and_strided_tensors(rig, format, token_counts):
    """Each tensor in turn, apart from those that packing aligns."""
    for tokens in token_counts:
        layer = make(rig, format, tokens, hidden=64, inner=32, biases=True)
        call, packed = layer.call(rig), range(2, 2 if format == "plain" else 6)
        for position in (p for p in range(len(call.args)) if p not in packed):
            layouts = aligned_layouts(rig, call)
            layouts[position] = rig.random.choice(AWKWARD[:3])
            assert_accurate(rig, *rig.run(call, layouts), layer.compute)


@each_format
@sweep("token_counts", [1, 5, 40, 300], large_above=1)
def test_lora(rig, format, token_counts):
    for tokens in token_counts:
        layer = make(rig, format, tokens, inner=72, biases=tokens % 2 == 1)
        layer.activation = rig.random.choice(ACTIVATIONS)
        for ranks in [(16, 16), (8, 32, 16)]:
            replace(layer, lora=adapters(rig, layer, ranks)).check(rig)


@pytest.mark.parametrize("ranks", [(16, 0), (0, 8), (0, 0), (1, 3, 5), (64, 128), (512, 200)])
@sweep("token_counts", [4, 70], large_above=4)
def test_lora_ranks_and_targets(rig, ranks, token_counts):
    for tokens in token_counts:
        layer = make(rig, "plain", tokens, hidden=64, inner=32, dtype=rig.random.choice(FLOATS))
        replace(layer, lora=adapters(rig, layer, ranks, count=2)).check(rig)


@sweep("token_counts", [12, 200], large_above=12)
def test_lora_with_shared_matrices_a_map_and_bad_indices(rig, token_counts):
    for tokens in token_counts:
        layer = make(rig, "int4", tokens)
        layer.expert_map = rig.tensor([3, -1, 0, 1], int32)
        for shared in (False, True):
            layer.lora = adapters(rig, layer, (8, 8, 8), count=9, shared=shared)
            layer.lora["indices"] = rig.spoil(layer.lora["indices"], 9)
            layer.check(rig)


def test_a_token_with_no_adapter_reads_none(rig):
    layer = make(rig, "plain", 8)
    layer.lora = adapters(rig, layer)
    layer.lora["indices"] = rig.tensor([1, -1, 3, 1] * 2, int32)
    for stack in (*layer.lora["gate_up"], *layer.lora["down"]):
        stack[::2] = NAN
    layer.check(rig)


@each_format
def test_the_composite(rig, format, monkeypatch):
    """It takes a few tiles at a time. One expert has several, and some have none."""
    monkeypatch.setattr(_expert_tiles, "AT_ONCE", 2**14)
    for tokens in (1, 40):
        layer = make(rig, format, tokens, experts=12, hidden=64, inner=32, biases=True)
        layer.ids[:, 0], layer.ids[:, 1] = 11, rig.spoil(layer.ids[:, 1] // 2, 12)
        layer.lora = adapters(rig, layer)
        with use_composite():
            got = layer.run(rig)
        assert_accurate(rig, got, layer.compute)


def _ones(*shape):
    return torch.ones(shape)


def _fp8(*shape, block=None):
    scales = _ones(shape[0], 1, 1) if block else _ones(1)
    return K.pack_fp8(_ones(*shape).to(checkpoints.FP8), scales, block=block)


def _lora(**pairs):
    return K.ExpertLora(_ones(2).int(), **pairs)


_A, _B = _ones(3, 4, 2, 16), _ones(3, 4, 16, 2)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        (lambda: dict(activation=None), "activation must be 'silu', .* got None"),
        (lambda: dict(gate_up=_fp8(4, 16, 16)), r"format of gate_up \(fp8\), got a plain tensor"),
        (lambda: dict(down=_fp8(4, 16, 8)), r"format of gate_up \(a plain tensor\), got fp8"),
        (lambda: dict(gate_up=_fp8(16, 16), down=_fp8(16, 8)), r"gate_up must have shape \[exp"),
        (lambda: dict(gate_up=_fp8(4, 16, 16), down=_fp8(4, 16, 16)), r"shape \[4, 16, 8\], got"),
        (lambda: dict(gate_up=_fp8(4, 16, 8), down=_fp8(4, 8, 8)), r"shape \[tokens, 8\], got"),
        (lambda: dict(gate_up=_fp8(4, 16, 16), down=_fp8(4, 16, 8, block=(128, 128))),
         "down_scales must have blocks if and only if gate_up has"),
        (lambda: dict(lora=(_A, _B)), "lora must be an ExpertLora or None, got tuple"),
        (lambda: dict(lora=_lora(gate_up=_A)), r"gate_up must be \(a, b\) or None, got Tensor"),
        (lambda: dict(lora=_lora(down=([_A] * 2, [_B] * 2))), "down must have one tensor in both"),
        (lambda: dict(lora=_lora(gate_up=([_A] * 2, _B))), "or two, in both a and b, got 2 and 1"),
        (lambda: dict(lora=_lora(down=(_A[0], _B))), r"down must have shape \[adapters, experts,"),
        (lambda: dict(lora=_lora(down=(_A, _B))), r"down_a must have shape \[3, .*, 8\], got"),
        (lambda: dict(lora=_lora(gate_up=(_A[:, :2], _B))), "gate_a must have 4 experts, or 1"),
        (lambda: dict(lora=_lora(gate_up=(_A, _B[:2]))), r"gate_b must have shape \[3, "),
    ],
)  # fmt: skip
def test_errors(changes, error):
    weights = dict(gate_up=_ones(4, 16, 16), down=_ones(4, 16, 8))
    call = dict(input=_ones(2, 16), topk_weights=_ones(2, 1), topk_ids=_ones(2, 1).int(), **weights)
    with pytest.raises(RuntimeError, match=f"^(moe_experts|ExpertLora): .*{error}"):
        K.moe_experts(**call | changes())
