"""How an op enters a trace.

Inductor rebuilds a written view from its base, and can lose the offset: if that depends on a
dynamic size, or the base has one of its own. Such an output goes through a temporary.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, contiguous_format
from torch._subclasses.fake_tensor import is_fake

from kernels_common import Op

from ._gradients import guard_backward, refuse_tangents
from ._schema import define_twin


def define_traced(op: Op, name: str, run: Callable[..., None], eager: Callable[..., None]) -> Any:
    """A twin that decomposes into `run` as it is traced, where it sees the views' true layouts."""

    def kernel(*args: Any) -> None:
        if not is_fake(args[0]):
            return eager(*args)
        args = op.completed(args)
        refuse_tangents(op, args)
        stand_ins = list(args)
        for i, parameter in enumerate(op.parameters):
            if parameter.written and args[i] is not None and not _survives(args[i]):
                op.check(*args)  # a temporary would hide a bad stride
                stand_ins[i] = args[i].detach().clone(memory_format=contiguous_format)
        run(*stand_ins)
        for view, temporary in zip(args, stand_ins, strict=True):
            if temporary is not view:
                view.detach().copy_(temporary)
        return guard_backward(op, args) if torch.is_grad_enabled() else None

    return define_twin(op, f"traced_{name}", kernel, decomposes=True)


def _survives(view: Tensor) -> bool:
    """Whether Inductor finds this tensor again. Slices of columns, as of a fused qkv, always do."""
    from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true, sym_eq

    base = view._base if view._base is not None else getattr(view, "_inference_mode_base", None)
    if base is None:
        return True
    if base.dtype != view.dtype or not statically_known_true(base.storage_offset() == 0):
        return False
    layouts = [(tensor.shape[:-1], tensor.stride()) for tensor in (base, view)]
    return is_concrete_int(view.storage_offset()) or statically_known_true(sym_eq(*layouts))
