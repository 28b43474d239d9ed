"""Makes seeded test data, and runs calls with every check that applies to all ops."""

import functools
import math
import random

import torch

from .calls import Arg, use_reference
from .cases import hostile_indices
from .compare import assert_all_same_bits, assert_same_bits, bits
from .layouts import DENSE, FINITE_BYTE, NAN_BYTE, PADDED, place

POOL_SIZE = 4_999_999  # a prime, so that no two rows of a larger tensor are alike


@functools.cache
def _pools(device):
    """Random numbers drawn once on the CPU: cheap to slice, and the same on every device."""
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(POOL_SIZE, generator=generator)
    whole = torch.randint(2**62, (POOL_SIZE,), generator=generator)
    return normal.to(device), whole.to(device)


class Rig:
    """Data and expected results live on `home`; only `run` touches the device under test."""

    def __init__(self, device, seed, data_on_cpu=False, in_order=False):
        self.device = device
        self._runs = 1 if in_order else 2
        # Other accelerators may lack float64 or fp8 casts.
        self.home = device if device.type == "cuda" and not data_on_cpu else torch.device("cpu")
        self.random = random.Random(seed)
        self._normal, self._whole = _pools(self.home)
        self._last = None

    def _draw(self, pool, shape):
        count = math.prod(shape)
        if count >= POOL_SIZE:
            pool = pool.repeat(count // POOL_SIZE + 1)
        start = self.random.randrange(len(pool) - count)
        return pool[start : start + count].view(shape)

    def normal(self, *shape, dtype=torch.float32, std=1.0):
        return (self._draw(self._normal, shape) * std).to(dtype)

    def integers(self, low, high, *shape, dtype=torch.int32):
        return (self._draw(self._whole, shape) % (high - low) + low).to(dtype)

    def tensor(self, values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=self.home)

    def spoil(self, indices, limit):
        """Replaces every third entry with a value outside [0, limit)."""
        hostile = self.tensor(hostile_indices(limit, indices.dtype), indices.dtype)
        spoiled = indices.flatten().clone()
        count = len(spoiled[1::3])
        spoiled[1::3] = hostile.repeat(count // len(hostile) + 1)[:count]
        return spoiled.view(indices.shape)

    def output(self, *shape, dtype, strides="rows"):
        """An output argument, poisoned so that an element left unwritten cannot pass."""
        poison = NAN_BYTE if dtype.is_floating_point else FINITE_BYTE
        size = max(math.prod(shape), 1) * dtype.itemsize
        memory = torch.full((size,), poison, dtype=torch.uint8, device=self.home)
        values = memory.view(dtype)[: math.prod(shape)].view(shape)
        return Arg(values, written=True, strides=strides)

    def note(self, call, *details):
        """Sets what a failure will name."""
        self._last = (call, *details)

    @property
    def last_call(self):
        return self._last and "; ".join(map(str, self._last))

    def choose_layouts(self, args):
        """The same aligned layout for each tensor."""
        return [self.random.choice((DENSE, PADDED))] * len(args)

    def run(self, call, layouts=None):
        """Returns the results of `call`, with one layout for each tensor or else the rig's choice.

        Checks that no byte outside the outputs changes, and that a second run gives the same bits.
        """
        layouts = layouts or self.choose_layouts(call.args)
        self.note(call, [layout.name for layout in layouts])
        placed = [place(*pair, self.device) for pair in zip(call.args, layouts, strict=True)]
        tensors, memories = zip(*placed, strict=True)
        before = [memory.clone() for memory in memories]
        runs = []
        for _ in range(self._runs):
            runs.append([Arg(result).copy_to(self.home) for result in call(tensors)])
            for arg, tensor in zip(call.written(call.args), call.written(tensors), strict=True):
                bits(tensor).copy_(bits(arg.values))
        assert_all_same_bits(memories, before, "a byte outside the outputs changed")
        assert_all_same_bits(runs[-1], runs[0], "the second run differs from the first")
        return runs[0]

    def reference(self, call):
        """The results of `call` when the spec's reference serves it."""
        tensors = call.tensors(self.home)
        with use_reference():
            return call(tensors)

    def run_exact(self, call, compare=assert_same_bits):
        """Like `run`, and the results must equal the reference's."""
        results = self.run(call)
        for got, want in zip(results, self.reference(call), strict=True):
            compare(got, want)
        return results
