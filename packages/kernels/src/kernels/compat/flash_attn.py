"""`llm_kernels.compat.flash_attn` under its short name."""

from llm_kernels.compat.flash_attn import *  # noqa: F403
from llm_kernels.compat.flash_attn import __all__ as __all__
