"""The layouts of weights, which csrc/launch/linear.h defines, in plain PyTorch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, float32, int32, uint8

from ._fp8 import widen
from ._tolerance import bits

BLOCK = 128  # rows and columns that share an fp8 scale
RUN = 32  # 4-bit codes that lie in four words
ONE_GROUP = 31  # the group shift of a scale for the whole column
# Weights are packed and decoded in pieces of about this many values.
AT_ONCE = 2**24


class Weight(NamedTuple):
    """An op's tensors for one weight. All have a leading dimension of experts, or none has."""

    codes: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None
    group_shift: int = 0

    @property
    def is_fp8(self) -> bool:
        return self.codes.itemsize == 1

    @property
    def has_blocks(self) -> bool:
        return self.is_fp8 and self.scales is not None and self.scales.dim() == self.codes.dim()

    def experts(self, chosen: Tensor | slice | None) -> "Weight":
        """These experts. None adds their dimension to a single matrix."""
        codes = bits(self.codes)[chosen].view(self.codes.dtype)
        scales, zeros, order = (None if part is None else part[chosen] for part in self[1:4])
        return Weight(codes, scales, zeros, order, self.group_shift)

    def values(self, rows: slice, columns: int, dtype: torch.dtype = float32) -> Tensor:
        """These rows, which start at a block, with the columns as they are stored. The result is
        exact or in fp32, but int4's scales and values are rounded to `dtype`."""
        codes, scales = self.codes[..., rows, :], self.scales
        if scales is None:
            return codes
        if self.is_fp8:
            if not self.has_blocks:
                return fp8_values(codes, scales[..., rows, None])
            blocks = torch.arange(rows.start, rows.stop, device=codes.device) // BLOCK
            return fp8_values(codes, scales[..., blocks, :])
        nibbles, scales = from_runs(codes)[..., :columns], scales[..., rows].mT
        if scales.dtype == uint8:
            return _by_group(_e2m1(nibbles), _e8m0(scales), RUN)
        group = 1 << self.group_shift
        if self.zeros is None:
            steps = nibbles.float().sub_(8)
        else:
            zeros = unpack(self.zeros[..., rows.start // 8 : rows.stop // 8]).mT
            steps = nibbles.float().sub_(_spread(zeros, group, columns))
        return _by_group(steps, scales.to(dtype), group).to(dtype)


def fp8_values(codes: Tensor, scales: Tensor) -> Tensor:
    """In fp32, from a scale for each row or for each of its blocks."""
    values = widen(codes.view(torch.int8), codes.dtype)
    return values.mul_(scales) if scales.shape[-1] == 1 else _by_group(values, scales, BLOCK)


def pieces(experts: int, rows: int, columns: int) -> Iterator[tuple[slice, slice]]:
    """Experts and rows that cover a weight."""
    together = max(AT_ONCE // max(rows * columns, 1), 1)
    for first in range(0, experts, together):
        yield from ((slice(first, first + together), band) for band in bands(rows, columns))


def bands(rows: int, columns: int) -> Iterator[slice]:
    step = max(AT_ONCE // max(columns, 1) // BLOCK, 1) * BLOCK
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def unpack(words: Tensor) -> Tensor:
    """Each word or byte as its nibbles in uint8, the lowest first."""
    pairs = words.new_empty(words.shape).copy_(words).flatten().view(uint8)
    nibbles = torch.stack((pairs & 15, pairs >> 4), -1)
    return nibbles.view(*words.shape[:-1], 2 * words.itemsize * words.shape[-1])


def pack(nibbles: Tensor) -> Tensor:
    """Each eight nibbles as an int32 word."""
    low, high = nibbles.reshape(nibbles.numel() // 2, 2).unbind(1)
    return (low | high << 4).view(int32).view(*nibbles.shape[:-1], nibbles.shape[-1] // 8)


def to_runs(nibbles: Tensor) -> Tensor:
    """Column `8 * j + 2 * w + h` of a run goes to nibble `4 * h + j` of word `w`."""
    padded = torch.nn.functional.pad(nibbles, (0, -nibbles.shape[-1] % RUN))
    return pack(padded.reshape(-1, 4, 8).mT.reshape(padded.shape))


def from_runs(words: Tensor) -> Tensor:
    nibbles = unpack(words)
    return nibbles.view(-1, 8, 4).mT.reshape(nibbles.shape)


def _spread(groups: Tensor, size: int, columns: int) -> Tensor:
    """A value for each column, from one for each group of them."""
    return groups[..., None].expand(*groups.shape, min(size, columns)).flatten(-2)[..., :columns]


def _by_group(values: Tensor, scales: Tensor, size: int) -> Tensor:
    return values.mul_(_spread(scales, size, values.shape[-1]))


def _e2m1(nibbles: Tensor) -> Tensor:
    """A code's sign, exponent and fraction fit into those of an fp16 number."""
    codes = nibbles.short()
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float().mul_(2.0**14)


def _e8m0(exponents: Tensor) -> Tensor:
    powers = (exponents.int() << 23).clamp_(min=1 << 22).view(float32)
    return powers.masked_fill_(exponents == 255, math.nan)
