"""Gives each op its kernel on the NPU's dispatch key. Any other op runs as its composite."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kernels_common import ALL_OPS, register_kernel

from . import (
    _activation,
    _attention,
    _awq,
    _fp8,
    _kv_cache,
    _lora,
    _merge_attention,
    _moe_align,
    _moe_sum,
    _norm,
    _rotary,
    _sample,
    _topk,
)
from ._experts import grouped_experts

_FAMILIES = (
    _activation, _attention, _awq, _fp8, _kv_cache, _lora, _merge_attention, _moe_align, _moe_sum,
    _norm, _rotary, _sample, _topk,
)  # fmt: skip
# Each module's `__all__` lists its launchers, named after their ops and with the same parameters.
_LAUNCHERS: dict[str, Callable[..., None]] = {
    name: getattr(family, name) for family in _FAMILIES for name in family.__all__
}
_LIBRARY = torch.library.Library("llm_kernels", "IMPL")


def run(name: str, *args: Any) -> None:
    ALL_OPS[name].check(*args)
    # Every schema starts with a tensor, and the check has put all others on its device.
    with torch.accelerator.device_index(args[0].device.index):
        _LAUNCHERS[name](*args)


def register(device_type: str = "npu") -> None:
    for name in _LAUNCHERS:
        _LIBRARY.impl(name, partial(run, name), "PrivateUse1")
    register_kernel("moe_experts", device_type, grouped_experts, tier="composite")
