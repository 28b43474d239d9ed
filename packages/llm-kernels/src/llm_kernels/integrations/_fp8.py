"""Runs transformers' `FP8Linear` through `linear`, and reads the weights of its `FP8Experts`.

Their layout is ours. So each call reads the module's own parameters, and nothing is kept.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kernels_common._ops.packing import PackedWeight, _packed
from kernels_common._weights import BLOCK

from .. import linear
from ._serving import is_inference, kernel_obstacle

ORIGIN = "transformers.integrations.finegrained_fp8"


def weight_obstacle(codes: Tensor, scales: Tensor, block: Any, parts: int = 1) -> str | None:
    """For a weight that is `parts` matrices on top of each other, each quantised alone."""
    if type(codes) not in (nn.Parameter, Tensor) or not codes.is_contiguous():
        return "its fp8 weights are not plain, contiguous tensors"
    if codes.dtype != torch.float8_e4m3fn or not scales.is_floating_point():
        return f"its fp8 scheme has codes in {codes.dtype} and scales in {scales.dtype}"
    *experts, rows, columns = codes.shape
    if rows % (8 * parts) or columns % 16:
        return "its fp8 outputs are no multiple of 8, or its inputs of 16"
    if block is None:
        fits = scales.shape == (*experts, parts, 1) if experts else scales.numel() == 1
    elif tuple(block) != (BLOCK, BLOCK):
        return f"its fp8 blocks are {block[0]} by {block[1]}, not {BLOCK} by {BLOCK}"
    elif parts > 1 and rows % (BLOCK * parts):
        return "its gate ends inside an fp8 block"
    else:
        fits = scales.shape == (*experts, -(-rows // BLOCK), -(-columns // BLOCK))
    return None if fits else f"its fp8 scales have the shape {list(scales.shape)}"


def weight_of(codes: Tensor, scales: Tensor, block: Any) -> PackedWeight:
    """What `pack_fp8` gives, but without its copy of the scales, which could go stale."""
    scales, rows = scales.float(), codes.shape[-2]
    if block is None and codes.dim() == 2:
        scales = scales.reshape(1).expand(rows)
    elif block is None:
        scales = scales.expand(-1, -1, rows // scales.shape[1]).flatten(1)
    return _packed("fp8", codes.shape, codes, scales)


def obstacle(layer: Any) -> str | None:
    """Why the layer cannot be served at present."""
    if layer.block_size is not None and layer.activation_scale is not None:
        return "its fp8 scheme has blocks and a static input scale"
    reason = weight_obstacle(layer.weight, layer.weight_scale_inv, layer.block_size)
    return reason or kernel_obstacle("fp8_linear", layer.weight.device)


def forward(layer: Any, input: Tensor) -> Any:
    if not is_inference(input) or obstacle(layer):
        return type(layer).forward(layer, input)
    weight = weight_of(layer.weight, layer.weight_scale_inv, layer.block_size)
    bias, scale = layer.bias, layer.activation_scale
    bias = None if bias is None else bias.to(input.dtype)
    scale = None if scale is None else scale.float().reshape(1)
    return linear(input.contiguous(), weight, bias, input_scale=scale)
