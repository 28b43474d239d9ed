"""The cases of `llm-kernels bench` cover every op, and its comparison can tell right from wrong."""

from copy import copy
from dataclasses import replace

import pytest

from kernels_common import OPS
from llm_kernels._cases import cases
from llm_kernels._compare import disagreement

CASES = {case.op.name: case for case in reversed(list(cases((32,))))}


@pytest.mark.parametrize("name", OPS)
def test_the_backend_agrees_and_an_idle_one_does_not(name, device):
    case = CASES[name]
    assert disagreement(case, device) is None
    idle = copy(case.op)
    idle.overload = Idle(case.op.overload)
    assert "Mismatched elements" in disagreement(replace(case, op=idle), device)


class Idle:
    """An overload that writes nothing."""

    def __init__(self, overload):
        self._schema = overload._schema

    def __call__(self, *arguments):
        pass
