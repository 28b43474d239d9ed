"""A product with a weight and its gate, in plain PyTorch: the steps of `linear` and of experts.

A weight with a leading dimension of experts multiplies an input that has the same.
"""

import torch
from torch import Tensor, float32

from ._op import Op, Run
from ._ops import activation, fp8
from ._weights import BLOCK, Weight, bands, fp8_values

# The names of launch/linear.h's Gate, in its order.
GATES = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "swigluoai": 3, None: 4}
NO_GATE = GATES[None]
_OAI_ALPHA, _OAI_LIMIT = 1.702, 7.0


def multiply(
    run: Run,
    input: Tensor,
    weight: Weight,
    bias: Tensor | None,
    dtype: torch.dtype,
    input_scale: Tensor | None = None,
) -> Tensor:
    """`input @ weight.mT + bias`, rounded once to `dtype`."""
    rows, columns = weight.codes.shape[-2], input.shape[-1]
    result = input.new_empty(*input.shape[:-1], rows, dtype=dtype)
    if columns == 0:
        return result.zero_() if bias is None else result.copy_(bias[..., None, :])
    if weight.is_fp8:
        input = _through_fp8(run, input, input_scale, weight)
    elif weight.order is not None:
        order = weight.order.long()[..., None, :]
        inside = order.clamp(0, columns - 1)
        input = input.gather(-1, inside.expand(input.shape)).masked_fill_(inside != order, 0)
    # The composite uses the device's 16-bit product. Scaled fp8 values do not fit 16 bits.
    arithmetic = float32 if run is Op.reference or weight.is_fp8 else dtype
    input = input.to(arithmetic)
    product, with_bias = (torch.mm, torch.addmm) if input.dim() == 2 else (torch.bmm, torch.baddbmm)
    with torch.autocast(input.device.type, enabled=False):
        for band in bands(rows, columns):
            values = weight.values(band, columns, dtype).to(arithmetic).mT
            if bias is None:
                result[..., band] = product(input, values)
            else:
                result[..., band] = with_bias(bias[..., None, band].to(arithmetic), input, values)
    return result


def gated(run: Run, halves: Tensor, gate: int) -> Tensor:
    if gate == NO_GATE:
        return halves
    if gate == GATES["swigluoai"]:
        g, u = halves.float().chunk(2, -1)
        g, u = g.clamp(max=_OAI_LIMIT), u.clamp(-_OAI_LIMIT, _OAI_LIMIT)
        return (g * torch.sigmoid(_OAI_ALPHA * g) * (u + 1)).to(halves.dtype)
    out = halves.new_empty(*halves.shape[:-1], halves.shape[-1] // 2)
    if gate == GATES["silu"]:
        run(activation._silu_and_mul, out, halves)
    else:
        run(activation._gelu_and_mul, out, halves, gate == GATES["gelu_tanh"])
    return out


def _through_fp8(run: Run, input: Tensor, scale: Tensor | None, weight: Weight) -> Tensor:
    """The fp32 values of the input's codes and scales."""
    codes = rows = input.flatten(0, -2)
    tokens, columns = rows.shape
    groups = -(-columns // BLOCK)
    if scale is not None:
        scale = scale.reshape(1 if scale.numel() == 1 else tokens, -1)
    if rows.itemsize > 1:
        if weight.has_blocks:
            rows = torch.nn.functional.pad(rows, (0, groups * BLOCK - columns))
        codes = rows.new_empty(rows.shape, dtype=weight.codes.dtype)
        if scale is not None:
            run(fp8._fp8_quant_static, codes, rows, scale)
        elif weight.has_blocks:
            scale = rows.new_empty(tokens, groups, dtype=float32)
            run(fp8._per_group_fp8_quant, codes, scale, rows, BLOCK, fp8.GROUP_EPS, False)
        else:
            scale = rows.new_empty(tokens, 1, dtype=float32)
            run(fp8._fp8_quant_per_token, codes, scale, rows, None)
    assert scale is not None
    return fp8_values(codes[:, :columns], scale).reshape(input.shape)
