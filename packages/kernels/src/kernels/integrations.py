"""`llm_kernels.integrations` under its short name."""

from llm_kernels.integrations import *  # noqa: F403
from llm_kernels.integrations import __all__ as __all__
