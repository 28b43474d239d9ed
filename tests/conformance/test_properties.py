"""Every op on drawn shapes, strides, offsets, dtypes and index values.

The examples follow from `--property-seed`. `--property-examples` makes a long run.
"""

from contextlib import suppress

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

from kernels_common import ALL_OPS
from kernels_common._signature import Values

from .drawn import DrawnRig
from .properties import PROPERTIES
from .samples import SAMPLES, Sample, sample


def drawn_example(rig, name):
    """The op's own example with one size changed, if the op allows that, against its reference."""
    op = ALL_OPS[name]
    variant = rig.pick(*(key for key, (each, _) in SAMPLES.items() if each is op))
    basics = variant, rig.size(0, rig.elements // 2**11 + 8), rig.float_type(), rig.index_type()
    arguments, sizes = None, {k: v for k, v in op.examples.defaults.items() if type(v) is int}
    size = rig.pick(*sizes)
    for changes in ({}, {size: rig.size(1, 2 * sizes[size] + 8)}):
        with suppress(*[RuntimeError] * len(changes)):
            call = sample(rig, *basics, **changes)
            op.check(*call.named(arg.values for arg in call.args).values())
            arguments = call.named(arg.values for arg in call.args)
    for parameter in (p for p in op.parameters if p.marked(Values)):
        if (indices := arguments[parameter.name]) is not None:
            indices = arguments[parameter.name] = rig.hostile(indices.contiguous(), 0)
            if parameter.distinct:
                ordered, order = indices.sort()
                indices[order[1:][ordered[1:] == ordered[:-1]]] = -1
    call = Sample(op, arguments)
    call.assert_agree(rig.run(call), rig.reference(call))


@pytest.mark.parametrize(
    ("op", "own"), [*((op, False) for op in ALL_OPS), *((op, True) for op in PROPERTIES)]
)
@pytest.mark.parametrize(
    ("examples", "longest", "elements"),
    [
        pytest.param(5, 136, 2**11, id="small"),
        # Past every size at which a backend changes kernels.
        pytest.param(14, 70_001, 2**22, id="large", marks=pytest.mark.large),
    ],
)
def test_property(device, pytestconfig, op, own, examples, longest, elements):
    # Shrinking takes up to minutes, and a fault may leave an accelerator unusable.
    shrink = [Phase.shrink] if pytestconfig.getoption("backend") == "cpu" else []

    @hypothesis.seed(f"{op} {pytestconfig.getoption('property_seed')}")
    @hypothesis.settings(
        max_examples=pytestconfig.getoption("property_examples") or examples,
        phases=[Phase.generate, *shrink],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(st.data())
    def holds(data):
        rig = DrawnRig(device, data, longest, elements)
        PROPERTIES[op](rig) if own else drawn_example(rig, op)

    holds()
