"""Has each format's own tool quantise a model's linear layers, by rounding to nearest.

A writer takes a bf16 model, the names of its layers, and a function that runs it. It returns the
tool's `quantization_config` and each layer's tensors. It leaves the tool's own dequantised values
in the model, and has the layers' inputs go through fp8 if the format's do.
"""

import importlib.util
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from models.quantised import through_fp8
from torch.nn import Linear, Parameter

GROUP = 64  # SmolLM2 is 576 wide, and AutoAWQ and compressed-tensors need whole groups


def linear_of(weight):
    layer = Linear(*reversed(weight.shape), bias=False, device="meta")
    layer.weight = Parameter(weight, requires_grad=False)
    return layer


def each_layer(model, names, write):
    layers = {}
    for name in names:
        layer = model.get_submodule(name)
        layers[name], layer.weight.data = write(layer.weight.data)
    return layers


def quantise_inputs(model, names, group):
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(lambda _, x: through_fp8(*x, group))


def autoawq(model, names, run):
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    def write(weight):
        options = SimpleNamespace(w_bit=4, group_size=GROUP, zero_point=True)
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(options, weight.half())
        scales, zeros = scales.T.contiguous(), zeros.T.contiguous()
        layer = WQLinear_GEMM.from_linear(linear_of(rounded), 4, GROUP, scales=scales, zeros=zeros)
        values = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, GROUP)
        return layer.state_dict(), values.T

    config = AwqConfig(q_group_size=GROUP, modules_to_not_convert=left_out(model, names))
    return config.to_transformers_dict(), each_layer(model, names, write)


def left_out(model, names):
    modules = model.named_modules()
    return [name for name, module in modules if isinstance(module, Linear) and name not in names]


def rounded_in_groups(quantizer, weight, group, act_order):
    """What a GPTQ packer takes. Act-order sorts the channels, here by the size of their weights."""
    weight, columns = weight.float(), weight.shape[1]
    order = weight.norm(dim=0).argsort(descending=True) if act_order else torch.arange(columns)
    scales, zeros = [], []
    for channels in order.split(group):
        quantizer.find_params(weight[:, channels], weight=True)
        weight[:, channels] = quantizer.quantize(weight[:, channels])
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    g_idx = (order.argsort() // group).int()
    return linear_of(weight.half()), torch.cat(scales, 1), torch.cat(zeros, 1), g_idx


def autogptq(model, names, run):
    # These two packages' own files import parts of transformers 4 that the packer does not need.
    for name in ("auto_gptq", "auto_gptq.nn_modules"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import Quantizer
    from transformers import GPTQConfig

    def write(weight):
        (rows, columns), quantizer = weight.shape, Quantizer()
        quantizer.configure(4, perchannel=True, sym=True)
        layer = QuantLinear(4, 128, columns, rows, bias=True)
        layer.pack(*rounded_in_groups(quantizer, weight, 128, act_order=True))
        tensors = layer.state_dict()
        return tensors, layer.float()(torch.eye(columns)).T.half()  # it can only multiply

    config = GPTQConfig(bits=4, group_size=128, desc_act=True).to_dict()
    return config, each_layer(model, names, write)


def gptqmodel(model, names, run, format, group, act_order):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import Quantizer
    from gptqmodel.utils import model as conversions

    dynamic = {f"-:{name}": {} for name in left_out(model, names)}
    options = dict(bits=4, group_size=group, sym=False, desc_act=act_order)
    config = QuantizeConfig(**options, format=format, dynamic=dynamic, offload_to_disk=False)

    def write(weight):
        (rows, columns), quantizer = weight.shape, Quantizer(config)
        quantizer.configure(perchannel=True)
        layer = TorchLinear(**options, in_features=columns, out_features=rows)
        layer.pack_original(*rounded_in_groups(quantizer, weight, group, act_order))
        if format == "gptq":
            conversions.convert_gptq_v2_to_v1_format_module(layer, config)
        tensors = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
        if format == "gptq":
            with torch.inference_mode():
                conversions.convert_gptq_v1_to_v2_format_module(layer, 4, torch.int32)
        return tensors, layer.dequantize_weight().T.clone()

    return config.to_dict(), each_layer(model, names, write)


def compressed_tensors(model, names, run, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams

    def observe(layer, kind, args, values):
        """Does the work of llm-compressor's min-max observer."""
        rows, columns = values.shape
        blocks = dict(tensor=(rows, columns), channel=(1, columns), group=(1, GROUP))
        block = blocks.get(args.strategy, args.block_structure)
        pool = partial(torch.nn.functional.max_pool2d, kernel_size=block, ceil_mode=True)
        low, high = -pool(-values[None])[0], pool(values[None])[0]
        found = calculate_qparams(low, high, args)
        for key, value in zip(("scale", "zero_point"), found, strict=True):
            if (parameter := getattr(layer, f"{kind}_{key}", None)) is not None:
                parameter.data.copy_(value.view(parameter.shape))

    scheme = q.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = GROUP
    layers, inputs = {name: model.get_submodule(name) for name in names}, {}
    static = scheme.input_activations and not scheme.input_activations.dynamic
    if static:
        note = lambda layer, x: inputs.update({layer: x[0].abs().amax().view(1, 1)})  # noqa: E731
        hooks = [layer.register_forward_pre_hook(note) for layer in layers.values()]
        run()
        for hook in hooks:
            hook.remove()
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, ignore=left_out(model, names))
    q.apply_quantization_config(model, config)
    for layer in layers.values():
        observe(layer, "weight", scheme.weights, layer.weight.data)
        if static:
            observe(layer, "input", scheme.input_activations, inputs[layer])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: layer.state_dict() for name, layer in layers.items()}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)  # the layers quantise their inputs themselves
    if scheme.weights.strategy == "block":  # but only in whole groups of 128
        model.apply(q.disable_quantization)
        quantise_inputs(model, names, 128)
    return config, tensors


def transformers_fp8(model, names, run, block):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(modules_to_not_convert=left_out(model, names))
    config.weight_block_size = block
    quantizer = SimpleNamespace(quantization_config=config)

    def write(weight):
        # It takes only whole blocks. Published checkpoints have partial ones, as cutting leaves.
        rows, columns = weight.shape
        padding = (0, -columns % 128, 0, -rows % 128) if block else (0, 0)
        padded = {"layer.weight": torch.nn.functional.pad(weight, padding)}
        codes, scales = Fp8Quantize(quantizer).convert(padded).values()
        values = Fp8Dequantize(quantizer).convert(dict(weight=codes, weight_scale_inv=scales))
        tensors = dict(weight=codes[:rows, :columns], weight_scale_inv=scales)
        return tensors, values["weight"][:rows, :columns]

    quantise_inputs(model, names, block and 128)  # its own product needs a GPU
    return config.to_dict(), each_layer(model, names, write)


def mxfp4(weight):
    """torchao writes `[experts, out, in]` as gpt-oss stores it, and transformers reads that."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    scales, codes = to_mx(weight.contiguous(), torch.float4_e2m1fn_x2, 32)
    blocks = codes.view(torch.uint8).view(*weight.shape[:2], -1, 16)
    scales = scales.view(torch.uint8).view(blocks.shape[:-1])
    return dict(blocks=blocks, scales=scales), convert_moe_packed_tensors(blocks, scales).mT


WRITERS = {
    "AutoAWQ": autoawq,
    "AutoGPTQ, act-order": autogptq,
    "GPTQModel, v1": partial(gptqmodel, format="gptq", group=32, act_order=False),
    "GPTQModel, v2, act-order": partial(gptqmodel, format="gptq_v2", group=64, act_order=True),
    **{
        f"compressed-tensors, {preset}": partial(compressed_tensors, preset=preset)
        for preset in ("W4A16", "W4A16_ASYM", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")
    },
    "transformers, fp8 per tensor": partial(transformers_fp8, block=None),
    "transformers, fp8 blocks": partial(transformers_fp8, block=(128, 128)),
}
