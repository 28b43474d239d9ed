"""Each op's example at tiny sizes, for the tests of its checks to change."""

import math
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only

from kernels_common import ALL_OPS
from kernels_common._examples import Data

FP8 = torch.float8_e4m3fn
TOKENS = 6  # no other size in a good call is 6


@dataclass(frozen=True)
class Spec:
    """A tensor to be made. Strides of 0 give a huge one that takes no memory."""

    dtype: torch.dtype
    shape: tuple
    strides: tuple | None = None

    def make(self, device):
        strides = self.strides or torch.empty(self.shape, device="meta").stride()
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, strides, strict=True))
        count = reach + 1 if math.prod(self.shape) else 1
        # Valid indices, and values that every op would change.
        values = torch.full((count,), 3 if self.dtype.is_floating_point else 1).to(self.dtype)
        return values.view(torch.uint8).to(device).view(self.dtype).as_strided(self.shape, strides)


def t(dtype, *shape, strides=None):
    return Spec(dtype, shape, strides)


def _good_call(op):
    def specs(**options):
        call = op.example(Data(torch.device("cpu"), dtype=torch.float16), TOKENS, **options)
        op.check(*call.values())
        return tree_map_only(torch.Tensor, lambda tensor: t(tensor.dtype, *tensor.shape), call)

    try:
        return specs(**{name: size for name, size in _TINY.items() if name in op.examples.defaults})
    except RuntimeError:  # the op needs larger sizes
        return specs()


# The sizes that the literal errors of bad_calls.py and test_limits.py rest on.
_TINY = dict(hidden=8, width=8, columns=16, group_size=4, blocks=2, head_size=8, rotated=4, rows=5)
_TINY |= dict(experts=8, k=2, num_groups=2, kept_groups=1, block_size=4)
_TINY |= dict(adapters=2, rank=4, widths=(8, 2), segments=3, offset=1)

GOOD = {name: _good_call(op) for name, op in ALL_OPS.items()}
