"""`llm_kernels.compat.sglang` under its short name."""

from llm_kernels.compat.sglang import *  # noqa: F403
from llm_kernels.compat.sglang import __all__ as __all__
