"""Runs GPTQModel's AWQ layers, which transformers loads such a checkpoint into, through `linear`.

Their codes and zero points become `Repacked` buffers, so each is held once. The scales have our
layout already.
"""

from copy import copy
from typing import Any

import torch
from torch import Tensor, int32, is_grad_enabled
from torch.compiler import is_compiling

from kernels_common._checks import FLOATS
from kernels_common._ops.packing import _packed, pack_awq
from kernels_common._weights import ONE_GROUP, RUN, from_runs, pack, unpack

from .. import linear
from ._repacked import Layout, Repacked
from ._serving import kernel_obstacle

# The others change the checkpoint's layout as they load. Some of these do at their first call.
_KEEP_THE_LAYOUT = (
    *("AwqTorchLinear", "AwqGEMMLinear", "AwqGEMMTritonLinear"),
    *("TorchAtenAwqLinear", "TorchFusedAwqLinear", "TorchCpuAvx512AwqLinear"),
)


def is_awq(layer: Any) -> bool:
    origin = type(layer).__module__
    return origin.startswith("gptqmodel.nn_modules.qlinear.") and origin.endswith("_awq")


def _pack_codes(qweight: Tensor) -> Tensor:
    one_group = qweight[:1]
    scales = one_group.new_ones(1, 8 * qweight.shape[1], dtype=torch.float32)
    codes: Tensor = pack_awq(qweight, scales, one_group)._parts[0]
    return codes


def _pack_zeros(qzeros: Tensor) -> Tensor:
    return pack(_transposed(unpack(qzeros), 2))


def awq_words(nibbles: Tensor) -> Tensor:
    return pack(_transposed(nibbles, 4))


def _transposed(nibbles: Tensor, rows: int) -> Tensor:
    """Each eight as a matrix. An AWQ word holds its four even outputs, and then its odd ones."""
    transposed: Tensor = nibbles.unflatten(-1, (-1, rows, 8 // rows)).mT
    return transposed.flatten(-3)


_LAYOUTS = {
    "qweight": Layout(_pack_codes, lambda runs: awq_words(from_runs(runs).mT)),
    "qzeros": Layout(_pack_zeros, lambda words: awq_words(unpack(words))),
}


def obstacle(layer: Any) -> str | None:
    """Why the layer cannot be served at present."""
    name, size, columns = type(layer).__name__, layer.group_size, layer.in_features
    if name not in _KEEP_THE_LAYOUT or getattr(layer, "linear_mode", None) == "inference":
        return (
            f"{name} holds its AWQ weight in another layout than GEMM. Load a GEMM checkpoint with "
            'quantization_config=AwqConfig(backend="torch_awq")'
        )
    if layer.bits != 4:
        return f"its AWQ weights have {layer.bits} bits, not 4"
    if columns % RUN or columns % size or (size != columns and (size < RUN or size & (size - 1))):
        return f"its AWQ weights have {columns} inputs in groups of {size}"
    if layer.adapter is not None:
        return "it has an adapter of GPTQModel's"
    words = layer.out_features // 8
    for buffer, rows in (("qweight", columns), ("qzeros", columns // size)):
        tensor = layer._buffers.get(buffer)
        if tensor is None or (tensor.dtype, tensor.shape) != (int32, (rows, words)):
            return "its AWQ tensors do not have the GEMM layout"
    return kernel_obstacle("int4_linear", layer.qweight.device)


@torch.inference_mode(False)
def repack(layer: Any) -> bool:
    """Whether the layer now holds our layout. `to()` and others may give it plain tensors again."""
    if obstacle(layer):
        return False
    for name, layout in _LAYOUTS.items():
        if type(tensor := layer._buffers[name]) is not Repacked:
            layer._buffers[name] = Repacked(tensor, layout.pack(tensor), layout)
    return True


def restore(layer: Any) -> None:
    for name in _LAYOUTS:
        if type(tensor := layer._buffers.get(name)) is Repacked:
            layer._buffers[name] = tensor.plain()


def forward(layer: Any, x: Tensor) -> Any:
    """It also serves under autocast, a compiler and global hooks, to spare an unpacking."""
    buffers = layer._buffers
    is_packed = type(buffers.get("qweight")) is type(buffers.get("qzeros")) is Repacked
    wanted = x.dtype in FLOATS and not (is_grad_enabled() and x.requires_grad)
    if wanted and (is_packed or (not is_compiling() and repack(layer))):
        scales, bias, columns = layer.scales, layer.bias, layer.in_features
        shift = ONE_GROUP if layer.group_size == columns else layer.group_size.bit_length() - 1
        parts = buffers["qweight"].held, scales, buffers["qzeros"].held, None, shift
        weight = _packed("int4", (layer.out_features, columns), *parts)
        return linear(x.contiguous(), weight, None if bias is None else bias.to(x.dtype))
    if any(type(buffers.get(name)) is Repacked for name in _LAYOUTS):
        layer = copy(layer)
        layer._buffers = dict(buffers)
        restore(layer)
    return type(layer).forward(layer, x)
