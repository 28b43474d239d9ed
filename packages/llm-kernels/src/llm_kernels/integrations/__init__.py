"""Runs other libraries' models on our ops. Importing this imports and patches none of them."""

from ._accelerate import accelerate

__all__ = ["accelerate"]
