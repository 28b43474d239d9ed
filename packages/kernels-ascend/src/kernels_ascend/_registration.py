"""Gives each op its kernel on the NPU's dispatch key. A fusion has none, so its steps run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kernels_common import OPS

from . import _activation, _awq, _fp8, _lora, _moe_align, _moe_sum, _norm, _rotary, _topk

# Each module's `__all__` lists its launchers, named after their ops and with the same parameters.
_LAUNCHERS: dict[str, Callable[..., None]] = {
    name: getattr(family, name)
    for family in (_activation, _awq, _fp8, _lora, _moe_align, _moe_sum, _norm, _rotary, _topk)
    for name in family.__all__
}
_LIBRARY = torch.library.Library("llm_kernels", "IMPL")


def run(name: str, *args: Any) -> None:
    OPS[name].check(*args)
    # Every schema starts with a tensor, and the check has put all others on its device.
    with torch.accelerator.device_index(args[0].device.index):
        _LAUNCHERS[name](*args)


def register() -> None:
    for name in _LAUNCHERS:
        _LIBRARY.impl(name, partial(run, name), "PrivateUse1")
