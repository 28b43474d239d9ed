"""`llm_kernels.compat.flashinfer` under its short name."""

from llm_kernels.compat.flashinfer import *  # noqa: F403
from llm_kernels.compat.flashinfer import __all__ as __all__
