"""What runs where no kernel is registered with torch's dispatcher: the other tiers, or an error."""

import warnings
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from kernels_common import Op
from kernels_common._tiers import in_dispatcher, kernels_of

from . import _settings
from ._backends import FALLBACK_ADVICE, UNSERVED, NoBackendError, explain, serving
from ._schema import LIBRARY, device_of
from ._undo import LEFT_BEHIND


def register(op: Op) -> None:
    LIBRARY.impl(op.name, partial(_serve, op), "CompositeExplicitAutograd")
    for device_type in (*LEFT_BEHIND, *(kind for kind in UNSERVED if UNSERVED[kind])):
        if in_dispatcher(op.overload, device_type):
            _cover(op, torch._C._dispatch_key_for_device(device_type))


def _cover(op: Op, key: str) -> None:
    """Keeps from a registered kernel the calls on devices that are not served."""
    kernel = torch.library.get_kernel(op.overload, key)

    def route(keys: torch.DispatchKeySet, *args: Any) -> None:
        kernel.call_boxed(keys, *args) if serving(device_of(args)) else _serve(op, *args)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        LIBRARY.impl(op.name, route, key, with_keyset=True, allow_override=True)


def _serve(op: Op, *args: Any) -> None:
    device, args = device_of(args), op.completed(args)
    backend = serving(device)
    # A sparse or nested tensor comes here even on a device that is served.
    (op.quick_check if backend else op.check)(*args)
    args = tuple(map(_hidden_from_autograd, args))
    kernels = _kernels(op, device.type) if backend else []
    if any(kernel(*args) is not NotImplemented for kernel in kernels):
        return
    if _settings.FALLBACK:
        _warn_once()
        op.reference(*args)
    elif backend:
        lack = "declined this call" if kernels else "has no kernel for this op"
        raise NoBackendError(
            f"{op.public_name}: the call is valid, but the {backend.name} backend {lack}, and the "
            f"op has no composite.\n{FALLBACK_ADVICE}"
        )
    else:
        raise NoBackendError(
            f"{op.public_name}: no backend serves tensors on {device}.\n{explain(device)}"
        )


@cache
def _kernels(op: Op, device_type: str) -> list[Any]:
    return [kernel for _, kernel in kernels_of(op, device_type)]


def _hidden_from_autograd(arg: Any) -> Any:
    """A compiled kernel's writes are not seen by autograd, so neither may these be."""
    if isinstance(arg, list):
        return [tensor.data for tensor in arg]
    return arg.data if isinstance(arg, Tensor) else arg


@cache
def _warn_once() -> None:
    warnings.warn(
        "LLM_KERNELS_FALLBACK=reference: running slow, plain PyTorch where no backend serves. "
        "`llm-kernels doctor` says why none does.",
        RuntimeWarning,
        stacklevel=1,
    )
