"""Reads a layer of tests/data/quantised-layers.pt, which tests/formats/record.py writes."""

import json

import torch
from safetensors.torch import save_file

import llm_kernels as K
from examples.engine.checkpoint import Checkpoint
from examples.engine.weights import read_weight

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
CONFIG = dict.fromkeys(SIZES.split(), 1) | dict(model_type="llama", max_position_embeddings=1)


def sample(values):
    """Up to about 300 values, from all over the matrix."""
    return values.flatten()[:: 7 if values.numel() < 4096 else 61].cpu().clone()


def values(layer, folder, device):
    """As the engine reads them from a checkpoint."""
    tensors, config = layer["tensors"], json.loads(layer["quantization_config"])
    if config["quant_method"] == "mxfp4":
        return K.pack_mxfp4(**tensors).to(device).dequantize()
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": config}))
    save_file({f"layer.{key}": each for key, each in tensors.items()}, folder / "model.safetensors")
    checkpoint = Checkpoint(folder, device, torch.float32)
    weight = read_weight(checkpoint, "layer", *layer["shape"]).pack()
    checkpoint.check_all_taken()
    return weight.dequantize(layer["values"].dtype)
