"""How an op enters a trace.

Inductor rebuilds a written view from its base, and can lose the offset: if that depends on a
dynamic size, or the base has one of its own. Such an output goes through a temporary.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from kernels_common import Op
from kernels_common._tolerance import bits

from ._gradients import guard_backward, refuse_tangents
from ._schema import LIBRARY, define_twin


def define_traced(op: Op, name: str, run: Callable[..., None], eager: Callable[..., None]) -> Any:
    """A twin that decomposes into `run` as it is traced, where it sees the views' true layouts."""

    def kernel(*args: Any) -> None:
        args = op.completed(args)
        if not is_fake(args[0]):
            return eager(*args)
        refuse_tangents(op, args)
        _lower_offsets()
        stand_ins = list(args)
        for i, parameter in enumerate(op.parameters):
            if parameter.written and args[i] is not None and not _survives(args[i]):
                op.check(*args)  # a temporary would hide a bad stride
                stand_ins[i] = temporary = args[i].new_empty(args[i].shape)
                if parameter.tensor and parameter.tensor.reads:
                    torch.ops.llm_kernels.write_view(temporary, args[i], temporary.stride(), 0)
        run(*stand_ins)
        for view, temporary in zip(args, stand_ins, strict=True):
            if temporary is not view:
                base = _base_of(view)
                offset = _byte_offset(view) - _byte_offset(base)
                torch.ops.llm_kernels.write_view(base, temporary, view.stride(), offset)
        return guard_backward(op, args) if torch.is_grad_enabled() else None

    return define_twin(op, f"traced_{name}", kernel, decomposes=True)


@cache
def _lower_offsets() -> None:
    """Inductor has no rule for a dynamic offset, and takes it for 0. It can meet one that no trace
    shows, when it removes the clone() in `op(tensor[1].clone())`."""
    from sympy import sympify  # type: ignore[import-untyped]
    from torch._inductor.lowering import V, fallbacks, lowerings  # type: ignore[attr-defined]

    target = torch.ops.aten.sym_storage_offset.default
    if target not in lowerings or target in fallbacks:
        lowerings[target] = lambda tensor: sympify(V.graph.current_node.meta["val"])


def _base_of(view: Tensor) -> Any:
    return view._base if view._base is not None else getattr(view, "_inference_mode_base", None)


def _byte_offset(tensor: Tensor) -> Any:
    return tensor.storage_offset() * tensor.itemsize


def _survives(view: Tensor) -> bool:
    """Whether Inductor finds this tensor again. Slices of columns, as of a fused qkv, always do."""
    from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true, sym_eq

    base = _base_of(view)
    if base is None:
        return True
    if base.dtype != view.dtype or not statically_known_true(base.storage_offset() == 0):
        return False
    layouts = [(tensor.shape[:-1], tensor.stride()) for tensor in (base, view)]
    return is_concrete_int(view.storage_offset()) or statically_known_true(sym_eq(*layouts))


def _write_view(base: Tensor, values: Tensor, strides: list[int], byte_offset: int) -> None:
    values = bits(values)
    start = (_byte_offset(base) + byte_offset) // values.itemsize
    values.new_empty(0).set_(base.untyped_storage(), start, values.shape, strides).copy_(values)


# In place of copy_, which Inductor removes, or cannot compile into part of an fp8 tensor.
LIBRARY.define("write_view(Tensor(a!) base, Tensor values, SymInt[] strides, SymInt offset) -> ()")
LIBRARY.impl("write_view", _write_view, "CompositeExplicitAutograd")
LIBRARY.impl("write_view", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("llm_kernels::write_view", lambda *args: None, lib=LIBRARY)
