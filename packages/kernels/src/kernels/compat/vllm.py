"""`llm_kernels.compat.vllm` under its short name."""

from llm_kernels.compat.vllm import *  # noqa: F403
from llm_kernels.compat.vllm import __all__ as __all__
