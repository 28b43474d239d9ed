"""LoRA, through a subclass of the platform's own punica wrapper.

vLLM still keeps the mapping, and still serves LoRA on classifier heads. The mapping lies in buffers
that never move, so a captured graph reads each step's adapters.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from torch import Tensor, float32

from .._routing import has_rows, is_data
from . import lora_ops
from .routing import Change, route

# vLLM imports the class by name. Its base is known only once the platform is.
PunicaWrapperLlmKernels: type


class ClearedMappings:
    """vLLM leaves stale entries past a batch's mapping, and a call may have more rows than that."""

    _token_lora_indices: Tensor
    _sampler_indices: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._clear_mappings()

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        self._clear_mappings()
        super().update_metadata(*args, **kwargs)  # type: ignore[misc]

    def _clear_mappings(self) -> None:
        self._token_lora_indices.fill_(-1)
        self._sampler_indices.fill_(-1)


def use_wrapper(platform: Any, name: str) -> None:
    platform.get_punica_wrapper = classmethod(lambda cls: name)


def change(platform: Any) -> Change:
    module, _, name = platform.get_punica_wrapper().rpartition(".")
    base = getattr(import_module(module), name)
    methods = add_shrink, add_expand, add_lora_embedding, add_lora_linear, add_lora_logits
    routed = {each.__name__: route(each, getattr(base, each.__name__)) for each in methods}
    ours = type("PunicaWrapperLlmKernels", (ClearedMappings, base), routed)

    def apply() -> None:
        global PunicaWrapperLlmKernels
        PunicaWrapperLlmKernels = ours
        use_wrapper(platform, f"{__name__}.{ours.__name__}")

    return Change("LoRA", apply)


def add_shrink(
    self: Any,
    y: Tensor | Sequence[Tensor],
    x: Tensor,
    lora_a_stacked: Sequence[Tensor],
    scale: float,
    **kwargs: Any,
) -> Any:
    if not (is_data(x, *lora_a_stacked) and is_low_rank(y[0], x)):
        return NotImplemented
    x = _matrix(x)
    indices = self._token_lora_indices[: x.shape[0]]
    if indices.shape[0] != x.shape[0]:
        return NotImplemented
    for i, weights in enumerate(lora_a_stacked):
        # Inductor may lose the offset of a view that an op writes.
        whole, index = (y, i) if isinstance(y, Tensor) else (y[i][None], 0)
        lora_ops.shrink(whole, index, x, weights, indices, idle_flag(self), scale)
    return None


def add_expand(
    self: Any,
    y: Tensor,
    x: Tensor | Sequence[Tensor],
    lora_b_stacked: Sequence[Tensor],
    output_slices: Sequence[int],
    offset_start: int = 0,
    add_inputs: bool = True,
    **kwargs: Any,
) -> Any:
    if not (fits(y, lora_b_stacked, output_slices, offset_start) and is_low_rank(x[0], y)):
        return NotImplemented
    y = _matrix(y)
    indices = self._token_lora_indices[: y.shape[0]]
    if indices.shape[0] != y.shape[0]:
        return NotImplemented
    for i, weights in enumerate(lora_b_stacked):
        lora_ops.expand(y, x[i], weights, indices, idle_flag(self), offset_start, add_inputs)
        offset_start += output_slices[i]
    return None


def add_lora_embedding(
    self: Any, y: Tensor, x: Tensor, lora_b_stacked: Tensor, add_inputs: bool = True, **kwargs: Any
) -> Any:
    return add_expand(self, y, [x], [lora_b_stacked], [lora_b_stacked.shape[-2]], 0, add_inputs)


def add_lora_linear(
    self: Any,
    y: Tensor,
    x: Tensor,
    lora_a_stacked: Sequence[Tensor],
    lora_b_stacked: Sequence[Tensor],
    scale: float,
    output_slices: Sequence[int],
    *,
    buffer: object = None,
    **kwargs: Any,
) -> Any:
    # vLLM's own makes these of add_shrink and add_expand, which come back here.
    if buffer is not None or not kwargs.get("add_inputs", True):
        return NotImplemented
    mapping = self._token_lora_indices
    return _add(
        y, x, lora_a_stacked, lora_b_stacked, scale, output_slices, mapping, idle_flag(self)
    )


def add_lora_logits(
    self: Any,
    y: Tensor,
    x: Tensor,
    lora_a_stacked: Tensor,
    lora_b_stacked: Tensor,
    scale: float,
    *,
    buffer: object = None,
    **kwargs: Any,
) -> Any:
    if buffer is not None:
        return NotImplemented
    widths = [lora_b_stacked.shape[-2]]
    mapping, idle = self._sampler_indices, idle_flag(self, "prompt_mapping_meta")
    return _add(y, x, [lora_a_stacked], [lora_b_stacked], scale, widths, mapping, idle)


def _add(
    y: Tensor,
    x: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    scale: float,
    widths: Sequence[int],
    mapping: Tensor,
    idle: Tensor | None,
) -> Any:
    if not (is_data(y, x, *a) and fits(y, b, widths, 0)):
        return NotImplemented
    x = _matrix(x)
    indices = mapping[: x.shape[0]]
    if indices.shape[0] != x.shape[0]:
        return NotImplemented
    return lora_ops.add(_matrix(y), x, list(a), list(b), indices, idle, scale)


def idle_flag(wrapper: Any, metadata: str = "token_mapping_meta") -> Tensor | None:
    """The flag by which vLLM's GPU kernels skip a batch with no adapter."""
    return getattr(getattr(wrapper, metadata, None), "no_lora_flag_cpu", None)


def fits(y: Tensor, b: Sequence[Tensor], widths: Sequence[int], offset: int) -> bool:
    """Whether each slice is as wide as its weights, and `y` has room for them all."""
    whole = [weights.shape[-2] for weights in b] == list(widths)
    return is_data(y, *b) and whole and offset + sum(widths) <= y.shape[-1]


def is_low_rank(tensor: Tensor, data: Tensor) -> bool:
    return tensor.dtype in (float32, data.dtype) and tensor.dim() == 2 and has_rows(tensor)


def _matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.view(-1, tensor.shape[-1])
