"""Runs kernels-ascend on a host with no NPU. For tests only: this is in no wheel.

With its parent folder on PYTHONPATH and TRITON_INTERPRET=1, it is the backend `ascend-interpreted`,
which hands CPU tensors to the kernels that kernels-ascend registers for the NPU.
"""

import os
from functools import partial

import torch

from kernels_common import ALL_OPS, Backend

_LIBRARY = torch.library.Library("llm_kernels", "IMPL")


def _probe():
    return None if os.environ.get("TRITON_INTERPRET") == "1" else "TRITON_INTERPRET is not 1"


def _load():
    from kernels_ascend._registration import _LAUNCHERS, register

    from . import driver, grouped_matmul, interpreter

    interpreter.mend()
    driver.stand_in()
    grouped_matmul.stand_in()
    register("cpu")
    npu = torch.DispatchKeySet(torch.DispatchKey.PrivateUse1)
    for name in _LAUNCHERS:
        _LIBRARY.impl(name, partial(ALL_OPS[name].overload.redispatch, npu), "CPU")


backend = Backend(
    name="ascend-interpreted", device_type="cpu", spec_version=1, probe=_probe, load=_load
)
