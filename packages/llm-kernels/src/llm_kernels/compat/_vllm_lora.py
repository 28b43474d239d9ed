"""vLLM's LoRA ops. Segments are packed from row 0, so only their lengths and indices are read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, float32
from torch.compiler import is_compiling, is_dynamo_compiling

from kernels_common._checks import FLOATS, refuse, refuse_shape

from .. import _ops
from ._shared import unit_stride


def bgmv_shrink(
    inputs: Tensor,
    lora_a_weights: Tensor | None = None,
    output_tensor: Tensor | None = None,
    lora_indices_tensor: Tensor | None = None,
    scaling: float = 1.0,
    *,
    lora_b_weights: Tensor | None = None,
) -> None:
    """As `llm_kernels.bgmv_shrink`. vLLM's torch ops call the weights `lora_b_weights`."""
    if (lora_a_weights is None) == (lora_b_weights is None):
        raise TypeError("bgmv_shrink: give one of lora_a_weights and lora_b_weights")
    if output_tensor is None or lora_indices_tensor is None:
        raise TypeError("bgmv_shrink: give both output_tensor and lora_indices_tensor")
    weights: Any = lora_b_weights if lora_a_weights is None else lora_a_weights
    if not is_dynamo_compiling():
        try:
            return _ops.bgmv_shrink(inputs, weights, output_tensor, lora_indices_tensor, scaling)
        except RuntimeError:
            pass
    return _converted(
        _ops.bgmv_shrink, inputs, weights, output_tensor, lora_indices_tensor, scaling
    )


def bgmv_expand(
    inputs: Tensor,
    lora_b_weights: Tensor,
    output_tensor: Tensor,
    lora_indices_tensor: Tensor,
    add_inputs: bool = True,
) -> None:
    """As `llm_kernels.bgmv_expand`, on the columns that the weights and the output both have."""
    weights = _common_columns(lora_b_weights, output_tensor)
    _run(_ops.bgmv_expand, inputs, weights, output_tensor, lora_indices_tensor, 0, add_inputs)


def bgmv_expand_slice(
    inputs: Tensor,
    lora_b_weights: Tensor,
    output_tensor: Tensor,
    lora_indices_tensor: Tensor,
    slice_offset: int,
    slice_size: int,
    add_inputs: bool = True,
) -> None:
    """As `llm_kernels.bgmv_expand`; `slice_size` must be the width of the weights."""
    _check_slice_size("bgmv_expand_slice", slice_size, lora_b_weights)
    _run(
        _ops.bgmv_expand,
        inputs,
        lora_b_weights,
        output_tensor,
        lora_indices_tensor,
        slice_offset,
        add_inputs,
    )


def sgmv_shrink(
    inputs: Tensor,
    lora_a_weights: Tensor | Sequence[Tensor],
    output_tensor: Tensor,
    b_seq_start_loc: Tensor,
    seq_len_tensor: Tensor,
    lora_indices_tensor: Tensor,
    batches: int,
    max_seq_length: int,
    token_nums: int,
    scaling: float,
) -> None:
    """As `llm_kernels.sgmv_shrink`. A list of weights writes `[slices, tokens, rank]`."""
    rows = seq_len_tensor, lora_indices_tensor
    if isinstance(lora_a_weights, Tensor):
        _run(_ops.sgmv_shrink, inputs, lora_a_weights, output_tensor, *rows, scaling)
        return
    _check_slices("sgmv_shrink", lora_a_weights, "output_tensor", output_tensor, any_width=False)
    for i, weights in enumerate(lora_a_weights):
        _run(_ops.sgmv_shrink, inputs, weights, output_tensor[i], *rows, scaling)


def sgmv_expand(
    inputs: Tensor,
    lora_b_weights: Tensor | Sequence[Tensor],
    output_tensor: Tensor,
    b_seq_start_loc: Tensor,
    seq_len_tensor: Tensor,
    lora_indices_tensor: Tensor,
    batches: int,
    max_seq_length: int,
    token_nums: int,
    *options: Any,
    **named_options: Any,
) -> None:
    """As `llm_kernels.sgmv_expand`, in either of vLLM's two signatures.

    With one weight tensor, the last parameter is `add_inputs=False`. With a list of them, the last
    two are `offset_start=0, add_inputs=False`, and `inputs` is `[slices, tokens, rank]`.
    """
    rows = seq_len_tensor, lora_indices_tensor
    if isinstance(lora_b_weights, Tensor):
        offset, add_inputs = _expand_options(0, *options, **named_options)
        weights = _common_columns(lora_b_weights, output_tensor)
        _run(_ops.sgmv_expand, inputs, weights, output_tensor, *rows, offset, add_inputs)
        return
    offset, add_inputs = _expand_options(*options, **named_options)
    offsets = _offsets("sgmv_expand", inputs, lora_b_weights, output_tensor, offset)
    for i, weights in enumerate(lora_b_weights):
        _run(_ops.sgmv_expand, inputs[i], weights, output_tensor, *rows, offsets[i], add_inputs)


def sgmv_expand_slice(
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
) -> None:
    """As `llm_kernels.sgmv_expand`; `slice_size` must be the width of the weights."""
    _check_slice_size("sgmv_expand_slice", slice_size, lora_b_weights)
    rows = seq_len_tensor, lora_indices_tensor
    _run(_ops.sgmv_expand, inputs, lora_b_weights, output_tensor, *rows, slice_offset, add_inputs)


def lora_shrink(
    inputs: Tensor,
    lora_a_weights: Sequence[Tensor],
    output_tensor: Tensor,
    token_lora_mapping: Tensor,
    token_indices_sorted_by_lora_ids: Tensor,
    num_tokens_per_lora: Tensor,
    lora_token_start_loc: Tensor,
    lora_ids: Tensor,
    no_lora_flag_cpu: Tensor,
    num_active_loras: Tensor | int,
    scaling: float,
    split_k_reduction: str = "atomic",
) -> None:
    """A `bgmv_shrink` for each weight tensor, into `[slices, tokens, rank]`.

    `split_k_reduction` has no effect: the sum is always in a fixed order.
    """
    indices = _live_mapping(token_lora_mapping, no_lora_flag_cpu)
    if indices is None:
        return
    _check_slices("lora_shrink", lora_a_weights, "output_tensor", output_tensor, any_width=False)
    for i, weights in enumerate(lora_a_weights):
        _run(_ops.bgmv_shrink, inputs, weights, output_tensor[i], indices, scaling)


def lora_expand(
    inputs: Tensor,
    lora_b_weights: Sequence[Tensor],
    output_tensor: Tensor,
    token_lora_mapping: Tensor,
    token_indices_sorted_by_lora_ids: Tensor,
    num_tokens_per_lora: Tensor,
    lora_token_start_loc: Tensor,
    lora_ids: Tensor,
    no_lora_flag_cpu: Tensor,
    num_active_loras: Tensor | int,
    offset_start: int = 0,
    add_inputs: bool = False,
) -> None:
    """A `bgmv_expand` for each weight tensor, from `[slices, tokens, rank]`, side by side."""
    indices = _live_mapping(token_lora_mapping, no_lora_flag_cpu)
    if indices is None:
        return
    offsets = _offsets("lora_expand", inputs, lora_b_weights, output_tensor, offset_start)
    for i, weights in enumerate(lora_b_weights):
        _run(_ops.bgmv_expand, inputs[i], weights, output_tensor, indices, offsets[i], add_inputs)


def _run(op: Callable[..., None], *args: Any) -> None:
    if not is_dynamo_compiling():
        try:
            return op(*args)
        except RuntimeError:
            pass
    return _converted(op, *args)


def _converted(
    op: Callable[..., None], inputs: Tensor, weights: Tensor, out: Tensor, *rest: Any
) -> None:
    """Takes what vLLM's torch ops do: any float types and strides, and one row for all.

    A shrink's output may be wider than the rank.
    """
    shrink = op is _ops.bgmv_shrink or op is _ops.sgmv_shrink
    if inputs.dim() != 2 or weights.dim() < 3 or out.dim() != 2:
        return op(inputs, weights, out, *rest)  # which refuses it
    wide, low_rank = (inputs, out) if shrink else (out, inputs)
    taken = wide.dtype == weights.dtype and low_rank.dtype in (weights.dtype, float32)
    if not taken and all(tensor.dtype in FLOATS for tensor in (inputs, weights, out)):
        inputs, weights = inputs.to(out.dtype), weights.to(out.dtype)
    if shrink and out.shape[1] > weights.shape[-2]:
        out = out[:, : weights.shape[-2]]
    inputs, weights, rows = unit_stride(inputs), unit_stride(weights), unit_stride(out)
    if op is _ops.bgmv_shrink or op is _ops.bgmv_expand:
        tokens, indices = out.shape[0], rest[0]
        inputs = inputs.expand(tokens, -1) if inputs.shape[0] == 1 else inputs
        rest = indices.expand(tokens) if indices.shape == (1,) else indices, *rest[1:]
    op(inputs, weights, rows, *rest)
    if rows is not out:
        out.copy_(rows)
    return None


def _expand_options(offset_start: int = 0, add_inputs: bool = False) -> tuple[int, bool]:
    return offset_start, add_inputs


def _live_mapping(mapping: Tensor, no_lora: Tensor) -> Tensor | None:
    """vLLM leaves a stale mapping behind when it sets the flag, so the flag must win."""
    if is_compiling():
        return torch.where(no_lora.to(mapping.device), -1, mapping)
    return None if no_lora.item() else mapping


# The helpers below let a tensor with too few dimensions pass, for the op to refuse by name.


def _common_columns(weights: Tensor, output: Tensor) -> Tensor:
    sizes, columns = weights.shape, output.shape
    if len(sizes) > 2 and len(columns) == 2 and sizes[-2] > columns[1]:
        return weights[..., : columns[1], :]
    return weights


def _check_slice_size(op: str, slice_size: int, weights: Tensor) -> None:
    if weights.dim() > 2 and weights.shape[-2] != slice_size:
        expected = f"be {weights.shape[-2]}, the width of lora_b_weights"
        refuse(op, "slice_size", expected, slice_size)


def _check_slices(
    op: str, weights: Sequence[Tensor], low_rank_name: str, low_rank: Tensor, any_width: bool
) -> None:
    """Refuses a list in which a later slice could fail after an earlier one has been written."""
    if low_rank.dim() != 3 or low_rank.shape[0] != len(weights):
        refuse_shape(op, low_rank_name, f"[{len(weights)}, tokens, rank]", low_rank)
    kinds = [_kind(tensor, any_width) for tensor in weights] if len(weights) > 1 else []
    for i, kind in enumerate(kinds):
        if kind != kinds[0]:
            tensor = weights[i]
            got = f"{tensor.dtype} {list(tensor.shape)}, strides {tensor.stride()}, {tensor.device}"
            refuse(op, f"weights[{i}]", "be like weights[0]", got)


def _kind(weights: Tensor, any_width: bool) -> tuple[object, ...]:
    """What the slices of one call share: all but an expand's width and the outer strides."""
    sizes = tuple(weights.shape)
    shape = sizes[:-2] + sizes[-1:] if any_width else sizes
    return weights.dtype, weights.device, len(sizes), shape, weights.stride()[-1:]


def _offsets(
    op: str, inputs: Tensor, weights: Sequence[Tensor], output: Tensor, start: int
) -> list[int]:
    """The first column of each slice, once it is known that all of them fit."""
    _check_slices(op, weights, "inputs", inputs, any_width=True)
    offsets = [start]
    for tensor in weights:
        offsets.append(offsets[-1] + (tensor.shape[-2] if tensor.dim() > 2 else 0))
    if output.dim() == 2 and offsets[-1] > output.shape[1]:
        refuse_shape(op, "output_tensor", f"[tokens, at least {offsets[-1]}]", output)
    return offsets
