"""Puts one of our functions in front of one of SGLang's.

For a call that our ops lack, ours raises `Unserved` before it writes anything, and SGLang's then
runs. No other exception is caught.
"""

import logging
from typing import Any

from torch.compiler import is_compiling

from .._routing import Function, Unserved, reporters

LOG = logging.getLogger("sglang.llm_kernels")
report_run, report_left = reporters(LOG, "SGLang")


def route(what: str, ours: Function, theirs: Function) -> Function:
    """The log names `what` once ours has taken a call, and once for each reason that it has not."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():  # a few models compile parts of themselves, whatever the settings
            try:
                result = ours(*args, **kwargs)
            except Unserved as reason:
                report_left(f"calls of {what}", str(reason))
            else:
                report_run(what)
                return result
        return theirs(*args, **kwargs)

    return call
