"""What runs where no backend has registered a kernel.

On a device that a backend serves, a fusion runs as its steps. Anything else is an error, or runs
the reference if the user asked.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from kernels_common import Fusion, Op

from . import _settings
from ._backends import SERVING, NoBackendError, explain
from ._schema import LIBRARY, device_of


def register(op: Op) -> None:
    # The dispatcher takes this kernel only where no backend has registered one.
    kernel = partial(_run_reference if _settings.FALLBACK else _refuse, op)
    if isinstance(op, Fusion):
        kernel = partial(_run_steps, op, kernel)
    LIBRARY.impl(op.name, kernel, "CompositeExplicitAutograd")


def _run_steps(op: Fusion, unserved: Callable[..., None], *args: Any) -> None:
    if device_of(args).type in SERVING:
        op.unfused(*args)
    else:
        unserved(*args)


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
