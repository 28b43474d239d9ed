"""The op spec that llm-kernels and all its backends share.

Importing this package defines every op in the `llm_kernels` namespace of torch's dispatcher, with
what tracing needs. Backends add the implementations.
"""

from . import _awq, _fp8, _lora, _rotary, moe
from ._backend import SPEC_VERSION, Backend
from ._op import Op

__all__ = ["OPS", "SPEC_VERSION", "Backend", "Op", "__version__"]

__version__ = "1.0.0"

OPS: dict[str, Op] = {
    op.name: op for family in (_fp8, _awq, _rotary, moe, _lora) for op in family._OPS
}
"""Every op, by its registered name."""
