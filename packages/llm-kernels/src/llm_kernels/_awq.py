"""Unpacking of AWQ's 4-bit weights."""

from torch import Tensor

from . import _ops
from ._errors import refuse_shape


def awq_dequantize(
    qweight: Tensor, scales: Tensor, zeros: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Returns the weight `(q - zero) * scale`, `[K, N]` in the dtype of `scales`.

    Column `8 * c + j` is nibble `(0, 4, 1, 5, 2, 6, 3, 7)[j]` of word `c`.

    Args:
        qweight: int32 `[K, N / 8]`.
        scales: `[groups, N]`; `groups` divides K.
        zeros: int32 `[groups, N / 8]`, packed like `qweight`.
        out: Where to write the weight.

    >>> word = torch.tensor([[0x76543210]], dtype=torch.int32)
    >>> awq_dequantize(word, torch.ones(1, 8), torch.zeros_like(word))
    tensor([[0., 4., 1., 5., 2., 6., 3., 7.]])
    """
    if out is None:
        if qweight.dim() != 2:
            refuse_shape("awq_dequantize", "qweight", "[rows, columns / 8]", qweight)
        rows, words = qweight.shape
        out = scales.new_empty(rows, 8 * words)
    _ops.awq_dequantize(out, qweight, scales, zeros)
    return out
