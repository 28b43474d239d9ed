"""Random weights as each tool stores them, with the values that they stand for in float64."""

import math
from dataclasses import dataclass, field

import torch
from torch import float32, uint8

import llm_kernels as K

from .compare import bits

FP8 = torch.float8_e4m3fn
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the column of each nibble
FORMATS = ("plain", "fp8", "fp8_blocks", "int4", "mxfp4")


@dataclass
class Checkpoint:
    format: str
    packer: object
    tensors: tuple
    steps: torch.Tensor  # [..., out, in]
    scales: torch.Tensor  # broadcasts against `steps`
    options: dict = field(default_factory=dict)

    def pack(self, device=None):
        return self.packer(*(moved(each, device) for each in self.tensors), **self.options)

    def values(self, dtype=torch.float64, expert=...):
        """As they count in a product of `dtype`, before any rounding of their own."""
        scales = self.scales.expand(self.steps.shape)[expert]
        return self.steps[expert] * (scales.to(dtype) if self.format == "int4" else scales)


def moved(tensor, device):
    if tensor is None or device is None:
        return tensor
    return bits(tensor).to(device).view(tensor.dtype)


def picked(tensor, experts):
    return bits(tensor)[experts].view(tensor.dtype)


def words(nibbles, order=range(8)):
    eights = nibbles.long().unflatten(-1, (nibbles.shape[-1] // 8, 8))
    return sum(eights[..., column] << 4 * place for place, column in enumerate(order)).int()


def _positive(rig, size, *shape):
    """From a half to twice `size`."""
    return size * torch.exp2(rig.integers(-1000, 1000, *shape) / 1000)


def _deviation(shape):
    """Gives a product with normal data a deviation of about 1."""
    return max(shape[-1], 1) ** -0.5


def plain(rig, shape, dtype):
    values = rig.normal(*shape, std=_deviation(shape), dtype=dtype)
    return Checkpoint("plain", lambda weight: weight, (values,), values.double(), rig.tensor(1))


def fp8(rig, shape, scales="rows", codes_dtype=FP8):
    *outer, rows, columns = shape
    codes = rig.normal(*shape, std=32, dtype=codes_dtype)
    blocks = math.ceil(rows / 128), math.ceil(columns / 128)
    sizes = {"one": (1, 1), "rows": (rows, 1), "blocks": blocks}[scales]
    stored = spread = _positive(rig, _deviation(shape) / 32, *outer, *sizes)
    if scales != "blocks":
        return Checkpoint("fp8", K.pack_fp8, (codes, stored), codes.double(), spread)
    spread = stored.repeat_interleave(128, -2)[..., :rows, :].repeat_interleave(128, -1)
    tensors, options = (codes, stored), dict(block=(128, 128))
    spread = spread[..., :columns]
    return Checkpoint("fp8_blocks", K.pack_fp8, tensors, codes.double(), spread, options)


def int4(rig, shape, dtype, tool="awq", group=128, zero_points=True, act_order=False):
    """A group of -1 is the whole column. Only AWQ must have zero points, and has no act-order."""
    *outer, rows, columns = shape
    size = max(columns, 1) if group == -1 else group
    groups = math.ceil(columns / size)
    codes = rig.integers(0, 16, *shape)
    zeros = rig.integers(*((0, 16) if zero_points else (8, 9)), *outer, rows, groups)
    scales = _positive(rig, _deviation(shape) / 6, *outer, rows, groups).to(dtype)
    places = rig.normal(*outer, columns).argsort()
    g_idx = (places if act_order else places.sort().values) // size
    by_column = g_idx[..., None, :].expand(shape)
    if tool == "awq":
        tensors, options = (words(codes.mT, AWQ_ORDER), scales.mT, words(zeros.mT, AWQ_ORDER)), {}
    else:
        stored = words(zeros.mT).mT - (0x11111111 if tool == "gptq" else 0)
        tensors, options = (words(codes), scales, stored), dict(checkpoint_format=tool)
        tensors = tensors if tool == "compressed-tensors" else [each.mT for each in tensors]
        tensors = (*tensors, g_idx.int())
    return Checkpoint(
        "int4",
        K.pack_awq if tool == "awq" else K.pack_gptq,
        tuple(each.contiguous() for each in tensors),
        (codes - zeros.gather(-1, by_column)).double(),
        scales.gather(-1, by_column),
        options,
    )


def mxfp4(rig, shape):
    *outer, columns = shape
    codes = rig.integers(0, 16, *outer, columns // 32, 32, dtype=torch.int64)
    middle = 127 + round(math.log2(_deviation(shape) / 4))
    exponents = rig.integers(middle - 1, middle + 2, *outer, columns // 32, dtype=uint8)
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).to(uint8)
    steps = rig.tensor(E2M1, torch.float64)[codes].flatten(-2)
    scales = torch.exp2(exponents.double() - 127).repeat_interleave(32, -1)
    return Checkpoint("mxfp4", K.pack_mxfp4, (blocks, exponents), steps, scales)


def fit(format, size):
    """The nearest number of inputs that the format can have."""
    return size + -size % 32 if format == "mxfp4" else size


def checkpoint(rig, format, shape, dtype=float32):
    """One of the format's usual kinds."""
    if format == "plain":
        return plain(rig, shape, dtype)
    if format == "int4":
        tool, zero_points = rig.random.choice([("awq", True), ("gptq", False)])
        return int4(rig, shape, dtype, tool, zero_points=zero_points)
    if format == "mxfp4":
        return mxfp4(rig, shape)
    return fp8(rig, shape, "blocks" if format == "fp8_blocks" else "rows")
