"""Each op's own examples as calls, for the tests of what holds for every op.

A sample draws new values each time, in shapes that depend on the token count alone.
"""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from kernels_common import ALL_OPS
from kernels_common._examples import Data

from .calls import Arg, Call
from .cases import FLOATS
from .layouts import LARGE_BYTE

SAMPLES = {
    "-".join(filter(None, (op.name, variant))): (op, options)
    for op in ALL_OPS.values()
    for variant, options in {"": {}, **op.examples.variants}.items()
}
each_sample = pytest.mark.parametrize("name", SAMPLES)


class Sample(Call):
    def __init__(self, op, arguments):
        # An amax skips NaN, the usual guard of an input.
        quantises = any(p.written and torch.float8_e4m3fn in p.tensor.dtypes for p in op.parameters)

        def wrapped(role, value):
            guarded = quantises and not role.writes and value.is_floating_point()
            return Arg(value, role.writes, role.strides, LARGE_BYTE if guarded else None)

        self.op = op
        values = (
            tree_map_only(
                torch.Tensor, lambda value, p=p: wrapped(p.tensor, value), arguments[p.name]
            )
            for p in op.parameters
        )
        super().__init__(op.call, *values)

    def named(self, tensors):
        """The arguments by name, with `tensors` in the places of `self.args`."""
        return dict(zip((p.name for p in self.op.parameters), self.bind(tensors)[0], strict=True))

    def assert_agree(self, got, want):
        """Compares two lists of results by the op's tolerance."""

        def arguments(results):
            results = iter(results)
            return self.named(
                next(results) if arg.written else arg.values.to(want[0].device) for arg in self.args
            )

        assert len(got) == len(want)
        assert not (problem := self.op.disagreement(arguments(got), arguments(want))), problem


def data_types(op):
    """The types of data that the op's signature allows."""
    choices = [p.tensor.dtypes for p in op.parameters if p.tensor]
    return [d for d in FLOATS if all(d in each for each in choices if torch.bfloat16 in each)]


def sample(rig, name, tokens, dtype=torch.bfloat16, index_type=torch.int32, **changes):
    """An op that does not take `dtype` gets bf16."""
    op, options = SAMPLES[name]
    dtype = dtype if dtype in data_types(op) else torch.bfloat16
    data = Data(rig.home, rig.random.getrandbits(32), dtype, index_type)
    call = Sample(op, op.example(data, tokens, **options | changes))
    rig.note(name, call)
    return call
