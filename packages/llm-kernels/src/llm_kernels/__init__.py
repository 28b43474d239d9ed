"""The custom ops of LLM inference, on any vendor's device.

A call goes to the installed backend that serves its tensors' device. Data is fp16, bf16 or fp32,
indices are int32 or int64, and arithmetic is fp32, rounded once.
"""

from kernels_common import __version__ as __version__
from kernels_common._ops import FUNCTIONS as _FUNCTIONS

from . import _ops, _settings  # noqa: F401
from ._backends import NoBackendError, backends
from ._types import exported as _exported

_settings.raise_problems()

# Each op's module declares its public functions. __init__.pyi lists them for type checkers.
globals().update({name: _exported(function) for name, function in _FUNCTIONS.items()})
__all__ = ["NoBackendError", "backends"]
__all__ += sorted(_FUNCTIONS)
