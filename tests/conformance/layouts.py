"""Puts a tensor into memory that is laid out in a chosen way and fenced with guard bytes."""

import math
from dataclasses import dataclass

import torch

from .compare import bits

GUARD_BYTES = 512
NAN_BYTE = 0xFF  # NaN in every float type; in e4m3fnuz -240, which is past the clamp
FINITE_BYTE = 0xA5  # a small number in every float type, and a large negative integer
LARGE_BYTE = 0x7B  # over 60,000 in fp16, bf16 and fp32


@dataclass(frozen=True)
class Layout:
    name: str
    shift: int = 0  # bytes past an aligned address, rounded up to an element
    pad: bool = False  # outer strides are multiples of 16 bytes, with a gap
    skew: int | None = None  # the dimension whose stride is one element longer
    transpose: bool = False  # the first dimension is the innermost
    guard: int = GUARD_BYTES  # on each side

    def strides(self, shape, item_size):
        order = range(len(shape)) if self.transpose else range(len(shape) - 1, -1, -1)
        strides, extent, vector = [0] * len(shape), 1, 16 // item_size
        for depth, dim in enumerate(order):
            if self.pad and depth:
                extent = (math.ceil(extent / vector) + 1) * vector
            strides[dim] = extent + (dim == self.skew)
            extent = strides[dim] * max(shape[dim], 1)
        return strides

    def suits(self, arg):
        dims = arg.values.dim()
        if self.skew is not None and self.skew >= dims:
            return False
        if self.transpose or self.skew == dims - 1:
            return arg.strides == "any" and dims > self.transpose
        return arg.strides != "dense" or not (self.pad or self.skew is not None)


@dataclass(frozen=True)
class Nesting:
    """A layout made for one tensor: its dimensions in any order, with any gaps."""

    order: tuple  # of the dimensions, from the innermost
    gaps: tuple  # the elements that each of those strides is longer by
    unit: int = 1  # outer strides are rounded up to a multiple of this
    shift: int = 0
    guard = GUARD_BYTES

    @property
    def name(self):
        return repr(self)

    def strides(self, shape, item_size):
        strides, extent = [0] * len(shape), 1
        for dim, gap in zip(self.order, self.gaps, strict=True):
            strides[dim] = extent + gap
            extent = math.ceil(strides[dim] * max(shape[dim], 1) / self.unit) * self.unit
        return strides

    def suits(self, arg):
        return True


DENSE = Layout("dense")
PADDED = Layout("padded", pad=True)
# A sanitizer cannot tell guard bytes from the tensor. Here it sees a read that changes no result.
BARE = Layout("bare", guard=0)
# Each breaks one assumption that a 16-byte path makes.
AWKWARD = (
    Layout("one element off", shift=1),
    Layout("8 bytes off", shift=8),
    *(Layout(f"odd stride {dim}", skew=dim) for dim in range(3)),
    Layout("transposed", transpose=True),
)


def guard_byte(arg):
    """A byte that shows in the results if it is read, and changes if it is added to."""
    if arg.around is not None:
        return arg.around
    if arg.written:
        return FINITE_BYTE
    return NAN_BYTE if arg.values.is_floating_point() else 0


def view_in(memory, arg, strides, offset=0):
    """Copies `arg` into the bytes `memory`, with `strides` and `offset` in elements."""
    view = memory.view(arg.values.dtype).as_strided(arg.values.shape, strides, offset)
    bits(view).copy_(bits(arg.values))
    return view


def place(arg, layout, device):
    """Returns a copy of `arg`, and all the bytes of the memory that it lies in."""
    shape, item_size = arg.values.shape, arg.values.element_size()
    layout = layout if layout.suits(arg) else DENSE
    strides = layout.strides(shape, item_size)
    span = max((size * stride for size, stride in zip(shape, strides, strict=True)), default=1)
    offset = math.ceil((layout.guard + layout.shift) / item_size)
    size = (offset + span) * item_size + layout.guard
    memory = torch.full((size,), guard_byte(arg), dtype=torch.uint8, device=device)
    return view_in(memory, arg, strides, offset), memory


def outer_views(rig, *tensors):
    """Device copies of 4-D tensors, whose outer dimensions merge in some, all or none of them."""

    def copy(tensor, order, gaps):
        sizes = [size + (dim in gaps) for dim, size in enumerate(tensor.shape)]
        memory = torch.empty_permuted(sizes, (*order, 3), dtype=tensor.dtype, device=rig.device)
        return memory[tuple(map(slice, tensor.shape))].copy_(tensor)

    plain = (0, 1, 2), ()
    for odd in [((0, 1, 2), gaps) for gaps in ((1,), (2,), (1, 2, 3))] + [((2, 0, 1), ())]:
        for chosen in range(len(tensors)):
            yield [copy(each, *(odd if i == chosen else plain)) for i, each in enumerate(tensors)]
