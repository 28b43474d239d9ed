"""The formats of vLLM's loaded weights, and their change into our layout.

Our layout stays in the layer's own parameters. So there is one copy of it, and vLLM's sleep mode
and reloading treat it as they do its own.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from kernels_common._ops.packing import pack_awq, pack_gptq
from kernels_common._weights import BLOCK, RUN, from_runs, pack, unpack

from .._awq import awq_words
from .._routing import HALVES, Unserved

_EIGHTS = -0x77777778  # a word of symmetric zero points


@dataclass
class Plain:
    codes: str
    label = "16-bit"
    kind = "plain"

    def check(self, layer: Any) -> None:
        if getattr(layer, self.codes).dtype not in HALVES:
            raise Unserved("their weights are not in fp16 or bf16")

    def pack(self, layer: Any) -> None:
        pass

    def parts(self, layer: Any) -> tuple[Any, ...]:
        return (getattr(layer, self.codes),)

    def unpacked(self, layer: Any) -> dict[str, Tensor]:
        """The tensors that `pack` has changed, as they were loaded."""
        return {}


@dataclass
class Fp8:
    codes: str
    scales: str
    block: list[int] | None
    widths: list[int]  # of the matrices that vLLM has stacked, each with a scale of its own
    loaded_scales: Tensor | None = None
    kind = "fp8"

    @property
    def label(self) -> str:
        return "block fp8" if self.block else "fp8"

    def check(self, layer: Any) -> None:
        codes, scales = getattr(layer, self.codes), getattr(layer, self.scales)
        *_, rows, columns = codes.shape
        if codes.dtype != torch.float8_e4m3fn or scales.dtype != torch.float32:
            raise Unserved("their codes are not e4m3fn, or their scales not fp32")
        if any(width % 8 for width in self.widths) or columns % 16:
            raise Unserved("their outputs are no multiple of 8, or their inputs of 16")
        blocks = -(-rows // BLOCK), -(-columns // BLOCK)
        if self.block and (list(self.block) != [BLOCK, BLOCK] or scales.shape[-2:] != blocks):
            raise Unserved(f"their blocks are not {BLOCK} by {BLOCK}")

    def pack(self, layer: Any) -> None:
        """Gives each row its matrix's scale, where vLLM would round all to the largest."""
        codes, scales = getattr(layer, self.codes), getattr(layer, self.scales).data
        if self.block or scales.dim() == codes.dim():
            return
        self.loaded_scales = scales.to("cpu", copy=True)
        scales = scales.reshape(*codes.shape[:-2], len(self.widths))
        # A checkpoint that was stacked already fills only the first, and the rest stay negative.
        scales = scales.where(scales >= 0, scales[..., :1])
        widths = torch.tensor(self.widths, device=scales.device)
        replace(layer, self.scales, scales.repeat_interleave(widths, -1)[..., None])

    def parts(self, layer: Any) -> tuple[Any, ...]:
        scales = getattr(layer, self.scales)
        return getattr(layer, self.codes), scales if self.block else scales.squeeze(-1)

    def unpacked(self, layer: Any) -> dict[str, Tensor]:
        if self.loaded_scales is None:
            return {}
        return {self.scales: self.loaded_scales.to(getattr(layer, self.codes).device, copy=True)}


@dataclass
class Int4:
    label: str
    codes: str
    scales: str
    zeros: str | None
    bits: int
    group_size: int
    group_shift: int = 0
    kind = "int4"

    def check(self, layer: Any) -> None:
        size, scales = self.group_size, getattr(layer, self.scales)
        if self.bits != 4:
            raise Unserved(f"their weights have {self.bits} bits")
        if size != -1 and (size < RUN or size & (size - 1)):
            raise Unserved(f"their groups have {size} channels")
        if scales.dtype not in HALVES:
            raise Unserved("their scales are not in fp16 or bf16")
        first, second = getattr(layer, self.codes).shape[-2:]
        if self.label == "AWQ":
            rows, columns, groups = 8 * second, first, scales.shape[-2]
        elif self.label == "GPTQ":
            rows, columns, groups = second, 8 * first, scales.shape[-2]
        else:
            rows, columns, groups = first, 8 * second, scales.shape[-1]
        if rows % 16 or columns % RUN or groups * (columns if size == -1 else size) != columns:
            raise Unserved("their outputs are no multiple of 16, or their inputs of a group")

    def pack(self, layer: Any) -> None:
        tensors = [
            getattr(layer, name).data for name in (self.codes, self.scales, self.zeros) if name
        ]
        if self.label == "AWQ":
            packed = pack_awq(*tensors, group_size=self.group_size)
        elif self.label == "GPTQ":
            packed = pack_gptq(*tensors, group_size=self.group_size)
        else:
            packed = pack_gptq(
                *tensors, group_size=self.group_size, checkpoint_format="compressed-tensors"
            )
        codes, scales, zeros, _, self.group_shift = packed._parts
        replace(layer, self.codes, codes)
        replace(layer, self.scales, scales)
        if self.zeros:
            if zeros is None:  # A reload may bring others, which a captured graph must then read.
                zeros = codes.new_full((*scales.shape[:-1], scales.shape[-1] // 8), _EIGHTS)
            replace(layer, self.zeros, zeros)

    def parts(self, layer: Any) -> tuple[Any, ...]:
        zeros = getattr(layer, self.zeros) if self.zeros else None
        codes, scales = getattr(layer, self.codes), getattr(layer, self.scales)
        return codes, scales, zeros, None, self.group_shift

    def unpacked(self, layer: Any) -> dict[str, Tensor]:
        runs, scales, zeros, *_ = self.parts(layer)
        matrices = [self._stored(from_runs(each)) for each in runs.data.view(-1, *runs.shape[-2:])]
        codes = torch.stack(matrices) if runs.dim() == 3 else matrices[0]
        is_transposed = self.label not in ("AWQ", "GPTQ")
        found = {self.codes: codes, self.scales: scales.data.mT if is_transposed else scales.data}
        if self.zeros:
            found[self.zeros] = zeros.data.mT if is_transposed else awq_words(unpack(zeros.data))
        return {name: t.clone(memory_format=torch.contiguous_format) for name, t in found.items()}

    def _stored(self, nibbles: Tensor) -> Tensor:
        """The checkpoint's words, from the `[out, in]` codes."""
        if self.label == "AWQ":
            return awq_words(nibbles.mT)
        return pack(nibbles).mT if self.label == "GPTQ" else pack(nibbles)


Format = Plain | Fp8 | Int4


def format_of(layer: Any, prefix: str, widths: list[int]) -> Format:
    """Of a linear layer's weight, or with the prefix `w13_` or `w2_` of the experts'."""
    method = getattr(layer, "scheme", None) or layer.quant_method
    found = _read(method, prefix, widths)
    found.check(layer)
    return found


def _read(method: Any, prefix: str, widths: list[int]) -> Format:
    """By the exact class, since a subclass may store or compute something else."""
    name, weight = type(method).__name__, f"{prefix}weight"
    checkpoint = f"{prefix}qweight", f"{prefix}scales"
    if not type(method).__module__.startswith("vllm."):
        raise Unserved(f"another plugin gave them {name}")
    match name:
        case "UnquantizedLinearMethod" | "UnquantizedEmbeddingMethod" | "UnquantizedFusedMoEMethod":
            return Plain(weight)
        case "Fp8LinearMethod" | "Fp8MoEMethod":
            block = method.weight_block_size
            return Fp8(weight, f"{weight}_scale_inv" if block else f"{weight}_scale", block, widths)
        case "CompressedTensorsW8A8Fp8" | "CompressedTensorsW8A8Fp8MoEMethod":
            return Fp8(weight, f"{weight}_scale", method.weight_block_size, widths)
        case "AutoAWQMarlinLinearMethod" | "AutoAWQLinearMethod" | "AutoAWQMoEMethod":
            config = method.quant_config
            if not config.zero_point:
                raise Unserved("they are in AWQ without zero points")
            return Int4(
                "AWQ", *checkpoint, f"{prefix}qzeros", config.weight_bits, config.group_size
            )
        case "AutoGPTQLinearMethod" | "AutoGPTQMoEMethod":
            config = method.quant_config  # vLLM takes only symmetric GPTQ, and no act-order
            return Int4("GPTQ", *checkpoint, None, config.quant_type.size_bits, config.group_size)
        case "CompressedTensorsWNA16" | "CompressedTensorsWNA16MoEMethod":
            zeros = None if method.symmetric else f"{weight}_zero_point"
            names = f"{weight}_packed", f"{weight}_scale", zeros
            return Int4("compressed-tensors int4", *names, method.num_bits, method.group_size)
    raise Unserved(f"we lack the format of {name}")


def replace(layer: Any, name: str, tensor: Tensor) -> None:
    import_module("vllm.model_executor.utils").replace_parameter(layer, name, tensor)
