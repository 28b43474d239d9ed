"""Sizes and offsets past 2^31 elements or bytes.

All tests share one uninitialised buffer. A host pays only for the pages that they touch.
"""

import functools
import math

import pytest
import torch

import llm_kernels as K

from . import checkpoints, experts, lora
from .bad_calls import INT32_MAX
from .calls import Call, use_reference
from .cases import each
from .compare import assert_agree, assert_same_bits, bits
from .layouts import DENSE, FINITE_BYTE, view_in
from .products import assert_accurate, assert_linear
from .samples import each_sample, sample

pytestmark = [pytest.mark.huge, pytest.mark.large]

BF16 = torch.bfloat16
ROWS, COLUMNS = 131_073, 16_384  # the last row starts at element 2^31
# The first row, those on both sides of byte 2^31 in a 16-bit type, and the last two.
PROBES = [0, ROWS // 2 - 1, ROWS // 2, ROWS - 2, ROWS - 1]
# Bytes that a stretched tensor spans. In a 4-byte type the last ninth of it is past element 2^31,
# so a tile of several rows starts there too. In a 2-byte type that part is past element 2^32.
REACH = 2**33 + 2**30


@pytest.fixture(scope="module")
def memory(device):
    return torch.empty(REACH + 2**26, dtype=torch.uint8, device=device)


def carve(memory, *tensors):
    """Consecutive parts of `memory` as tensors, each given as (dtype, *shape)."""
    for dtype, *shape in tensors:
        size = math.prod(shape) * dtype.itemsize
        yield memory[:size].view(dtype).view(shape)
        memory = memory[size:]


def poison(out):
    for row in PROBES:
        out[row].view(torch.uint8).fill_(FINITE_BYTE)


def write_rows(tensor, values):
    for row, value in zip(PROBES, values, strict=True):
        tensor[row] = value


def read_rows(rig, tensor):
    return torch.stack([bits(tensor[row]) for row in PROBES]).to(rig.home).view(tensor.dtype)


@each_sample
def test_strides_that_reach_past_2_to_the_31(rig, memory, name):
    """One dimension of one tensor at a time is stretched until it spans REACH."""
    for tokens in (2, 40, 1100):
        call = sample(rig, name, tokens)
        want = rig.reference(call)
        for position, arg in enumerate(call.args):
            shape, size = arg.values.shape, arg.values.element_size()
            for dim in range(len(shape) - (arg.strides != "any")):
                if shape[dim] < 2:
                    continue
                rig.note(call, f"dimension {dim} of tensor argument {position} is stretched")
                strides = DENSE.strides(shape, size)
                strides[dim] = math.ceil(REACH / size / (shape[dim] - 1) / 16) * 16
                tensors = call.tensors(rig.device)
                tensors[position] = view_in(memory, arg, strides)
                call.assert_agree(call(tensors), want)


@pytest.mark.parametrize("mode", ["static", "per_tensor", "per_token"])
def test_fp8(rig, memory, mode):
    x, out = carve(memory, (BF16, ROWS, COLUMNS), (torch.float8_e4m3fn, ROWS, COLUMNS))
    rows = rig.normal(len(PROBES), COLUMNS, dtype=BF16)
    rows[-1, -1] = 20.0
    write_rows(x.zero_(), rows)
    poison(out)
    static, per_token = rig.tensor([0.02]) if mode == "static" else None, mode == "per_token"

    given = None if static is None else static.to(rig.device)
    _, scale = K.scaled_fp8_quant(x, given, per_token=per_token, out=out)
    small = rig.output(*rows.shape, dtype=out.dtype)
    want = rig.reference(Call(K.scaled_fp8_quant, rows, static, per_token=per_token, out=small))
    assert_same_bits(read_rows(rig, out), want[0])
    if static is None:
        assert_same_bits(read_rows(rig, scale) if per_token else scale.to(rig.home), want[1])


@pytest.mark.parametrize("name", ["norm", "silu", "fp8_groups", "norm_fp8", "silu_fp8"])
def test_ops_on_rows(rig, memory, name):
    fp8, gated = "fp8" in name, "silu" in name
    function = {
        "norm": functools.partial(K.rms_norm, weight=None, eps=1e-6),
        "silu": K.silu_and_mul,
        "fp8_groups": K.per_group_fp8_quant,
        "norm_fp8": functools.partial(
            K.fused_add_rms_norm_fp8_quant, residual=None, weight=None, eps=1e-6
        ),
        "silu_fp8": K.silu_and_mul_fp8_quant,
    }[name]
    dtype, width = torch.float8_e4m3fn if fp8 else BF16, COLUMNS // 2 if gated else COLUMNS
    x, out = carve(memory, (BF16, ROWS, COLUMNS), (dtype, ROWS, width))
    # Every implementation normalises signs alike, and leaves such a gate as it is.
    rows = rig.normal(len(PROBES), COLUMNS, dtype=BF16)
    rows = rows.sign() if "norm" in name else rows
    if gated:
        rows[:, :width] = 32
    write_rows(x.zero_(), rows)
    poison(out)
    got = function(x, out=out)
    with use_reference():
        want = function(rows, out=rig.output(len(rows), width, dtype=dtype).values)
    got, want = (got, want) if fp8 else ([got], [want])
    assert_agree([read_rows(rig, tensor) for tensor in got], want)


def test_awq(rig, memory):
    out, qweight = carve(memory, (BF16, ROWS, COLUMNS), (torch.int32, ROWS, COLUMNS // 8))
    rows, zeros = (rig.integers(-(2**31), 2**31, n, COLUMNS // 8) for n in (len(PROBES), 1))
    scales = rig.normal(1, COLUMNS, dtype=BF16)
    write_rows(qweight, rows)
    poison(out)
    K.awq_dequantize(qweight, scales.to(rig.device), zeros.to(rig.device), out=out)
    assert_agree([read_rows(rig, out)], rig.reference(Call(K.awq_dequantize, rows, scales, zeros)))


def test_alignment_into_the_longest_buffer(rig, memory):
    (sorted_ids,) = carve(memory, (torch.int32, INT32_MAX))
    places = [0, 1, 2, 2**29, 2**30, INT32_MAX - 1]
    sorted_ids[places] = -7
    ids = rig.tensor([5], torch.int32).to(rig.device)
    out = sorted_ids, ids.new_empty(1), ids.new_empty(1)
    K.moe_align_block_size(ids, num_experts=8, block_size=INT32_MAX, out=out)
    assert sorted_ids[places].tolist() == [0, 1, 1, 1, 1, 1]
    assert [tensor.item() for tensor in out[1:]] == [5, INT32_MAX]


def test_moe_sum(rig, memory):
    x, out = carve(memory, (BF16, ROWS, 1, COLUMNS), (BF16, ROWS, COLUMNS))
    rows = rig.normal(len(PROBES), 1, COLUMNS, dtype=BF16)
    write_rows(x, rows)
    poison(out)
    K.moe_sum(x, scale=2.0, out=out)
    assert_same_bits(read_rows(rig, out), rows[:, 0] * 2)


@pytest.mark.parametrize("neox", [True, False])
def test_rotary(rig, memory, neox):
    (query,) = carve(memory, (BF16, ROWS, COLUMNS))
    rows = rig.normal(len(PROBES), COLUMNS, dtype=BF16)
    write_rows(query, rows)
    positions = torch.full((ROWS,), -1, device=rig.device)
    positions[PROBES] = 0
    half_turn = rig.tensor([[-1] * 64 + [0] * 64], BF16).to(rig.device)
    K.rotary_embedding(positions, query, None, 128, half_turn, neox)
    assert_agree([read_rows(rig, query)], [-rows])


@pytest.mark.parametrize("segmented", [False, True], ids=["bgmv", "sgmv"])
def test_lora(rig, memory, segmented):
    """Only the probed rows have an adapter, which keeps the work small."""
    x, out = carve(memory, (BF16, ROWS, COLUMNS), (BF16, ROWS, COLUMNS))
    rows, base = (rig.normal(len(PROBES), COLUMNS, dtype=BF16) for _ in range(2))
    a, b = rig.normal(2, 8, COLUMNS, dtype=BF16, std=0.01), rig.normal(2, COLUMNS, 8, dtype=BF16)
    batch = lora.batch_of(rig, len(PROBES), 2, [0, 1, 1, 0, 1])
    indices = torch.full((ROWS,), -1, device=rig.device)
    indices[PROBES] = batch.rows.to(rig.device)
    seq_lens = None
    if segmented:
        indices, seq_lens = indices.unique_consecutive(return_counts=True)
    route = [seq_lens, indices] if segmented else [indices]
    shrink, expand = (K.sgmv_shrink, K.sgmv_expand) if segmented else (K.bgmv_shrink, K.bgmv_expand)

    write_rows(x, rows)
    low_rank = torch.full((ROWS, 8), torch.nan, device=rig.device)
    shrink(x, a.to(rig.device), low_rank, *route)
    lora.assert_shrunk(read_rows(rig, low_rank), batch, rows, a)
    assert low_rank.count_nonzero() == 8 * len(PROBES)

    write_rows(out, base)
    expand(low_rank, b.to(rig.device), out, *route)
    lora.assert_expanded(read_rows(rig, out), batch, read_rows(rig, low_rank), b, base)

    write_rows(out, base)
    K.add_lora(out, x, a.to(rig.device), b.to(rig.device), indices, seq_lens=seq_lens)
    lora.assert_added(read_rows(rig, out), batch, rows, a, b, base)


def test_the_last_of_512_experts(rig, memory):
    """Of 4096 by 1024, as in Liger-Kernel#1296. Only the chosen experts are ever written."""
    gate_up, down = carve(memory, (BF16, 512, 4096, 1024), (BF16, 512, 1024, 2048))
    layer = experts.make(rig, "plain", 5, 2, 2, 1024, 2048, BF16)
    for stack, weight in ((gate_up, layer.gate_up), (down, layer.down)):
        stack[256], stack[511] = weight.tensors[0]
    x, weights, ids = (part.to(rig.device) for part in (layer.x, layer.weights, layer.ids))
    got = K.moe_experts(x, gate_up, down, weights, 256 + 255 * ids)
    assert_accurate(rig, got.to(rig.home), layer.compute)


@pytest.mark.accelerator
def test_packing_and_multiplying_past_2_to_the_31(rig, memory):
    """The rows of the codes hold over 2^32 values, and packing needs little beside its result."""
    api, rows, words = torch.get_device_module(rig.device), 2 * ROWS + 6, COLUMNS // 8
    (stored,) = carve(memory, (torch.int32, rows, words))
    last = checkpoints.int4(rig, (8, COLUMNS), BF16, "compressed-tensors", -1, zero_points=False)
    stored[-8:], scales = last.tensors[0], last.tensors[1].repeat(rows // 8, 1).to(rig.device)
    api.reset_peak_memory_stats()
    before = api.memory_allocated()
    packed = K.pack_gptq(stored, scales, checkpoint_format="compressed-tensors")
    assert api.max_memory_allocated() - before < packed.nbytes + 2**28
    for tokens in (2, 150):
        x = rig.normal(tokens, COLUMNS, dtype=BF16)
        assert_linear(rig, K.linear(x.to(rig.device), packed)[:, -8:].to(rig.home), x, last)


@pytest.mark.accelerator
@each("format", checkpoints.FORMATS)
def test_linear(rig, memory, format):
    """Many tokens, in and then out."""
    (wide,) = carve(memory, (BF16, ROWS, COLUMNS))
    weight = checkpoints.checkpoint(rig, format, (32, COLUMNS), BF16)
    write_rows(wide, x := rig.normal(len(PROBES), COLUMNS, dtype=BF16))
    assert_linear(rig, read_rows(rig, K.linear(wide, weight.pack(rig.device))), x, weight)

    weight = checkpoints.checkpoint(rig, format, (COLUMNS, 32), BF16)
    x = rig.normal(ROWS, 32, dtype=BF16)
    K.linear(x.to(rig.device), weight.pack(rig.device), out=wide)
    assert_linear(rig, read_rows(rig, wide), x[PROBES], weight)
