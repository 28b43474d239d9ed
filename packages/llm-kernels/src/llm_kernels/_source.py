"""Defines a function from its source, so that a wrapper can name its arguments.

Packing them into `*args` and `**kwargs` and looping over them would add a tenth to an eager call.
"""

from collections.abc import Callable
from textwrap import indent
from typing import Any


def define(name: str, parameters: str, body: str, **names: Any) -> Callable[..., Any]:
    """The function that `def name(parameters): body` gives, in a scope that holds `names`."""
    inner = f"def {name}({parameters}):\n{indent(body, ' ')}\nreturn {name}"
    source = f"def scope({', '.join(names)}):\n{indent(inner, ' ')}"
    found: dict[str, Callable[..., Callable[..., Any]]] = {}
    exec(compile(source, f"<llm_kernels: {name}>", "exec"), globals(), found)
    return found["scope"](**names)
