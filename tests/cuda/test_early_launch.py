"""A foreign kernel with programmatic launch is as right behind our ops as behind torch's."""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kernels_common import ALL_OPS
from kernels_common._examples import Data
from llm_kernels.compat import sglang

pytestmark = pytest.mark.skipif(
    torch.cuda.get_device_capability() < (9, 0), reason="earlier GPUs launch nothing early"
)


@triton.jit
def write_late(flag, nanoseconds):
    """Lets the next kernel start at once."""
    gdc_launch_dependents()
    end = tl.extra.cuda.globaltimer() + nanoseconds
    while tl.extra.cuda.globaltimer() < end:
        pass
    tl.store(flag, 1.0)


@triton.jit
def read_early(flag, seen):
    tl.store(seen, tl.load(flag, volatile=True))
    gdc_wait()


def sees_the_write(between):
    """Whether a kernel that reads ahead of its wait sees what was written before `between` ran."""
    flag, seen = torch.zeros(2, 1, device="cuda")
    for _ in range(2):  # the first compiles
        flag.zero_()
        write_late[(1,)](flag, 2_000_000, launch_pdl=True)
        between()
        read_early[(1,)](flag, seen, launch_pdl=True)
    return bool(seen)


def test_with_no_kernel_between_the_read_is_stale():
    assert not sees_the_write(lambda: None)


@pytest.mark.parametrize("op", ALL_OPS.values(), ids=list(ALL_OPS))
@pytest.mark.parametrize("tokens", [1, 40, 2100])
def test_what_was_written_two_kernels_back_is_complete(op, tokens):
    arguments = op.example(Data(torch.device("cuda")), tokens).values()
    assert sees_the_write(lambda: op.call(*arguments))


def overlaps(enable_pdl):
    """Whether the next kernel starts while a long norm still runs, and so finds no result yet."""
    x = torch.ones(1, 2**24, device="cuda")
    weight, out, seen = x[0], torch.empty_like(x), torch.empty(1, device="cuda")
    for _ in range(2):
        out.zero_()
        sglang.rmsnorm(x, weight, out=out, enable_pdl=enable_pdl)
        read_early[(1,)](out, seen, launch_pdl=True)
    return not seen


def test_early_launch_can_be_turned_off():
    assert (overlaps(None), overlaps(False), overlaps(True)) == (True, False, True)
    code = f"from {__name__} import overlaps; assert not overlaps(None)"
    variables = os.environ | {"LLM_KERNELS_PDL": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)
