"""Every op on drawn shapes, strides, offsets, dtypes and index values.

The examples follow from `--property-seed`. `--property-examples` makes a long run.
"""

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

from kernels_common import OPS

from .drawn import DrawnRig
from .properties import PROPERTIES


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("examples", "longest", "elements"),
    [
        pytest.param(5, 136, 2**11, id="small"),
        # Past every size at which a backend changes kernels.
        pytest.param(14, 70_001, 2**22, id="large", marks=pytest.mark.large),
    ],
)
def test_property(device, pytestconfig, op, examples, longest, elements):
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
        PROPERTIES[op](DrawnRig(device, data, longest, elements))

    holds()
