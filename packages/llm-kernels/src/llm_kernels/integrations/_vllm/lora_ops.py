"""Our LoRA ops, behind vLLM's flag on the host for a batch with no adapter.

vLLM compiles one graph for all batches, so the flag is read inside an op. It captures CUDA graphs
with and without adapters, and those without then hold no launch of ours.
"""

import torch
from torch import Tensor

from kernels_common._ops import lora as _lora

from .._routing import Function
from .routing import report_run

_LIBRARY = torch.library.Library("llm_kernels_vllm", "DEF")


def _op(function: Function) -> Function:
    name = function.__name__
    schema = torch.library.infer_schema(function, mutates_args=["y"], op_name=name)
    _LIBRARY.define(schema, tags=(torch.Tag.needs_fixed_stride_order,))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_LIBRARY.ns}::{name}", lambda *args: None, lib=_LIBRARY)
    overload: Function = getattr(torch.ops.llm_kernels_vllm, name).default
    return overload


def has_adapters(idle: Tensor | None, what: str = "LoRA") -> bool:
    if idle is not None and idle.item():
        return False
    report_run(what)
    return True


@_op
def add(
    y: Tensor,
    x: Tensor,
    a: list[Tensor],
    b: list[Tensor],
    indices: Tensor,
    idle: Tensor | None,
    scale: float,
) -> None:
    if has_adapters(idle):
        _lora.add_lora(y, x, a, b, indices, scale=scale)


@_op
def shrink(
    y: Tensor, index: int, x: Tensor, a: Tensor, indices: Tensor, idle: Tensor | None, scale: float
) -> None:
    if has_adapters(idle):
        _lora.bgmv_shrink(x, a, y[index], indices, scale)


@_op
def expand(
    y: Tensor,
    x: Tensor,
    b: Tensor,
    indices: Tensor,
    idle: Tensor | None,
    offset: int,
    accumulate: bool,
) -> None:
    if has_adapters(idle):
        _lora.bgmv_expand(x, b, y, indices, offset=offset, accumulate=accumulate)
