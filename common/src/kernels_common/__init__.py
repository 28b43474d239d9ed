"""The op spec that llm-kernels and all its backends share.

Importing this package defines every op in the `llm_kernels` namespace of torch's dispatcher, with
what tracing needs. Backends add the kernels.
"""

from . import _ops  # noqa: F401
from ._backend import SPEC_OPS, SPEC_VERSION, Backend
from ._op import ALL_OPS, Fusion, Op
from ._tiers import register_kernel

__all__ = [
    "ALL_OPS",
    "OPS",
    "SPEC_VERSION",
    "Backend",
    "Fusion",
    "Op",
    "__version__",
    "register_kernel",
]

__version__ = "1.0.0"

OPS: dict[str, Op] = {name: ALL_OPS[name] for name in SPEC_OPS}
"""The ops that came with `SPEC_VERSION`. A backend may loop over these: only `ALL_OPS` grows."""
