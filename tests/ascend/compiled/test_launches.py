"""What an ACL graph and a server need of the launch code."""

import pytest
import torch
from ascend_host import compiler, grouped_matmul
from conformance.calls import Intercept
from conformance.rig import Rig
from conformance.samples import each_sample, sample
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from kernels_ascend import _experts
from kernels_ascend._launch import Kernel
from kernels_ascend._registration import _LAUNCHERS, run
from kernels_common import ALL_OPS, OPS

from .. import models


class NoDeviceReads(TorchDispatchMode):
    """Fails on any op that brings a value to the host, or takes a shape from values."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func is torch.ops.aten.index.Tensor:  # which has that tag for the sake of masks
            reads = any(index is not None and index.itemsize == 1 for index in args[1])
        assert not reads, f"{func} reads the device"
        result = func(*args, **(kwargs or {}))
        to_host = isinstance(result, torch.Tensor) and result.device.type == "cpu"
        assert not to_host, f"{func} reads the device"
        return result


def without_values(function, args):
    """Calls `function` on fake tensors like those in `args`, on a device that is not the host."""

    def fake(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    with FakeTensorMode():
        args = tree_map_only(torch.Tensor, fake, args)
        with NoDeviceReads(), compiler.collecting() as launched:
            function(*args)
    return launched


def run_unfused(name, *args):
    op = ALL_OPS[name]
    if name in _LAUNCHERS:
        run(name, *args)
    else:
        op._steps(lambda step, *args: run(step.name, *args), *op.completed(args))


# Triton looks at each address, though nothing here is compiled for its alignment.
@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@each_sample
@pytest.mark.parametrize("tokens", [0, 1, 300])
def test_no_op_reads_a_device_value(name, tokens):
    rig, registered = Rig(torch.device("cpu"), seed=name), []
    call = sample(rig, name, tokens, index_type=torch.int64)
    with Intercept(lambda op, args: registered.append((op.name, *args))):
        call(call.tensors(rig.device))
    for args in (args for args in registered if args[0] in OPS or args[0] in _LAUNCHERS):
        assert bool(without_values(run_unfused, args)) == (tokens > 0)


def test_grouped_experts_read_no_device_value():
    """Its activation and its sum are ops of their own."""
    grouped_matmul.stand_in()
    call = sample(Rig(torch.device("cpu"), seed=0), "moe_experts-bare", 300)
    arguments = call.named(call.tensors("cpu")) | dict(expert_map=torch.tensor([1, -1, 0, 3]))

    def serve(*args):
        assert _experts.grouped_experts(*args) is None

    without_values(serve, list(arguments.values()))


def masked(tensor):
    return tensor[tensor > 0]


@pytest.mark.parametrize(
    "read",
    [int, bool, torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, torch.nonzero, masked],
    ids=lambda read: read.__name__,
)
def test_a_read_is_caught(read):
    with pytest.raises((AssertionError, RuntimeError), match=r"reads the device|tolist.*Fake"):
        without_values(read, [torch.ones(1, dtype=torch.int32)])


def test_token_counts_cause_no_recompile():
    def keys(calls):
        with compiler.collecting() as found:
            models.launch(calls)
        return found

    models.assert_no_recompiles(keys)


@pytest.fixture
def grids(monkeypatch):
    """Each launch's kernel and number of programs."""
    found = []

    def launch(kernel, programs):
        return lambda *args, **options: found.append((kernel._jitted.__name__, programs))

    monkeypatch.setattr(Kernel, "__getitem__", launch)
    return found


def test_a_launch_has_at_most_one_program_per_core(grids):
    models.launch(models.calls(70_001, models.BF16))
    for kernel, programs in grids:
        cores = 20 if kernel in models.ON_THE_CUBE else 40
        assert cores // 3 < programs <= cores, kernel


def test_one_long_segment_takes_every_cube_core(grids):
    x, a = models.empty(models.BF16, 4096, 3584), models.empty(models.BF16, 1, 16, 3584)
    one = models.empty(models.INT32, 1)
    run("sgmv_shrink", x, a, models.empty(models.FP32, 4096, 16), one, one, 1.0)
    assert grids == [("_sgmv", 20)]


def test_one_long_prompt_takes_every_cube_core(grids):
    data = models.Shapes(torch.device("meta"))
    run("paged_attention", *ALL_OPS["paged_attention"].example(data, 640, batch=1).values())
    assert grids == [("_attend", 20)]
