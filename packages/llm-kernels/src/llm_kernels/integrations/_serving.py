"""Says whether a call may run on our ops, and whether a device has kernels for them."""

from functools import cache

import torch
from torch import Tensor, is_autocast_enabled, is_grad_enabled
from torch.compiler import is_compiling

from kernels_common import ALL_OPS
from kernels_common._checks import FLOATS
from kernels_common._tiers import tiers_of

from .._backends import serving
from ._hooks import has_global_hooks


def is_inference(x: Tensor) -> bool:
    """Our ops have no gradients or autocast rules, a compiler does its own fusing, and a global
    hook must see every module."""
    if is_compiling() or is_grad_enabled() or has_global_hooks():
        return False
    return x.dtype in FLOATS and not is_autocast_enabled(x.device.type)


@cache
def kernel_tiers(op: str, device: torch.device) -> frozenset[str]:
    """Without the composite, which has nothing over transformers' own code."""
    return frozenset(tiers_of(ALL_OPS[op], device.type) if serving(device) else ()) - {"composite"}


def kernel_obstacle(op: str, device: torch.device) -> str | None:
    return None if kernel_tiers(op, device) else f"no backend has a kernel for {op} on {device}"
