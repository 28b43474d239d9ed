"""Dequantisation of AWQ's packed 4-bit weights."""

from typing import Annotated

import torch
from torch import Tensor, int32

from .._checks import refuse_shape
from .._examples import Arguments, Data, Examples
from .._op import op
from .._signature import In, Must, Out, limit

__all__ = ["awq_dequantize"]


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
            refuse_shape("awq_dequantize", "qweight", "[rows, words]", qweight)
        rows, words = qweight.shape
        out = scales.new_empty(rows, 8 * words)
    _awq_dequantize.call(out, qweight, scales, zeros)
    return out


def _example(data: Data, groups: int, columns: int = 256, group_size: int = 4) -> Arguments:
    def words(rows: int) -> Tensor:
        return data.integers(-(2**31), 2**31, rows, columns // 8, dtype=int32)

    rows = groups * group_size
    scales, out = data.normal(groups, columns), data.output(rows, columns)
    return dict(out=out, qweight=words(rows), scales=scales, zeros=words(groups))


def _unpack(words: Tensor) -> Tensor:
    column = torch.arange(8, dtype=torch.int32, device=words.device)
    nibble = column // 2 + column % 2 * 4  # 0 4 1 5 2 6 3 7
    return ((words[..., None] >> 4 * nibble) & 15).flatten(1)


@op(
    args="AwqArgs",
    examples=Examples(_example, {"Qwen2.5-7B": dict(columns=4608, group_size=128)}, max_tokens=64),
    flops="2 * out.numel()",
)
def _awq_dequantize(
    out: Annotated[Tensor, Out("rows, 8 * words", "scales")],
    qweight: Annotated[Tensor, In("rows, words", int32), limit("words", 0, (2**63 - 1) // 8)],
    scales: Annotated[
        Tensor,
        In("groups, 8 * words"),
        Must("divides(groups, rows)", "have a row count that divides qweight's {rows}"),
    ],
    zeros: Annotated[Tensor, In("groups, words", int32)],
) -> None:
    if out.numel() == 0:
        return
    steps = _unpack(qweight).reshape(len(scales), -1, out.shape[1]) - _unpack(zeros)[:, None]
    # Adding 0 turns -0 into +0, as vLLM's fused multiply-add does.
    out.copy_((steps * scales.float()[:, None]).add_(0.0).flatten(0, 1))
