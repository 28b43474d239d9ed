"""Each module here declares an op or a small family, and lists its public names in `__all__`.

docs/extending.md shows one. Importing this package imports them all.
"""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

MODULES = [import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__)]

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(module, name) for module in MODULES for name in module.__all__
}
