"""Random weights in each checkpoint format, with the values that they stand for."""

import torch
from vllm.model_executor.layers.quantization import get_quantization_config

GROUP = 128


def _compressed(format, weights, inputs=None):
    group = dict(targets=["Linear"], weights=weights, input_activations=inputs)
    return dict(quant_method="compressed-tensors", format=format, config_groups={"all": group})


_INT4 = dict(num_bits=4, type="int", strategy="group", group_size=GROUP)
_FP8 = dict(num_bits=8, type="float", symmetric=True)
_DYNAMIC = dict(quant_method="fp8", activation_scheme="dynamic")
CONFIGS = {
    "plain": None,
    "awq": dict(quant_method="awq", bits=4, group_size=GROUP, zero_point=True),
    "gptq": dict(quant_method="gptq", bits=4, group_size=GROUP, sym=True, desc_act=False),
    "groups of 16": _compressed("pack-quantized", _INT4 | dict(symmetric=True, group_size=16)),
    "int4": _compressed("pack-quantized", _INT4 | dict(symmetric=True)),
    "int4 zeros": _compressed("pack-quantized", _INT4 | dict(symmetric=False)),
    "fp8 tensor": _DYNAMIC,
    "fp8 static": dict(quant_method="fp8", activation_scheme="static"),
    "fp8 blocks": _DYNAMIC | dict(weight_block_size=[GROUP, GROUP]),
    "fp8 channels": _compressed(
        "float-quantized",
        _FP8 | dict(strategy="channel"),
        _FP8 | dict(strategy="token", dynamic=True),
    ),
}


def quant_config(format):
    config = CONFIGS[format]
    return config and get_quantization_config(config["quant_method"]).from_config(dict(config))


def _words(nibbles, order=range(8)):
    """Packs the last dimension."""
    eights = nibbles.unflatten(-1, (-1, 8))
    return sum(eights[..., source] << 4 * place for place, source in enumerate(order)).int()


def matrix(format, rows, columns):
    """Returns the checkpoint's tensors by name, and the fp32 weight."""
    size = columns**-0.5
    if format == "plain":
        weight = (size * torch.randn(rows, columns)).bfloat16()
        return {"weight": weight}, weight.float()
    if format.startswith("fp8"):
        codes = (64 * torch.randn(rows, columns)).to(torch.float8_e4m3fn)
        shapes = {"fp8 blocks": (rows // GROUP, columns // GROUP), "fp8 channels": (rows, 1)}
        scales = size / 64 * (0.5 + torch.rand(shapes.get(format, ()), dtype=torch.float32))
        if format == "fp8 blocks":
            spread = scales.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
            return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread
        static = {"input_scale": torch.rand((), dtype=torch.float32) / 100 + 0.2}  # none clips
        tensors = {"weight": codes, "weight_scale": scales}
        return tensors | (static if format == "fp8 static" else {}), codes.float() * scales
    codes, groups = torch.randint(16, (rows, columns)), (rows, columns // GROUP)
    scales = (size / 6 * (0.5 + torch.rand(groups))).bfloat16()
    has_zeros = format in ("awq", "int4 zeros")
    zeros = torch.randint(4, 12, groups) if has_zeros else torch.full(groups, 8)
    steps = codes - zeros.repeat_interleave(GROUP, 1)
    weight = steps * scales.float().repeat_interleave(GROUP, 1)
    if format == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        packed = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order)}
        return packed | {"scales": scales.T}, weight
    if format == "gptq":
        return {"qweight": _words(codes).T, "scales": scales.T}, weight
    points = {"weight_zero_point": _words(zeros.T).T} if has_zeros else {}
    return {"weight_packed": _words(codes), "weight_scale": scales} | points, weight


def load(layer, format, rows, columns, *shard):
    """Through the layer's own loader, which cuts out its rank's part."""
    tensors, weight = matrix(format, rows, columns)
    for name, tensor in tensors.items():
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, tensor, *shard)
    return weight


def tolerance(format):
    """fp8 rounds the input to three bits."""
    return 0.08 if format.startswith("fp8") else 0.012
