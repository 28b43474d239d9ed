"""What the backends that ship a compiled library share."""

import ctypes
import json
import os
from pathlib import Path

import torch

__all__ = ["all_problems", "build_of", "load_library", "torch_problem"]

# The stable ABI that LlmKernels.cmake targets.
_OLDEST_TORCH = (2, 10)


def torch_problem() -> str | None:
    """Return why the installed torch cannot load a backend's library, or None if it can."""
    major, minor = torch.__version__.split(".")[:2]
    if (int(major), int(minor)) >= _OLDEST_TORCH:
        return None
    oldest = ".".join(map(str, _OLDEST_TORCH))
    return f"torch {torch.__version__} is too old; run: pip install 'torch>={oldest}'"


def all_problems(*problems: str | None) -> str | None:
    """Return those of `problems` that are not None as one text, or None if there are none."""
    return ". Also, ".join(filter(None, problems)) or None


def build_of(package: Path) -> dict[str, str]:
    """Return the `build.json` in a package's folder: what is known without loading its library."""
    build: dict[str, str] = json.loads((package / "build.json").read_text())
    return build


def load_library(path: str | os.PathLike[str]) -> None:
    """Load a backend's library, which registers its ops as it loads.

    Raises:
        OSError: With the loader's own text, which names a missing dependency or symbol.
            (`torch.ops.load_library` would replace that text.)
    """
    ctypes.CDLL(str(Path(path).absolute()))
