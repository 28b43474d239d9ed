"""The packers read each tool's tensors, and a PackedWeight behaves as a value."""

import copy
import io
import pickle

import pytest
import torch
from torch import bfloat16, float16, float32, float64, int32, uint8

import llm_kernels as K
from kernels_common import _weights

from . import checkpoints
from .calls import Call
from .cases import FLOATS, each
from .checkpoints import FORMATS, FP8, checkpoint, moved
from .compare import assert_all_same_bits, assert_same_bits, assert_same_values
from .graphs import capture

PACKED = FORMATS[1:]
each_format = each("format", PACKED)
each_outer = pytest.mark.parametrize("outer", [(), (3,)], ids=["one", "experts"])


def assert_packs(rig, weight):
    packed = weight.pack(rig.device)
    assert (packed.shape, packed.device) == (weight.steps.shape, rig.device)
    assert_same_values(packed.dequantize(float32).to(rig.home), weight.values().float())
    return packed


@each_outer
@pytest.mark.parametrize("tool", ["awq", "gptq", "gptq_v2", "compressed-tensors"])
def test_int4(rig, tool, outer):
    for group, columns in [(32, 32), (32, 72), (64, 192), (128, 264), (512, 1032), (-1, 200)]:
        for act_order in (False, True)[: 1 + (tool != "awq")]:
            dtype, shape = rig.random.choice(FLOATS), (*outer, 24, columns)
            weight = checkpoints.int4(rig, shape, dtype, tool, group, True, act_order)
            packed = assert_packs(rig, weight)
            assert_same_values(packed.dequantize().to(rig.home), weight.values().to(dtype))
            weight.options["group_size"] = group
            assert_packs(rig, weight)


def test_awq_gives_the_values_of_awq_dequantize(rig):
    tensors = [t.to(rig.device) for t in checkpoints.int4(rig, (40, 256), float16).tensors]
    assert_same_values(K.pack_awq(*tensors).dequantize(), K.awq_dequantize(*tensors).T)


def test_literal_words(rig):
    """Each tool's word for the codes 0 to 7, and for the zero points 0, 15, 1, 2, ..."""
    ones = torch.ones(1, 8, device=rig.device)
    codes = (ones * 0).int() + 0x76543210
    want = torch.arange(8.0) - torch.tensor([0.0, 15, 1, 2, 3, 4, 5, 6])[:, None]
    for format, word in [("gptq", 0x543210DF), ("gptq_v2", 0x654321F0)]:
        got = K.pack_gptq(codes, ones, codes.new_full((1, 1), word), checkpoint_format=format)
        assert got.dequantize().tolist() == want.tolist()
    zeros, format = codes.new_full((1, 1), 0x654321F0), "compressed-tensors"
    got = K.pack_gptq(codes.T, ones.T, zeros, checkpoint_format=format)
    assert got.dequantize().tolist() == want.tolist()
    assert K.pack_gptq(codes, ones).dequantize()[3].tolist() == list(range(-8, 0))


def test_what_changes_nothing_is_dropped(rig):
    """Zero points of 8, and a `g_idx` that is in order."""
    weight = checkpoints.int4(rig, (16, 256), float16, "gptq", zero_points=False)
    assert assert_packs(rig, weight).nbytes == sum(each.nbytes for each in weight.tensors[:2])


@each_outer
@each("format", (FP8, torch.float8_e4m3fnuz))
def test_fp8(rig, format, outer):
    for scales in ("one", "rows", "blocks"):
        weight = checkpoints.fp8(rig, (*outer, 136, 264), scales, format)
        assert assert_packs(rig, weight).dequantize().dtype == float32
        if scales != "blocks":
            codes, stored = weight.tensors
            for shape in {stored.shape[:-1], stored.squeeze().shape}:
                weight.tensors = codes, stored.view(shape)
                assert_packs(rig, weight)
    codes, half = moved(weight.tensors[0], rig.device), rig.tensor(0.5, bfloat16).to(rig.device)
    assert_same_values(K.pack_fp8(codes, half).dequantize().cpu(), weight.steps.float().cpu() / 2)


def test_fp8_codes_are_copied_only_to_align_their_rows(rig):
    memory = torch.zeros(8, 64, dtype=uint8, device=rig.device)
    one = torch.ones(1, device=rig.device)
    parts = memory, memory[:, 16:40], memory[:, 8:40], memory.view(-1, 32)[:, ::2]
    packed = [K.pack_fp8(part.view(FP8), one) for part in (*parts, memory.view(-1, 8))]
    memory.fill_(0x38)
    assert [each.dequantize().max().item() for each in packed] == [1, 1, 0, 0, 0]


@each_outer
def test_mxfp4(rig, outer):
    weight = checkpoints.mxfp4(rig, (*outer, 24, 96))
    got = assert_packs(rig, weight).dequantize().to(rig.home)
    assert_same_bits(got, weight.values().to(bfloat16))


def test_every_mxfp4_exponent(rig):
    exponents = torch.arange(256, dtype=uint8)[:, None]
    blocks = torch.full((256, 1, 16), 2, dtype=uint8, device=rig.device)
    got = K.pack_mxfp4(blocks, exponents.to(rig.device)).dequantize(float32)[:, 0].cpu()
    want = torch.exp2(torch.arange(-127, 129, dtype=float64)).float()
    assert_same_values(got, want.masked_fill(want.isinf(), torch.nan))


@each_format
def test_pieces(rig, format, monkeypatch):
    """Large weights are packed and read in bands of rows, and small experts several at a time."""
    monkeypatch.setattr(_weights, "AT_ONCE", 128 * 160)
    for shape in [(392, 160), (2, 264, 160), (5, 48, 160)]:
        assert_packs(rig, checkpoint(rig, format, shape))
        if format == "int4":
            assert_packs(rig, checkpoints.int4(rig, shape, float16, "gptq", 32, True, True))


@each_format
def test_slices_of_a_checkpoint_that_requires_grad(rig, format):
    weight = checkpoint(rig, format, (2, 16, 160))

    def strided(tensor):
        pairs = torch.stack([tensor.view(uint8) if tensor.itemsize == 1 else tensor] * 2, -1)
        return pairs.view(tensor.dtype)[..., 0].requires_grad_(tensor.dtype == float32)

    packed = weight.packer(*(strided(t) for t in weight.tensors), **weight.options)
    assert_same_values(packed.dequantize(float32), weight.values().float())
    assert not packed.dequantize().requires_grad


@each_format
@each_outer
def test_memory(rig, format, outer):
    weight = checkpoint(rig, format, (*outer, 136, 288), float16)
    packed = weight.pack(rig.device)
    held = (part.untyped_storage() for part in packed._parts if torch.is_tensor(part))
    assert sum(storage.nbytes() for storage in held) == packed.nbytes
    assert packed.nbytes <= sum(each.nbytes for each in weight.tensors)


@each_format
def test_empty_weights(rig, format):
    for shape in [(0, 32), (8, 0), (0, 8, 32)]:
        assert_packs(rig, checkpoint(rig, format, shape))


@each_format
def test_the_meta_device(rig, format):
    weight = checkpoint(rig, format, (16, 160))
    for packed in (weight.pack("meta"), weight.pack().to("meta")):
        assert packed.dequantize().shape == (16, 160)
        assert K.linear(torch.empty(3, 160, device="meta"), packed).shape == (3, 16)


@each_format
def test_copies_and_moves(rig, format):
    """fp8 rows keep their padding, and one scale stays one."""
    shape = 2, 16, checkpoints.fit(format, 136)
    weight = (
        checkpoints.fp8(rig, shape, "one") if format == "fp8" else checkpoint(rig, format, shape)
    )
    packed = weight.pack("cpu")

    def layout(each):
        return [part.stride() if torch.is_tensor(part) else part for part in each._parts]

    for other in (packed.to(rig.device), copy.copy(packed), deep := copy.deepcopy([packed])[0]):
        assert_same_bits(other.dequantize().cpu(), packed.dequantize())
        assert (other.nbytes, layout(other)) == (packed.nbytes, layout(packed))
    assert layout(packed.to("meta")) == layout(packed)
    assert packed.to(rig.device).device == rig.device
    assert packed.to("cpu")._parts[0].data_ptr() == packed._parts[0].data_ptr()
    assert deep._parts[0].data_ptr() != packed._parts[0].data_ptr()


def test_the_layout_is_no_stored_format(rig):
    packed = checkpoint(rig, "int4", (8, 32)).pack("cpu")
    assert isinstance(packed, K.PackedWeight)
    assert repr(packed) == "PackedWeight(int4, [8, 32], device=cpu)"
    for save in (pickle.dumps, lambda value: torch.save({"weight": value}, io.BytesIO())):
        with pytest.raises(TypeError, match="cannot be pickled or saved"):
            save(packed)
    with pytest.raises(TypeError, match="comes from pack_awq"):
        K.PackedWeight()


class Block(torch.nn.Module):
    """Every format, as attributes of a module."""

    def __init__(self, rig):
        super().__init__()

        def packed(format, *shape):
            return checkpoint(rig, format, shape, bfloat16).pack(rig.device)

        self.layers = [packed(format, 128, 64) for format in FORMATS]
        self.layers.append(checkpoints.fp8(rig, (16, 64), "one").pack(rig.device))
        self.experts = [(packed(f, 4, 64, 64), packed(f, 4, 64, 32)) for f in FORMATS]
        shapes = (2, 4, 8, 64), (2, 4, 64, 8)
        self.lora = [rig.normal(*s, dtype=bfloat16, std=0.1).to(rig.device) for s in shapes]

    def forward(self, x, weights, ids):
        lora = K.ExpertLora(ids[:, 0], gate_up=self.lora)
        results = [K.linear(x[None], weight, activation="silu") for weight in self.layers]
        return results + [K.moe_experts(x, *pair, weights, ids, lora=lora) for pair in self.experts]

    @staticmethod
    def arguments(rig, tokens):
        routing = rig.normal(tokens, 2), rig.integers(0, 4, tokens, 2)
        return Call(None, rig.normal(tokens, 64, dtype=bfloat16), *routing).tensors(rig.device)


@pytest.mark.compile
def test_one_compiled_graph_serves_any_tokens_and_weights(rig):
    torch.compiler.reset()
    first = Block(rig)
    compiled = torch.compile(Block.forward, fullgraph=True, dynamic=True)
    with torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1):
        for tokens, stance in [(5, "default"), (19, "fail_on_recompile")]:
            block, arguments = copy.deepcopy(first), Block.arguments(rig, tokens)
            with torch.compiler.set_stance(stance):
                got = compiled(block, *arguments)
            assert_all_same_bits(got, block(*arguments))


@pytest.mark.accelerator
@pytest.mark.parametrize("tokens", [1, 40, 3000])
def test_graph_replay(rig, tokens):
    block, arguments = Block(rig), Block.arguments(rig, tokens)
    block(*arguments)
    replay, results = capture(rig.device, lambda: block(*arguments))
    for target, source in zip(arguments, Block.arguments(rig, tokens), strict=True):
        target.copy_(source)
    replay()
    assert_all_same_bits(results, block(*arguments))


def _t(dtype, *shape):
    return torch.zeros(shape, dtype=dtype)


_AWQ = dict(qweight=_t(int32, 256, 2), scales=_t(float16, 2, 16), zeros=_t(int32, 2, 2))
_GOOD = {
    K.pack_awq: _AWQ,
    K.pack_gptq: _AWQ | dict(qweight=_t(int32, 32, 16)),
    K.pack_fp8: dict(codes=_t(FP8, 16, 256), scales=_t(float32, 16)),
    K.pack_mxfp4: dict(blocks=_t(uint8, 16, 3, 16), scales=_t(uint8, 16, 3)),
}
_MANY_GROUPS = dict(scales=_t(float16, 16, 16), zeros=_t(int32, 16, 2))
_ORDERED = torch.arange(256) // 128
# fmt: off
_ERRORS = [
    (K.pack_awq, dict(qweight=_t(uint8, 256, 2)), "qweight must have dtype int32, got uint8"),
    (K.pack_awq, dict(qweight=_t(int32, 256)),
     "qweight must have shape [in, out / 8] or [experts, in, out / 8], got shape [256]"),
    (K.pack_awq, dict(qweight=_t(int32, 252, 2)),
     "qweight must have multiples of 8 for out and in, got 16 and 252"),
    (K.pack_awq, dict(qweight=_t(int32, 3, 256, 2)),
     "scales must have shape [3, groups, 16], got shape [2, 16]"),
    (K.pack_awq, dict(zeros=None), "zeros must be a tensor, got None"),
    (K.pack_awq, dict(zeros=_t(int32, 4, 2)), "zeros must have shape [2, 2], got shape [4, 2]"),
    (K.pack_awq, dict(scales=_AWQ["scales"].to("meta")),
     "scales must be on the device of qweight (cpu), got meta"),
    (K.pack_awq, _MANY_GROUPS,
     "scales must have a group for each 32, 64, 128, ... or all of the 256 inputs, got 16"),
    *((K.pack_awq, dict(group_size=size),
       f"group_size must be a power of two from 32 up, or -1, got {size}")
      for size in (0, 16, 192)),
    (K.pack_awq, dict(group_size=64), "scales must have 4 groups, got 2"),
    (K.pack_awq, dict(group_size=-1), "scales must have one group, got 2"),
    (K.pack_awq, dict(group_size=128.0), "group_size must be an integer or None, got float"),
    (K.pack_gptq, dict(checkpoint_format="marlin"), "checkpoint_format must be 'gptq', 'gptq_v2'"),
    (K.pack_gptq, dict(checkpoint_format="compressed-tensors"),
     "scales must have shape [32, groups], got shape [2, 16]"),
    (K.pack_gptq, dict(g_idx=_ORDERED[:-1]), "g_idx must have shape [256], got shape [255]"),
    (K.pack_gptq, dict(g_idx=_ORDERED.roll(1).index_fill(0, torch.tensor(0), 0)),
     "g_idx must put 128 channels into each group but the last, got uneven groups. Act-order"),
    (K.pack_gptq, dict(g_idx=_ORDERED, **_MANY_GROUPS), "got 16 groups. Act-order groups are"),
    (K.pack_fp8, dict(codes=_t(torch.float8_e5m2, 16, 256)),
     "codes must have dtype float8_e4m3fn or float8_e4m3fnuz, got float8_e5m2"),
    (K.pack_fp8, dict(scales=_t(float32, 1, 2)),
     "scales must have one element, or shape [16], without block, got shape [1, 2]"),
    (K.pack_fp8, dict(codes=_t(FP8, 4, 16, 256)),
     "scales must have one element, one for each of 4 experts, or shape [4, 16], without block"),
    (K.pack_fp8, dict(block=(128, 128)), "scales must have shape [1, 2], got shape [16]"),
    (K.pack_fp8, dict(block=(64, 64)), "block must be None or (128, 128), got (64, 64)"),
    (K.pack_fp8, dict(block=128), "block must be a tuple of 2 integers or None, got int"),
    (K.pack_mxfp4, dict(blocks=_t(uint8, 16, 48)),
     "blocks must have shape [out, in / 32, 16] or [experts, out, in / 32, 16], got shape"),
    (K.pack_mxfp4, dict(scales=_t(uint8, 3, 16)), "scales must have shape [16, 3], got shape [3,"),
]
# fmt: on


@pytest.mark.parametrize(("packer", "changes", "error"), _ERRORS)
def test_errors(packer, changes, error):
    packer(**_GOOD[packer])
    with pytest.raises(RuntimeError, match=f"^{packer.__name__}: ") as caught:
        packer(**_GOOD[packer] | changes)
    assert error in str(caught.value)
