"""The op spec that llm-kernels and all its backends share.

Importing this package defines every op in the `llm_kernels` namespace of torch's dispatcher, with
what tracing needs. Backends add the implementations.
"""

from . import _activation, _awq, _fp8, _fusions, _lora, _moe, _norm, _rotary, _routing  # noqa: F401
from ._backend import SPEC_VERSION, Backend
from ._op import OPS, Fusion, Op

__all__ = ["OPS", "SPEC_VERSION", "Backend", "Fusion", "Op", "__version__"]

__version__ = "1.0.0"
