"""Which kernels serve an op on a type of device, in the order in which they are tried."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import torch

from ._op import ALL_OPS, Op

Kernel = Callable[..., Any]
Tier = Literal["tuned", "native", "composite"]

# Kernels written in Python, by the type of device, the op and the tier.
KERNELS: dict[tuple[str, str, str], list[Kernel]] = {}


def register_kernel(op: str, device_type: str, kernel: Kernel, *, tier: Tier = "native") -> None:
    """Lets `kernel` serve an op of `ALL_OPS`. A backend calls this from its `load()`.

    The kernel gets all of the op's arguments by position, once they have passed its checks. It may
    decline the call by returning `NotImplemented` before it writes anything. Tuned kernels are
    tried first, each tier in the order of registration, and last the op's composite. The tier
    `composite` is for a backend's own arrangement of its vendor's operators.
    """
    if op not in ALL_OPS:
        raise ValueError(f"there is no op {op!r}; the ops are {', '.join(ALL_OPS)}")
    if tier not in get_args(Tier):
        raise ValueError(f"tier must be 'tuned', 'native' or 'composite', got {tier!r}")
    KERNELS.setdefault((device_type, op, tier), []).append(kernel)


def in_dispatcher(overload: torch._ops.OpOverload, device_type: str) -> bool:
    key = torch._C._dispatch_key_for_device(device_type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key)


def kernels_of(op: Op, device_type: str) -> Iterator[tuple[str, Kernel]]:
    """Each kernel with its tier. One that is registered with torch's dispatcher takes all calls."""
    if in_dispatcher(op.tuned, device_type):
        yield "tuned", lambda *args: op.tuned(*args) or NotImplemented
    if in_dispatcher(op.overload, device_type):
        yield "native", op.overload
        return
    for tier in get_args(Tier):
        yield from ((tier, kernel) for kernel in KERNELS.get((device_type, op.name, tier), ()))
    if op.composite:
        yield "composite", op.composite


def tiers_of(op: Op, device_type: str) -> list[str]:
    return list(dict.fromkeys(tier for tier, _ in kernels_of(op, device_type)))
