"""AWQ dequantisation. Every contender allocates its output, as the peers' ops do."""

import torch
from torch import Tensor, float16

import llm_kernels as K
from kernels_common import OPS

from .base import Workload, compiled, integers, normal, output, size_of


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
    fields = "rows, columns, group"
    shapes = ((512, 32768, 128), (4096, 4096, 128), (3584, 18944, 128))
    odd_shapes = ((1536, 256, 128), (1536, 8960, 128), (2880, 2880, 64), (8192, 28672, 128))

    def __init__(self, rows: int, columns: int, group: int) -> None:
        def words(count: int) -> Tensor:
            return integers(256, count, columns // 2, dtype=torch.uint8).view(torch.int32)

        scales = normal(rows // group, columns, std=0.01, dtype=float16)
        self.inputs = words(rows), scales, words(rows // group)
        self.out = output(rows, columns, dtype=float16)

    def ours(self) -> None:
        self.out = K.awq_dequantize(*self.inputs)

    def vllm(self) -> None:
        self.out = torch.ops._C.awq_dequantize(*self.inputs, 0, 0, 0)

    def sglang(self) -> None:
        self.out = torch.ops.sgl_kernel.awq_dequantize(*self.inputs)

    def compiled(self) -> None:
        self.out = compiled(_dequantize)(*self.inputs)

    def reference(self) -> None:
        OPS["awq_dequantize"].reference(self.out, *self.inputs)

    def result(self) -> list[Tensor]:
        return [self.out]

    def moved(self) -> int:
        return size_of(*self.inputs, self.out)
