"""Root-mean-square normalisation."""

from torch import Tensor, contiguous_format, empty_like, float32

from . import _ops
from ._errors import refuse_shape
from ._fp8 import codes_dtype


def rms_norm(
    input: Tensor, weight: Tensor | None, eps: float, *, out: Tensor | None = None
) -> Tensor:
    """Returns `x * rsqrt(mean(x * x) + eps) * weight` for each row `x`, rounded once.

    Args:
        input: `[..., hidden]`, of 1 to 4 dimensions.
        weight: `[hidden]` in the dtype of `input`, or None for ones.
        eps: Finite and not negative.
        out: Where to write the result. It may be `input` itself.

    >>> rms_norm(torch.tensor([[2.0, -2.0]]), torch.tensor([1.0, 3.0]), 0.0)
    tensor([[ 1., -3.]])
    """
    if out is None:
        out = empty_like(input, memory_format=contiguous_format)
    _ops.rms_norm(out, input, weight, eps)
    return out


def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> None:
    """Adds `input` to `residual`, then writes the `rms_norm` of that rounded sum to `input`.

    >>> input, residual = torch.tensor([[1.0, -3.0]]), torch.ones(1, 2)
    >>> fused_add_rms_norm(input, residual, None, 0.0)
    >>> input, residual
    (tensor([[ 1., -1.]]), tensor([[ 2., -2.]]))
    """
    _ops.fused_add_rms_norm(input, residual, weight, eps)


def fused_add_rms_norm_fp8_quant(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float,
    *,
    scale_ub: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`fused_add_rms_norm`, then `scaled_fp8_quant` per token, with the same bits in one call.

    Args:
        input: `[tokens, hidden]`. It is left as it is.
        residual: Gets `input` added to it. With None, `input` alone is normalised.
        weight: `[hidden]` in the dtype of `input`, or None for ones.
        eps: Finite and not negative.
        scale_ub: One fp32 element that caps each normalised row's largest magnitude.
        out: `[tokens, hidden]` for the codes, in either format.

    Returns:
        The codes, and fp32 scales `[tokens, 1]`.

    >>> weight = torch.tensor([1.0, 896.0])
    >>> codes, scales = fused_add_rms_norm_fp8_quant(torch.ones(1, 2), torch.ones(1, 2), weight, 0)
    >>> codes.float().tolist(), scales.tolist()
    ([[0.5, 448.0]], [[2.0]])
    """
    if input.dim() != 2:
        refuse_shape("fused_add_rms_norm_fp8_quant", "input", "[tokens, hidden]", input)
    if out is None:
        out = empty_like(input, dtype=codes_dtype(input), memory_format=contiguous_format)
    scales = input.new_empty(input.shape[0], 1, dtype=float32)
    _ops.fused_add_rms_norm_fp8_quant(out, scales, input, residual, weight, eps, scale_ub)
    return out, scales
