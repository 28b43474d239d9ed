"""A small inference engine for Llama, Qwen, Mixtral and gpt-oss, built on llm_kernels."""

from .engine import Engine
from .request import Request

__all__ = ["Engine", "Request"]
