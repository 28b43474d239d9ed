"""moe_align_block_size: the reference's values, and literal ones that pin the reference."""

import math

import pytest
import torch

import llm_kernels as K
from llm_kernels.compat import sglang

from .calls import Call, free
from .cases import INDEX_TYPES, each_index_type, ladder, sweep

each_size = sweep("sizes", [1, 40, 250, 1000, 5000, 70_000], large_above=250)


def worst_case(ids, buckets, block_size):
    used = min(ids, buckets)
    return block_size * (used + (ids - used) // block_size)


def outputs(rig, size, block_size):
    sizes = (size, math.ceil(size / block_size), 1)
    return tuple(rig.output(count, dtype=torch.int32, strides="dense") for count in sizes)


def align(rig, ids, experts, block_size, expert_map=None, size=None):
    size = worst_case(ids.numel(), experts, block_size) if size is None else size
    options = {"num_experts": experts, "block_size": block_size, "expert_map": free(expert_map)}
    out = outputs(rig, size, block_size)
    return rig.run_exact(Call(K.moe_align_block_size, free(ids), **options, out=out))


def draw(rig, count, experts, index_type=None):
    """`count` ids, as a vector or as rows of some k that divides it."""
    k = rig.random.choice([k for k in (1, 2, 3, 6, 8) if count % k == 0])
    shape = rig.random.choice([(count,), (count // k, k), (count // k, k)])
    return rig.integers(0, experts, *shape, dtype=index_type or rig.random.choice(INDEX_TYPES))


@each_index_type
@pytest.mark.parametrize(
    ("ids", "expert_map", "want"),
    [
        ([[2, 0], [2, 3], [0, 2]], None, ([1, 4, 0, 2, 5, 6, 3, 6, 6, 6], [0, 2, 2, 3, -1], [8])),
        ([[2, 0], [2, 3], [0, 2]], [1, 2, -1, 0], ([3, 6, 1, 4] + [6] * 6, [0, 1] + [-1] * 3, [4])),
        ([[3], [1], [3]], [0, 2, 0, 2], ([0, 1, 2, 3, 3, 3], [2, 2, -1], [4])),
        ([[-1]], None, ([1, 1], [-1], [0])),
        ([[0], [-1]], None, ([0, 2, 2, 2], [0, -1], [2])),
        ([[4, 1]], None, ([1, 2, 2, 2], [1, -1], [2])),
    ],
)  # fmt: skip
def test_literal_values(rig, index_type, ids, expert_map, want):
    expert_map = expert_map and rig.tensor(expert_map, index_type)
    got = align(rig, rig.tensor(ids, index_type), 4, 2, expert_map)
    assert tuple(tensor.tolist() for tensor in got) == want


@pytest.mark.parametrize("experts", [8, 60, 256, 1030])
@sweep("counts", ladder(300_000, steps=(1, 8)), large_above=136)
def test_id_counts(rig, experts, counts):
    for count in counts:
        align(rig, draw(rig, count, experts), experts, rig.random.choice((16, 64, 128)))


@sweep("counts", [7, 200, 1000, 4000, 20_000, 100_000], large_above=7)
def test_expert_counts(rig, counts):
    for count in counts:
        for experts in ladder(4096):
            ids = draw(rig, count, experts)
            ids.view(-1)[[0, -1]] = rig.tensor([experts - 1, 0], ids.dtype)
            align(rig, ids, experts, rig.random.choice((4, 16)))


@each_size
def test_block_sizes(rig, sizes):
    for count in sizes:
        for block_size in (1, 2, 3, 5, 8, 16, 31, 33, 48, 100, 128, 255, 256):
            experts = rig.random.choice((5, 64, 300))
            align(rig, draw(rig, count, experts), experts, block_size)


@pytest.mark.parametrize("experts", [1, 8, 257, pytest.param(4096, marks=pytest.mark.large)])
@sweep("counts", [1, 33, 256, 257, 1024, 8200, 65_536, 65_537, 300_000], large_above=257)
def test_uneven_loads(rig, experts, counts):
    """Counters of 8 or 16 bits overflow when every id names one expert."""
    for count in counts:
        steps = torch.arange(count, dtype=torch.int32, device=rig.home)
        for ids in (
            torch.full_like(steps, experts - 1),
            torch.full_like(steps, -1),
            (steps.long() * experts // count).flip(0),
            (rig.normal(count).abs() * 3).int() % experts,
        ):
            align(rig, ids, experts, 16)


@pytest.mark.parametrize(("experts", "block_size"), [(3, 4), (40, 16), (300, 7)])
def test_the_worst_case_fills_the_allocated_results(rig, experts, block_size):
    for ids in (range(experts - 1), [*range(experts)] + [1] * (3 * block_size)):
        ids = rig.tensor(list(ids), torch.int32)
        call = Call(K.moe_align_block_size, ids, num_experts=experts, block_size=block_size)
        sorted_ids, block_experts, padded_count = rig.run_exact(call)
        assert padded_count.tolist() == [len(sorted_ids)] == [len(block_experts) * block_size]
        assert {sorted_ids.dtype, block_experts.dtype, padded_count.dtype} == {torch.int32}


@each_size
def test_larger_buffers_are_written_to_their_ends(rig, sizes):
    experts, block_size = 60, 16
    for count in [0, *sizes]:
        vllm = count * block_size if count < experts else count + experts * (block_size - 1)
        for size in (vllm, vllm + 1, vllm + 20_003):
            ids = draw(rig, count, experts)
            sorted_ids, block_experts, total = align(rig, ids, experts, block_size, size=size)
            assert (sorted_ids[total.item() :] == count).all()
            assert (block_experts[total.item() // block_size :] == -1).all()


@each_size
@each_index_type
def test_hostile_ids_and_expert_maps(rig, sizes, index_type):
    for count in sizes:
        for experts in (8, 600):
            ids = rig.spoil(draw(rig, count, experts, index_type), experts)
            sorted_ids, _, _ = align(rig, ids, experts, 8)
            assert (sorted_ids < count).sum() == count - len(range(1, count, 3))
            for map_type in INDEX_TYPES:
                expert_map = rig.integers(0, experts, experts, dtype=map_type)
                align(rig, ids, experts, 8, rig.spoil(expert_map, experts))


def align_as_sglang(rig, ids, experts, block_size):
    """SGLang counts one more bucket, for the id -1."""
    out = outputs(rig, worst_case(ids.numel(), experts + 1, block_size), block_size)
    scratch = ids.new_zeros(experts + 2, dtype=torch.int32)
    call = Call(sglang.moe_align_block_size, ids, experts + 1, block_size, *out, scratch, True)
    return rig.run_exact(call)


def test_literal_unrouted_tokens(rig):
    got = align_as_sglang(rig, rig.tensor([[1, -1], [-2, 2], [-1, -1]], torch.int32), 2, 2)
    assert [t.tolist() for t in got] == [[1, 4, 5, 6, 0, 6, 6, 6], [-1, -1, 1, -1], [6]]


@each_size
def test_unrouted_tokens(rig, sizes):
    for count in sizes:
        for experts in (1, 31, 32, 255, 256, 511, 512, 1023, 1024, 4096):
            ids = draw(rig, count, experts + 1) - 1
            align_as_sglang(rig, rig.spoil(ids, experts), experts, 4)
