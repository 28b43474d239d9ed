"""What runs on a device that no backend serves: an error, or the reference if the user asked."""

import warnings
from functools import cache, partial
from typing import Any

from torch import Tensor

from kernels_common import Op

from . import _settings
from ._backends import NoBackendError, explain
from ._schema import LIBRARY, device_of


def register(op: Op) -> None:
    # The dispatcher takes this kernel only where no backend has registered one.
    kernel = _run_reference if _settings.FALLBACK else _refuse
    LIBRARY.impl(op.name, partial(kernel, op), "CompositeExplicitAutograd")


def _refuse(op: Op, *args: Any) -> None:
    op.check(*args)  # a sparse or nested tensor comes here even on a device that is served
    device = device_of(args)
    raise NoBackendError(
        f"{op.public_name}: no backend serves tensors on {device}.\n{explain(device.type)}"
    )


def _run_reference(op: Op, *args: Any) -> None:
    op.check(*args)
    _warn_once()
    op.reference(*map(_hidden_from_autograd, args))


def _hidden_from_autograd(arg: Any) -> Any:
    """A kernel's writes change no history and no version counter, so neither may these."""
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
