"""Our LoRA ops, behind vLLM's flag on the host for a batch with no adapter.

vLLM compiles one graph for all batches, so the flag is read inside an op. It captures CUDA graphs
with and without adapters, and those without then hold no launch of ours.
"""

from torch import Tensor

from kernels_common._ops import lora as _lora

from .routing import custom_op, report_run


def has_adapters(idle: Tensor | None, what: str = "LoRA") -> bool:
    if idle is not None and idle.item():
        return False
    report_run(what)
    return True


@custom_op("y")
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


@custom_op("y")
def shrink(
    y: Tensor, index: int, x: Tensor, a: Tensor, indices: Tensor, idle: Tensor | None, scale: float
) -> None:
    if has_adapters(idle):
        _lora.bgmv_shrink(x, a, y[index], indices, scale)


@custom_op("y")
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
