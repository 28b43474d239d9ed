"""Checks and conversions that the drop-in modules make."""

from collections.abc import Sequence

import torch
from torch import Tensor, uint8

from kernels_common._checks import refuse, refuse_shape


def fp32_bias(bias: Tensor | None) -> Tensor | None:
    """A 16-bit bias costs a launch here. Any other wrong dtype is left for the op to refuse."""
    if bias is not None and bias.dtype in (torch.float16, torch.bfloat16):
        return bias.float()
    return bias


def expect(
    op: str,
    name: str,
    tensor: Tensor,
    shape: Sequence[int] | None,
    dtypes: Sequence[torch.dtype],
    beside: Tensor,
) -> None:
    """Checks an argument that no op will see. A shape of None stands for one element."""
    if not isinstance(tensor, Tensor):
        refuse(op, name, "be a tensor", type(tensor).__name__)
    if shape is None and tensor.numel() != 1:
        refuse(op, name, "have one element", f"shape {list(tensor.shape)}")
    if shape is not None and tensor.shape != tuple(shape):
        refuse_shape(op, name, str(list(shape)), tensor)
    if tensor.dtype not in dtypes:
        refuse(op, name, f"have dtype {' or '.join(map(str, dtypes))}", tensor.dtype)
    if tensor.device != beside.device:
        refuse(op, name, f"be on {beside.device}", tensor.device)


def expect_output(
    op: str,
    name: str,
    tensor: Tensor,
    shape: Sequence[int],
    dtypes: Sequence[torch.dtype],
    beside: Tensor,
) -> None:
    """Also refuses what `copy_` would, which could be after another output has been written."""
    expect(op, name, tensor, shape, dtypes, beside)
    if any(step == 0 and size > 1 for size, step in zip(shape, tensor.stride(), strict=True)):
        refuse(op, name, "not overlap itself", f"strides {list(tensor.stride())}")


def as_rows(tensor: Tensor) -> Tensor:
    """`[..., width]` as a matrix: a view if the tensor is contiguous, else a copy."""
    dense = tensor.contiguous()
    return dense.flatten(0, -2) if dense.dim() > 1 else dense.view(1, dense.numel())


def write_back(tensor: Tensor, rows: Tensor) -> None:
    """Gives `tensor` what an op wrote to `as_rows(tensor)`."""
    if not tensor.is_contiguous():
        tensor.copy_(rows.view(tensor.shape))


def unit_stride(tensor: Tensor) -> Tensor:
    """The tensor itself if its last stride is 1, else a copy."""
    return tensor if tensor.dim() == 0 or tensor.stride(-1) == 1 else tensor.contiguous()


def write_rows(out: Tensor, values: Tensor, live: Tensor | None) -> None:
    """Copies the rows that `live` marks, or all of them. `live` has no last dimension."""
    values = values.view(out.shape)
    if live is not None and out.element_size() == 1:  # not every device selects among fp8
        values = torch.where(live[..., None], values.view(uint8), out.view(uint8)).view(out.dtype)
    elif live is not None:
        values = torch.where(live[..., None], values, out)
    out.copy_(values)


def flat_ids(topk_ids: Tensor) -> Tensor:
    """Expert ids of any rank and integer type, as a vector that alignment takes."""
    other = torch.int8, uint8, torch.int16, torch.uint16, torch.uint64
    return (topk_ids.long() if topk_ids.dtype in other else topk_ids).flatten()
