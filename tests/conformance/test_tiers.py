"""The composites, and the docs' account of the backend's tiers."""

import pytest
from torch._subclasses import FakeTensorMode

from devtools import derived
from kernels_common import ALL_OPS
from kernels_common._tiers import tiers_of

from .compare import assert_all_same_bits
from .graphs import capture
from .samples import SAMPLES, sample

each_composite = pytest.mark.parametrize("name", [n for n in SAMPLES if SAMPLES[n][0].composite])


def test_the_tiers_are_those_in_the_docs(device, pytestconfig):
    name = pytestconfig.getoption("backend").removesuffix("-interpreted")
    found = {op.name: tiers_of(op, device.type) for op in ALL_OPS.values()}
    assert all(found.values()) or name not in derived.BACKENDS
    assert name not in derived.BACKENDS or found == derived.tiers_in(name)


@each_composite
def test_a_composite_reads_no_value(rig, name):
    """A fake tensor has none, so reading one raises."""
    call = sample(rig, name, 5)
    tensors = call.tensors("cpu")
    with FakeTensorMode() as mode:
        call.op.composite(*call.named(map(mode.from_tensor, tensors)).values())


@pytest.mark.accelerator
@each_composite
def test_a_composite_runs_in_a_graph(rig, name):
    call = sample(rig, name, 5)
    eager, replayed = call.tensors(rig.device), call.tensors(rig.device)
    call.op.composite(*call.named(eager).values())
    replay, _ = capture(rig.device, lambda: call.op.composite(*call.named(replayed).values()))
    replay()
    assert_all_same_bits(replayed, eager)
