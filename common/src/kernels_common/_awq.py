"""Dequantisation of AWQ's packed 4-bit weights."""

import torch
from torch import Tensor

from ._checks import FLOATS, Arg, divides, holds
from ._op import Op


def _check(out: Arg, qweight: Arg, scales: Arg, zeros: Arg) -> None:
    qweight.expect_dtype(torch.int32)
    qweight.expect_dims(2, 2, "[rows, columns / 8]")
    qweight.expect_rows()
    rows, words = qweight.shape
    qweight.expect_count(words, 0, (2**63 - 1) // 8, "columns")
    scales.expect_dtype(*FLOATS)
    scales.expect_dims(2, 2, "[groups, columns]")
    groups = scales.shape[0]
    if not holds(divides(groups, rows)):
        scales.refuse_shape(f"have a row count that divides qweight's {rows}")
    scales.expect_matrix(groups, 8 * words)
    zeros.expect_dtype(torch.int32)
    zeros.expect_matrix(groups, words)
    out.expect_dtype_of(scales)
    out.expect_matrix(rows, 8 * words)


def _unpack(words: Tensor) -> Tensor:
    column = torch.arange(8, dtype=torch.int32, device=words.device)
    nibble = column // 2 + column % 2 * 4  # 0 4 1 5 2 6 3 7
    return ((words[..., None] >> 4 * nibble) & 15).flatten(1)


def _reference(out: Tensor, qweight: Tensor, scales: Tensor, zeros: Tensor) -> None:
    if out.numel() == 0:
        return
    steps = _unpack(qweight).reshape(len(scales), -1, out.shape[1]) - _unpack(zeros)[:, None]
    # Adding 0 turns -0 into +0, as vLLM's fused multiply-add does.
    out.copy_((steps * scales.float()[:, None]).add_(0.0).flatten(0, 1))


Op(
    "awq_dequantize",
    "Tensor(a!) out, Tensor qweight, Tensor scales, Tensor zeros",
    check=_check,
    reference=_reference,
)
