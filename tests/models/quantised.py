"""Writes tiny checkpoints in the published formats. tests/formats uses the formats' own tools.

A format takes a weight, and returns the module's tensors and their values. Codes are random, and
no scale or zero point is the same in two modules.
"""

import json
import re
from functools import partial

import torch
from safetensors.torch import load_file, save_file

FP8, FMAX = torch.float8_e4m3fn, 448


def words(nibbles):
    """Packs the last dimension, lowest nibble first."""
    return (nibbles.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def int4(shape, group, symmetric=False, order_seed=None):
    rows, columns = shape
    g_idx = torch.arange(columns) // group
    if order_seed is not None:
        g_idx = g_idx[torch.randperm(columns, generator=torch.Generator().manual_seed(order_seed))]
    codes, zeros = torch.randint(16, shape), torch.randint(6, 10, (rows, -(-columns // group)))
    zeros = zeros.fill_(8) if symmetric else zeros
    scales = (torch.randint(8, 16, zeros.shape) / 1024).half()
    return codes, scales, zeros, g_idx.int(), (codes - zeros[:, g_idx]) * scales[:, g_idx].float()


def awq(shape):
    def packed(nibbles):
        return words(nibbles.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    codes, scales, zeros, _, values = int4(shape, 32)
    return dict(qweight=packed(codes), scales=scales.T, qzeros=packed(zeros)), values


def gptq(shape, offset=1, group=64, **options):
    codes, scales, zeros, g_idx, values = int4(shape, group, **options)
    tensors = dict(qweight=words(codes).T, scales=scales.T, qzeros=words(zeros.T - offset))
    return tensors | dict(g_idx=g_idx), values


def pack_quantized(shape, symmetric=True, order_seed=None):
    codes, scales, zeros, g_idx, values = int4(shape, 32, symmetric, order_seed)
    tensors = dict(weight_packed=words(codes), weight_scale=scales.bfloat16())
    tensors |= {} if symmetric else dict(weight_zero_point=words(zeros.T).T)
    tensors |= {} if order_seed is None else dict(weight_g_idx=g_idx)
    return tensors | dict(weight_shape=torch.tensor(shape)), values


def fp8(shape, block, key="weight_scale", input_scale=None):
    """A scale covers `block`, in which None stands for a whole side."""
    rows, columns = (torch.arange(n) // (size or n) for n, size in zip(shape, block, strict=True))
    codes = (torch.randn(shape) * 64).clamp(-FMAX, FMAX).to(FP8)
    scales = 2.0 ** torch.randint(-11, -9, (rows[-1] + 1, columns[-1] + 1))
    tensors = {"weight": codes, key: scales if any(block) else scales.squeeze()}
    tensors |= {"input_scale": torch.tensor([input_scale])} if input_scale else {}
    return tensors, codes.float() * scales[rows][:, columns]


def mxfp4(shape):
    """For gpt-oss's experts, whose plain weights are `[experts, in, out]`."""
    experts, columns, rows = shape
    codes = torch.randint(16, (experts, rows, columns // 32, 32))
    scales = torch.randint(120, 123, codes.shape[:-1])
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([sizes, -sizes])[codes] * 2.0 ** (scales[..., None] - 127)
    blocks = codes[..., ::2] | codes[..., 1::2] << 4
    return dict(blocks=blocks.byte(), scales=scales.byte()), values.flatten(2).mT


def through_fp8(x, group=None, scale=None):
    """The values of an input's codes."""
    parts = x.float().split(group or x.shape[-1], -1)
    scales = [scale or part.abs().amax(-1, keepdim=True).clamp(min=1e-10) / FMAX for part in parts]
    codes = [(p / s).clamp(-FMAX, FMAX).to(FP8).float() for p, s in zip(parts, scales, strict=True)]
    return torch.cat([c * s for c, s in zip(codes, scales, strict=True)], -1).to(x.dtype)


def save(model, folder, config, formats):
    """Saves `folder/quantised`, and `folder/plain` with its values. `formats` maps a pattern to
    the format of the weights whose names it finds, or None; the first to match counts.

    Returns what fp8 does to the input of each module that it quantises."""
    torch.manual_seed(0)
    for name in ("plain", "quantised"):
        model.save_pretrained(folder / name)
    file = "model.safetensors"
    plain = {name: tensor.clone() for name, tensor in load_file(folder / "plain" / file).items()}
    stored, inputs = dict(plain), {}
    for name, weight in plain.items():
        format = next((each for pattern, each in formats.items() if re.search(pattern, name)), None)
        if format and weight.dim() > 1:
            tensors, plain[name] = format(stored.pop(name).shape)
            prefix = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
            stored |= {prefix + key: tensor for key, tensor in tensors.items()}
            if "weight" in tensors:
                options = format.keywords
                group, scale = options["block"][1], options.get("input_scale")
                inputs[prefix[:-1]] = partial(through_fp8, group=group, scale=scale)
    for name, tensors in (("plain", plain), ("quantised", stored)):
        save_file({key: each.contiguous() for key, each in tensors.items()}, folder / name / file)
    file = folder / "quantised/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": config}))
    return inputs


def compressed(weights, inputs=None, **others):
    """A quantization_config of compressed-tensors."""
    format = "pack-quantized" if weights["type"] == "int" else "float-quantized"
    groups = {"group_0": dict(targets=["Linear"], weights=weights, input_activations=inputs)}
    return dict(quant_method="compressed-tensors", format=format, config_groups=groups) | others
