"""Reads a module's weight in whichever format it has, joins weights, and packs them."""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

import llm_kernels as K

from .checkpoint import Checkpoint
from .scheme import BLOCK

Weight = Tensor | K.PackedWeight
TRANSPOSED = ("awq", "gptq", "gptq_v2")  # their tensors have the outputs last


@dataclass(frozen=True)
class Stored:
    """A weight before it is packed, since a packed one cannot be joined to another."""

    name: str
    format: str
    rows: int
    tensors: list[Tensor]  # codes, scales and zero points, as far as the format has them
    g_idx: Tensor | None = None
    input_scale: Tensor | None = None

    def matches(self, other: "Stored") -> bool:
        """Whether the two differ only in their values and their number of rows."""
        rest = slice(-1) if self.transposed else slice(1, None)
        mine, theirs = ([(t.dtype, t.shape[rest]) for t in each.tensors] for each in (self, other))
        return self.format == other.format and mine == theirs

    def can_join(self, other: "Stored") -> bool:
        """Whether one product can serve both."""
        ends_in_a_block = self.format == "fp8 blocks" and self.rows % BLOCK != 0
        same_input = equal(self.g_idx, other.g_idx) and equal(self.input_scale, other.input_scale)
        return self.matches(other) and same_input and not ends_in_a_block

    def join(self, other: "Stored") -> "Stored":
        pairs = zip(self.tensors, other.tensors, strict=True)
        tensors = [torch.cat(pair, -1 if self.transposed else 0) for pair in pairs]
        return replace(self, rows=self.rows + other.rows, tensors=tensors)

    @property
    def transposed(self) -> bool:
        return self.format in TRANSPOSED

    def pack(self) -> Weight:
        codes, *rest = self.tensors
        if self.format == "plain":
            return codes
        try:
            if self.format == "awq":
                return K.pack_awq(codes, *rest)
            if self.format == "fp8":
                return K.pack_fp8(codes, *rest)
            if self.format == "fp8 blocks":
                return K.pack_fp8(codes, *rest, block=(BLOCK, BLOCK))
            zeros, format = rest[1] if len(rest) > 1 else None, cast(Any, self.format)
            return K.pack_gptq(codes, rest[0], zeros, self.g_idx, checkpoint_format=format)
        except RuntimeError as error:
            raise ValueError(f"cannot load {self.name}: {error}") from None


def equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def read_weight(checkpoint: Checkpoint, name: str, rows: int, columns: int) -> Stored:
    scheme = checkpoint.config.scheme

    def take(part: str, *shape: int) -> Tensor:
        return checkpoint.take_raw(f"{name}.{part}", *shape)

    def first(*parts: str) -> Tensor | None:
        return next((take(part) for part in parts if f"{name}.{part}" in checkpoint), None)

    if scheme.format and f"{name}.qweight" in checkpoint:
        shape = (columns, rows // 8) if scheme.format == "awq" else (columns // 8, rows)
        tensors = [take("qweight", *shape), take("scales"), take("qzeros")]
        return Stored(name, scheme.format, rows, tensors, g_idx=first("g_idx"))

    if scheme.method and f"{name}.weight_packed" in checkpoint:
        take("weight_shape")
        tensors = [take("weight_packed", rows, columns // 8), take("weight_scale")]
        if (zeros := first("weight_zero_point")) is not None:
            tensors.append(zeros)
        return Stored(name, "compressed-tensors", rows, tensors, g_idx=first("weight_g_idx"))

    # Despite its name, weight_scale_inv multiplies the codes too.
    if scheme.method and (scales := first("weight_scale", "weight_scale_inv")) is not None:
        codes, scales, format = take("weight", rows, columns), scales.float(), "fp8"
        if scheme.blocks and scales.shape == (-(-rows // BLOCK), -(-columns // BLOCK)):
            format = "fp8 blocks"
        elif scales.numel() in (1, rows):  # a scale for each row lets unequal scales be joined
            scales = scales.reshape(-1, 1).expand(rows, 1)
        else:
            raise ValueError(f"the scales of {name}, of shape {list(scales.shape)}, do not fit it")
        if (input_scale := first("input_scale", "activation_scale")) is not None:
            input_scale = input_scale.float().flatten()
        return Stored(name, format, rows, [codes, scales], input_scale=input_scale)

    return Stored(name, "plain", rows, [checkpoint.take(f"{name}.weight", rows, columns)])


def read_bias(checkpoint: Checkpoint, widths: dict[str, int]) -> Tensor | None:
    """The modules' biases, end to end. AutoGPTQ gives one of zeros to each that it quantises."""
    if not any(f"{name}.bias" in checkpoint for name in widths):
        return None
    bias = torch.zeros(sum(widths.values()), dtype=checkpoint.dtype, device=checkpoint.device)
    for name, part in zip(widths, bias.split(list(widths.values())), strict=True):
        if f"{name}.bias" in checkpoint:
            part.copy_(checkpoint.take(f"{name}.bias", len(part)))
    return bias if bias.any() else None
