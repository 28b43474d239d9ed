"""LoRA under vllm-ascend, whose punica wrapper holds its six kernels as attributes.

The wrapper still chooses between sgmv and bgmv, and skips a batch with no adapter. Our sgmv reads
the whole buffers of segments where it would read the batch's slice of them, since a captured graph
keeps the length of a slice.
"""

from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor

from kernels_common._ops import lora as _lora

from .._routing import is_data
from .lora import ClearedMappings, fits, is_low_rank, use_wrapper
from .routing import LOG, Change, Mismatch, before, expect_signature

WRAPPER = "vllm_ascend.lora.punica_npu.PunicaWrapperNPU"


def change(platform: Any) -> Change:
    return Change("LoRA", partial(use_wrapper, platform, f"{__name__}.{make_wrapper.__name__}"))


def make_wrapper(*args: Any, **kwargs: Any) -> Any:
    """Imports the wrapper only now, since vllm-ascend's worker must patch vLLM first."""
    module, _, name = WRAPPER.rpartition(".")
    base = getattr(import_module(module), name)
    try:
        theirs = import_module("vllm_ascend.lora.lora_ops")
        for kernel in _KERNELS:
            expect_signature(partial(kernel, None), getattr(theirs, kernel.__name__))
    except (Mismatch, ImportError, AttributeError) as error:
        LOG.warning("llm-kernels leaves vllm-ascend's LoRA unchanged: %s", error)
        return base(*args, **kwargs)
    wrapper = type("PunicaWrapperLlmKernels", (_ClearedSegments, base), {})(*args, **kwargs)
    for kernel in _KERNELS:
        name = kernel.__name__
        setattr(wrapper, name, before(partial(kernel, wrapper), getattr(wrapper, name)))
    return wrapper


class _ClearedSegments(ClearedMappings):
    _seq_lengths: Tensor

    def _clear_mappings(self) -> None:
        super()._clear_mappings()
        self._seq_lengths.zero_()


def bgmv_shrink(
    wrapper: Any,
    inputs: Tensor,
    lora_a_weights: Tensor,
    output_tensor: Tensor,
    lora_indices_tensor: Tensor,
    scaling: float = 1.0,
) -> Any:
    if not _can_shrink(inputs, lora_a_weights, output_tensor):
        return NotImplemented
    return _lora.bgmv_shrink(inputs, lora_a_weights, output_tensor, lora_indices_tensor, scaling)


def bgmv_expand(
    wrapper: Any,
    inputs: Tensor,
    lora_b_weights: Tensor,
    output_tensor: Tensor,
    lora_indices_tensor: Tensor,
    add_inputs: bool = True,
) -> Any:
    tensors = inputs, lora_b_weights, output_tensor, lora_indices_tensor
    return bgmv_expand_slice(wrapper, *tensors, 0, output_tensor.shape[-1], add_inputs)


def bgmv_expand_slice(
    wrapper: Any,
    inputs: Tensor,
    lora_b_weights: Tensor,
    output_tensor: Tensor,
    lora_indices_tensor: Tensor,
    slice_offset: int,
    slice_size: int,
    add_inputs: bool = True,
) -> Any:
    tensors = inputs, lora_b_weights, output_tensor
    if not _can_expand(*tensors, slice_offset, slice_size):
        return NotImplemented
    return _lora.bgmv_expand(
        *tensors, lora_indices_tensor, offset=slice_offset, accumulate=add_inputs
    )


def sgmv_shrink(
    wrapper: Any,
    inputs: Tensor,
    lora_a_weights: Tensor,
    output_tensor: Tensor,
    b_seq_start_loc: Tensor,
    seq_len_tensor: Tensor,
    lora_indices_tensor: Tensor,
    batches: int,
    max_seq_length: int,
    token_nums: int,
    scaling: float,
) -> Any:
    if not _can_shrink(inputs, lora_a_weights, output_tensor):
        return NotImplemented
    return _lora.sgmv_shrink(inputs, lora_a_weights, output_tensor, *_segments(wrapper), scaling)


def sgmv_expand(
    wrapper: Any,
    inputs: Tensor,
    lora_b_weights: Tensor,
    output_tensor: Tensor,
    b_seq_start_loc: Tensor,
    seq_len_tensor: Tensor,
    lora_indices_tensor: Tensor,
    batches: int,
    max_seq_length: int,
    token_nums: int,
    add_inputs: bool = False,
) -> Any:
    tensors = inputs, lora_b_weights, output_tensor
    return _expand_segments(wrapper, *tensors, 0, output_tensor.shape[-1], add_inputs)


def sgmv_expand_slice(
    wrapper: Any,
    inputs: Tensor,
    lora_b_weights: Tensor,
    output_tensor: Tensor,
    b_seq_start_loc: Tensor,
    seq_len_tensor: Tensor,
    lora_indices_tensor: Tensor,
    batches: int,
    max_seq_length: int,
    token_nums: int,
    slice_offset: int,
    slice_size: int,
    add_inputs: bool = False,
) -> Any:
    tensors = inputs, lora_b_weights, output_tensor
    return _expand_segments(wrapper, *tensors, slice_offset, slice_size, add_inputs)


_KERNELS = bgmv_shrink, bgmv_expand, bgmv_expand_slice, sgmv_shrink, sgmv_expand, sgmv_expand_slice


def _expand_segments(
    wrapper: Any, x: Tensor, b: Tensor, y: Tensor, offset: int, width: int, add: bool
) -> Any:
    if not _can_expand(x, b, y, offset, width):
        return NotImplemented
    return _lora.sgmv_expand(x, b, y, *_segments(wrapper), offset=offset, accumulate=add)


def _segments(wrapper: Any) -> tuple[Tensor, Tensor]:
    return wrapper._seq_lengths, wrapper._lora_indices_per_batch


def _can_shrink(x: Tensor, a: Tensor, y: Tensor) -> bool:
    return is_data(x, a) and x.dim() == 2 and is_low_rank(y, x)


def _can_expand(x: Tensor, b: Tensor, y: Tensor, offset: int, width: int) -> bool:
    return fits(y, [b], [width], offset) and y.dim() == 2 and is_low_rank(x, y)
