"""Whether strided tensors can share memory. csrc/binding/overlap.h is the same rule in C++.

Both tests are sound, not exact: they accept no true overlap, and may refuse an exotic layout.
"""

from typing import NamedTuple

import torch

from ._checks import Arg, join


class Footprint(NamedTuple):
    """The bytes of a tensor that has elements."""

    start: int
    item_size: int
    steps: list[tuple[int, int]]  # (size, stride in bytes) of each dimension longer than 1

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Footprint":
        item_size = tensor.element_size()
        dims = zip(tensor.shape, tensor.stride(), strict=True)
        steps = [(size, stride * item_size) for size, stride in dims if size > 1]
        return cls(tensor.data_ptr(), item_size, steps)

    def extent(self, period: int = 0) -> int:
        """Bytes from first to last, leaving out strides that are multiples of a `period`."""
        return self.item_size + sum(
            (size - 1) * stride for size, stride in self.steps if not period or stride % period
        )


def may_overlap_itself(footprint: Footprint) -> bool:
    """False if each stride steps over all that the smaller strides reach."""
    reach = footprint.item_size
    for size, stride in sorted(footprint.steps, key=lambda step: step[1]):
        if stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def may_overlap(a: Footprint, b: Footprint) -> bool:
    """False if the byte ranges are disjoint, outright or modulo a stride of either tensor.

    The second case admits slices that interleave, such as the q and k of a fused qkv.
    """
    distance = b.start - a.start
    if distance >= a.extent() or -distance >= b.extent():
        return False
    return not any(
        period and a.extent(period) <= distance % period <= period - b.extent(period)
        for _, period in a.steps + b.steps
    )


def _begins(arg: Arg, wider: Arg) -> bool:
    return (
        arg.wider is wider
        and arg.tensor.data_ptr() == wider.tensor.data_ptr()
        and arg.size(-1) <= wider.size(-1)
        and all(arg.size(d) == 1 or arg.stride(d) == wider.stride(d) for d in range(arg.dim()))
    )


def check_overlaps(args: list[Arg]) -> None:
    """No output overlaps itself or another argument."""
    touched = [(a, a.tensor[..., a.used] if a.used else a.tensor) for a in args if a.numel()]
    footprints = [(arg, Footprint.of(tensor)) for arg, tensor in touched if tensor.numel()]
    for output, footprint in footprints:
        if not output.written:
            continue
        if may_overlap_itself(footprint):
            got = join("shape ", output.shape(), " with strides ", output.strides())
            output.refuse("not overlap itself", got)
        for other, others_footprint in footprints:
            if other is output or (other is output.alias and footprint == others_footprint):
                continue
            nested = _begins(output, other) or _begins(other, output)
            if not nested and may_overlap(footprint, others_footprint):
                output.refuse(f"not overlap {other.name()}", "tensors that may share memory")
