"""The custom ops of LLM inference, on any vendor's device.

A call goes to the installed backend that serves its tensors' device. Data is fp16, bf16 or fp32,
indices are int32 or int64, and arithmetic is fp32, rounded once.
"""

from kernels_common import __version__ as __version__
from kernels_common._ops import FUNCTIONS as _FUNCTIONS

from . import _ops as _ops
from ._backends import NoBackendError, backends

# Each op's module declares its public functions. __init__.pyi lists them for type checkers.
globals().update(_FUNCTIONS)
__all__ = ["NoBackendError", "backends"]
__all__ += sorted(_FUNCTIONS)

for _function in _FUNCTIONS.values():
    _function.__module__ = __name__
