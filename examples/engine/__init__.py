"""A small inference engine for Llama and Qwen checkpoints, built on llm_kernels."""

from .engine import Engine
from .request import Request

__all__ = ["Engine", "Request"]
