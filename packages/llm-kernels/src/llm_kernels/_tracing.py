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
from torch.fx import Node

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
        _keep_copies()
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
def _keep_copies() -> None:
    """Inductor drops a copy that has its source's strides, as in `op(tensor[1].clone())`, and then
    loses the source's offset. No trace shows that view, so the copy has to stay."""
    from torch._inductor.fx_passes import post_grad
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    same_meta = getattr(post_grad, "same_meta", None)

    def is_ours(user: Node) -> bool:
        return bool(user.args) and getattr(user.args[0], "namespace", None) == "llm_kernels"

    def may_drop(copy: Node, source: Node) -> bool:
        if not (same_meta and same_meta(copy, source)):
            return False
        if not any(map(is_ours, copy.users)):
            return True
        offsets = [node.meta["val"].storage_offset() for node in (copy, source)]
        return statically_known_true(offsets[0] == offsets[1])

    post_grad.same_meta = may_drop  # type: ignore[assignment]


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
