"""AWQ dequantisation."""

import torch
from torch import Tensor, float16

from .base import Workload, compiled


def _unpack(words: Tensor) -> Tensor:
    column = torch.arange(8, device=words.device, dtype=words.dtype)
    shifted: Tensor = words[..., None].bitwise_right_shift(column // 2 * 4 + column % 2 * 16)
    return shifted.bitwise_and(15).flatten(-2)


def _dequantize(qweight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    groups = _unpack(qweight).unflatten(0, (len(scales), -1))
    weight: Tensor = (groups - _unpack(zeros)[:, None]) * scales[:, None]
    return weight.flatten(0, 1)


class Awq(Workload):
    name = "awq_dequantize"
    fields = "groups, columns, group_size"
    dtype = float16
    shapes = ((4, 32768, 128), (32, 4096, 128), (28, 18944, 128))
    odd_shapes = ((12, 256, 128), (12, 8960, 128), (45, 2880, 64), (64, 28672, 128))

    def vllm(self) -> None:
        self.out = torch.ops._C.awq_dequantize(self.qweight, self.scales, self.zeros, 0, 0, 0)

    def sglang(self) -> None:
        self.out = torch.ops.sgl_kernel.awq_dequantize(self.qweight, self.scales, self.zeros)

    def compiled(self) -> None:
        self.out = compiled(_dequantize)(self.qweight, self.scales, self.zeros)
