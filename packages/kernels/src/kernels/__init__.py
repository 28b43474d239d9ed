"""`llm_kernels` under its short name."""

from llm_kernels import *  # noqa: F403
from llm_kernels import __all__ as __all__
from llm_kernels import __version__ as __version__
