"""vLLM's scaled_fp8_quant, with its row padding and group shapes."""

from collections.abc import Sequence

from torch import Tensor, float32, uint8

from kernels_common._checks import refuse, refuse_shape
from kernels_common._ops import fp8

from .. import _ops

_OP = "scaled_fp8_quant"


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Tensor | None = None,
    group_shape: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """As `llm_kernels.scaled_fp8_quant`.

    The codes and per-token scales get at least `num_token_padding` rows; the extra ones are zeros.
    `group_shape` is the rows and columns that one element of a static scale covers, with -1 for
    all of them. As in vLLM, an option that the mode has no use for has no effect.
    """
    per_token = use_per_token_if_dynamic and scale is None
    blocks = scale
    if scale is not None and group_shape is not None and scale.numel() != 1:
        blocks = _as_blocks(scale, input, group_shape)
    if num_token_padding:
        if output is not None:
            refuse(_OP, "num_token_padding", "be None with output", num_token_padding)
        tokens, hidden = _shape_of(input)
        if num_token_padding > tokens:
            # As bytes, since an Ascend NPU cannot fill fp8.
            zeros = input.new_zeros(num_token_padding, hidden, dtype=uint8)
            codes = zeros.view(fp8.codes_dtype(input))
            if per_token:
                found = input.new_zeros(num_token_padding, 1, dtype=float32)
                _ops.fp8_quant_per_token(codes[:tokens], found[:tokens], input, scale_ub)
            else:
                _, found = fp8.scaled_fp8_quant(input, blocks, out=codes[:tokens])
            return codes, found if scale is None else scale
    codes, found = fp8.scaled_fp8_quant(
        input, blocks, per_token=per_token, scale_ub=scale_ub if per_token else None, out=output
    )
    return codes, found if scale is None else scale


def _shape_of(input: Tensor) -> Sequence[int]:
    if input.dim() != 2:
        refuse_shape(_OP, "input", "[tokens, hidden]", input)
    return input.shape


def _as_blocks(scale: Tensor, input: Tensor, group_shape: Sequence[int]) -> Tensor:
    """Views `scale` with one element for each group, as the op takes it."""
    if len(group_shape) != 2:
        refuse(_OP, "group_shape", "have two entries", group_shape)
    tokens, hidden = _shape_of(input)
    rows, columns = _group_count(tokens, group_shape[0]), _group_count(hidden, group_shape[1])
    blocks = scale
    if scale.dim() == 1:
        blocks = scale.unsqueeze(1 if columns == 1 else 0)
    if blocks.shape != (rows, columns):
        refuse_shape(_OP, "scale", f"{[rows, columns]} for group_shape {list(group_shape)}", scale)
    return blocks


def _group_count(extent: int, group: int) -> int:
    if group == -1:
        return 1
    if group < 1 or extent % group != 0:
        refuse(_OP, "group_shape", f"have -1 or a divisor of {extent}", group)
    return extent // group
