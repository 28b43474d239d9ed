"""Checked mode: a twin of each op that reads the indices first, and raises at a bad one.

The twin is an op of its own so that torch.compile keeps the check in the graph.
"""

from typing import Any

import torch

from kernels_common import Op

from ._graphs import is_capturing
from ._schema import LIBRARY, device_of


def define_twin(op: Op) -> Any:
    def kernel(*args: Any) -> None:
        # Reading a value needs a sync, which would spoil a graph capture.
        if not is_capturing(device_of(args)):
            op.check_indices(*args)
        op.overload(*args)

    name = f"checked_{op.name}"
    signature = str(op.overload._schema).removeprefix(op.overload.name())
    LIBRARY.define(name + signature, tags=op.overload.tags)
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"llm_kernels::{name}", op.overload, lib=LIBRARY)
    return getattr(torch.ops.llm_kernels, name).default
