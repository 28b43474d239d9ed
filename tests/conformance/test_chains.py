"""Consecutive launches that share memory, replayed back to back in a graph.

A backend may let a kernel start before its predecessor has finished. So each op runs right before
and right after another of our kernels that writes what it reads, or reads what it writes. That
neighbour is a moe_sum used as a copy which is slow to read its source and slow to write its target.
"""

import math

import pytest
import torch

import llm_kernels as K

from .compare import assert_all_same_bits, bits
from .graphs import capture, synchronize
from .layouts import DENSE, GUARD_BYTES, view_in
from .samples import each_sample, sample

pytestmark = pytest.mark.accelerator


class Block:
    """Some of a call's tensors, packed as fp32 words in the last slot of a moe_sum's input."""

    def __init__(self, args, device):
        sizes = [math.ceil(arg.values.nbytes / GUARD_BYTES) * GUARD_BYTES for arg in args]
        slots = 64 if sum(sizes) < 2**20 else 8
        self.slots = torch.zeros(1, slots, sum(sizes) // 4, device=device)
        self.words = self.slots[:, -1]
        memory = self.words.view(torch.uint8)
        self.tensors = []
        for position, arg in enumerate(args):
            size = arg.values.element_size()
            offset = (memory.storage_offset() + sum(sizes[:position])) // size
            self.tensors.append(view_in(memory, arg, DENSE.strides(arg.values.shape, size), offset))

    def copy_from(self, source):
        """Exact, but for words that are NaN or -0, which change in the same way every time."""
        K.moe_sum(source.slots, out=self.words)


def chain(rig, name, tokens):
    """Returns the launches, and all the memory that they use."""
    call, *others = (sample(rig, name, tokens) for _ in range(5))

    def block(call, written):
        return Block([arg for arg in call.args if arg.written == written], rig.device)

    first, second, *fresh = (block(each, written=False) for each in (call, *others))
    out, *saved = (block(call, written=True) for _ in range(5))
    moved = block(call, written=False)

    def op(inputs):
        sources = {False: iter(inputs.tensors), True: iter(out.tensors)}
        tensors = [next(sources[arg.written]) for arg in call.args]
        return lambda: call(tensors)

    def copy(target, source):
        return lambda: target.copy_from(source)

    launches = [
        copy(first, fresh[0]),
        op(first),  # reads what was just written
        copy(saved[0], out),  # reads what the op just wrote
        op(second),  # overwrites what was just read
        copy(second, fresh[1]),  # overwrites what the op just read
        copy(saved[1], out),
        op(first),
        op(second),  # overwrites its own outputs, and reuses its own scratch memory
        copy(saved[2], out),
        copy(out, saved[0]),
        op(second),  # overwrites, or updates, what was just written
        copy(second, fresh[2]),
        op(first),  # depends on neither neighbour, yet must keep them in order
        copy(moved, second),
        copy(saved[3], out),
    ]
    return launches, [each.words for each in (first, second, moved, out, *saved)]


@each_sample
@pytest.mark.parametrize("tokens", [1, 24, 300, 4100])
def test_dependent_launches(rig, name, tokens):
    # A single token may draw no adapter or no expert, and then all its results are the same.
    for _ in range(4):
        launches, memory = chain(rig, name, tokens)
        initial = [words.clone() for words in memory]
        for launch in launches:
            launch()
            synchronize(rig.device)
        want = [words.clone() for words in memory]
        if not torch.equal(bits(want[-4]), bits(want[-3])):
            break
    else:
        pytest.fail("stale results would go unseen")

    replay, _ = capture(rig.device, lambda: [launch() for launch in launches])
    for _ in range(5):
        for words, start in zip(memory, initial, strict=True):
            bits(words).copy_(bits(start))
        replay()
        assert_all_same_bits(memory, want, "differs from the same launches one at a time")
