"""Writes tests/data/quantised-layers.pt. `nox -s test-formats -- --record` runs it."""

import json
from pathlib import Path

import torch
from models.recorded import sample

from . import tools

FILE = Path(__file__).parents[1] / "data/quantised-layers.pt"
# AutoAWQ and AutoGPTQ need multiples of 32, and blocks need more than one each way.
SHAPES = {"AutoGPTQ, act-order": (32, 160), "compressed-tensors, FP8_BLOCK": (136, 136)}
SHAPES |= {"AutoAWQ": (32, 128), "transformers, fp8 blocks": (8, 264)}


def entry(config, tensors, values):
    tensors = {key: each.detach().contiguous().clone() for key, each in tensors.items()}
    return dict(
        quantization_config=json.dumps(config),
        shape=tuple(values.shape),
        tensors=tensors,
        values=sample(values.detach()),
    )


@torch.no_grad()
def main():
    torch.manual_seed(0)
    layers = {}
    for name, writer in tools.WRITERS.items():
        rows, columns = SHAPES.get(name, (16, 128))
        weight = torch.randn(rows, columns) * torch.rand(rows, 1)
        weight[2] = weight[2].abs()  # its zero point is 0, which GPTQ's first format cannot hold
        model = torch.nn.Sequential(tools.linear_of(weight.bfloat16()))
        x = torch.randn(4, columns).bfloat16()
        config, tensors = writer(model, ["0"], lambda model=model, x=x: model(x))
        tensors["0"].pop("bias", None)
        layers[name] = entry(config, tensors["0"], model[0].weight)
    written = tools.mxfp4(torch.randn(2, 8, 96).bfloat16())
    layers["torchao, mxfp4"] = entry({"quant_method": "mxfp4"}, *written)
    torch.save(layers, FILE)


if __name__ == "__main__":
    main()
