"""stack_lora, alone and through add_lora."""

import re

import pytest
import torch

import llm_kernels as K

from .cases import INF, NAN, each_float
from .compare import assert_same_bits

HIDDEN, WIDTHS = 24, [16, 8, 5]
# For each adapter and slice: a rank and a scale. None targets the middle slice.
PLAN = [[(3, 0.5), None, (9, -2)], None, [(12, 1.5), None, None], [None, None, (1, 0.25)]]


def adapters_of(matrix):
    def entry(width, rank, scale):
        return matrix(rank, HIDDEN), matrix(width, rank), scale

    return [
        plan and [each and entry(width, *each) for width, each in zip(WIDTHS, plan, strict=True)]
        for plan in PLAN
    ]


@each_float
@pytest.mark.parametrize("length", [1, 3], ids=["by_token", "by_segment"])
def test_each_row_gets_its_own_rank_scale_and_slices(rig, dtype, length):
    """Small integers keep every intermediate exact."""

    def matrix(*shape):
        return rig.integers(-1, 2, *shape).float().cpu()

    adapters, indices = adapters_of(matrix), [2, 0, -1, 3, 1, 0]
    x, base = matrix(6 * length, HIDDEN), matrix(6 * length, sum(WIDTHS))
    want = base.clone()
    for row, index in enumerate(torch.tensor(indices).repeat_interleave(length)):
        entries = adapters[index] if index >= 0 else None
        for columns, entry in zip(want[row].split(WIDTHS), entries or [None] * 3, strict=True):
            if entry:
                a, b, scale = entry
                columns += scale * b @ a @ x[row]
    assert not torch.equal(want, base)

    a, b = K.stack_lora(adapters, HIDDEN, WIDTHS, dtype=dtype, device=rig.device)
    out, indices = base.to(rig.device, dtype), torch.tensor(indices, device=rig.device)
    seq_lens = torch.full_like(indices, length) if length > 1 else None
    K.add_lora(out, x.to(rig.device, dtype), a, b, indices, seq_lens=seq_lens)
    assert torch.equal(out.cpu(), want.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_scale_is_applied_before_the_only_rounding(rig, dtype):
    a, b = rig.normal(8, HIDDEN), rig.normal(64, 8)
    for source in (b, b.to(dtype)):
        _, (up,) = K.stack_lora([[(a, source, 0.3)]], HIDDEN, [64], rank=8, dtype=dtype)
        assert_same_bits(up[0], (source.float() * 0.3).to(dtype))


def test_an_adapter_can_take_over_an_index_in_place(rig):
    first, _, second, _ = adapters_of(rig.normal)
    held, new, want = (
        [stack for half in K.stack_lora(adapters, HIDDEN, WIDTHS, rank=12) for stack in half]
        for adapters in ([first, first], [second], [first, second])
    )
    for stack, one, expected in zip(held, new, want, strict=True):
        stack[1] = one[0]
        assert torch.equal(stack, expected)


def test_stacks_are_detached_copies_like_their_entries(device):
    ones = torch.ones(8, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    (a,), (b,) = K.stack_lora(iter([[(ones, ones, 3)]]), 8, [8])
    assert (a.dtype, b.dtype, a.device, b.device) == (ones.dtype, ones.dtype, device, device)
    assert not (a.requires_grad or b.requires_grad)
    a.zero_()
    assert ones.eq(1).all()


@pytest.mark.parametrize("adapters", [[], [None], [[None, None]]], ids=str)
def test_no_entries_add_nothing(device, adapters):
    a, b = K.stack_lora(adapters, 4, [2, 2], device=device)
    out, x = torch.ones(1, 4, device=device), torch.ones(1, 4, device=device)
    K.add_lora(out, x, a, b, torch.tensor([len(adapters) - 1], device=device))
    assert out.tolist() == [[1, 1, 1, 1]]


A, B = torch.ones(2, 4), torch.ones(3, 2)


def only(*entry):
    return {"adapters": [[entry]]}


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"adapters": None}, "adapters must be a list, got NoneType"),
        ({"adapters": [(A, B, 1)]}, "adapters[0] must be None or a list with an entry for each of"),
        (only(A, B), "adapters[0][0] must be None or (a, b, scale), got a tuple of 2"),
        (only(A, None, 1), "b of adapters[0][0] must be a tensor, got None"),
        (only(A.int(), B, 1), "a of adapters[0][0] must have a floating-point dtype, got int32"),
        (only(A.T, B, 1), "a of adapters[0][0] must have shape [rank, 4], got shape [4, 2]"),
        (only(A, B[:1], 1), "b of adapters[0][0] must have shape [3, 2], got shape [1, 2]"),
        (only(A[:0], B[:, :0], 1), "adapters[0][0] must have a rank from 1 to 512, got 0"),
        (only(torch.ones(513, 4), B, 1), "adapters[0][0] must have a rank from 1 to 512, got 513"),
        *((only(A, B, bad), "scale of adapters[0][0] must be a") for bad in (NAN, -INF, None)),
        (only(A.half(), B, 1), "dtype must be given, as the entries have ['float16', 'float32']"),
        ({"rank": 1}, "adapters[0][0] must have a rank from 1 to 1, got 2"),
        ({"rank": 0}, "rank must be an integer from 1 to 512, got 0"),
        ({"hidden": 4.0}, "hidden must be an integer"),
        ({"widths": 3}, "widths must be a list"),
        ({"widths": []}, "widths must be a list of one width or more"),
        ({"widths": [-3]}, "widths[0] must be an integer from 0"),
        ({"dtype": torch.int8}, "dtype must be torch.float16"),
    ],
)
def test_bad_arguments(changes, error):
    with pytest.raises(RuntimeError, match=re.escape(f"stack_lora: {error}")):
        K.stack_lora(**only(A, B, 1) | {"hidden": 4, "widths": [3]} | changes)
