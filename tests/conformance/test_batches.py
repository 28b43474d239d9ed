"""A row's bits do not depend on its batch, although a backend may choose a kernel by its size."""

import pytest
import torch

import llm_kernels as K

from .compare import assert_same_bits


@pytest.mark.parametrize(
    ("rows", "hidden"),
    [
        (24, 2056),
        (280, 200),
        (128, 1016),
        (1040, 776),
        pytest.param(4000, 264, marks=pytest.mark.large),
        pytest.param(1200, 2880, marks=pytest.mark.large),
        pytest.param(300, 16_384, marks=pytest.mark.large),
        pytest.param(40_000, 200, marks=pytest.mark.large),
    ],
)
def test_norm(rig, rows, hidden):
    """In fp16, a change in the last bit of a row's factor moves one element in about 8,000."""
    x = rig.normal(rows, hidden, dtype=torch.float16).to(rig.device)
    weight = rig.normal(hidden, dtype=x.dtype).to(rig.device)
    parts = [K.rms_norm(part, weight, 1e-6) for part in x.chunk(8)]
    assert_same_bits(K.rms_norm(x, weight, 1e-6), torch.cat(parts))
