"""Puts one of our functions in front of one of vLLM's.

Ours has vLLM's signature. For a call that our ops lack it writes nothing and returns
NotImplemented, and vLLM's then runs. It asks first instead of catching a refusal, because
torch.compile cannot trace that, and a real failure must not be hidden.
"""

import inspect
import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from .._routing import Function, reporters

# A child of vLLM's logger. Plugins may load before that is set up, when only warnings show.
LOG = logging.getLogger("vllm.llm_kernels")
report_run, report_left = reporters(LOG, "vLLM")
_LIBRARY = torch.library.Library("llm_kernels_vllm", "DEF")


class Mismatch(Exception):
    """This vLLM is not one that the plugin can serve."""


class Change(NamedTuple):
    name: str
    apply: Callable[[], None]


def custom_op(*written: str) -> Callable[[Function], Any]:
    """Makes an op of a function that returns nothing, so that the compiler does not trace it."""

    def define(function: Function) -> Any:
        name = function.__name__
        schema = torch.library.infer_schema(function, mutates_args=written, op_name=name)
        _LIBRARY.define(schema, tags=(torch.Tag.needs_fixed_stride_order,))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_LIBRARY.ns}::{name}", lambda *args: None, lib=_LIBRARY)
        return getattr(torch.ops.llm_kernels_vllm, name).default

    return define


def route(ours: Function, theirs: Function) -> Function:
    expect_signature(ours, theirs)
    return before(ours, theirs)


def reporting(ours: Function, name: str) -> Function:
    """Says so when `ours` first takes a call. A compiled graph cannot."""

    @wraps(ours)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs)
        if result is not NotImplemented and not is_compiling():
            report_run(name)
        return result

    return call


def before(ours: Function, theirs: Function) -> Function:
    @wraps(theirs)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = ours(*args, **kwargs)
        return theirs(*args, **kwargs) if result is NotImplemented else result

    return call


def expect_signature(ours: Function, theirs: Function) -> None:
    """vLLM may lack trailing options, as an older one does. Nothing else may differ."""
    known, found = _bare(ours), _bare(theirs)
    expected, got = list(known.parameters.values()), list(found.parameters.values())
    lacking = expected[len(got) :]
    if got != expected[: len(got)] or any(option.default is option.empty for option in lacking):
        name = f"{theirs.__module__}.{theirs.__qualname__}"
        raise Mismatch(f"{name} takes {found}, where vLLM 0.36.0's takes {known}")


def _bare(function: Function) -> inspect.Signature:
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
