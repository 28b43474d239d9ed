"""The mixture of experts of Qwen3-MoE, Mixtral and gpt-oss."""

from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import llm_kernels as K

from .adapter import Adapter
from .batch import Batch
from .checkpoint import Checkpoint
from .linear import Linear
from .weights import Weight, read_bias, read_weight


class Projection(NamedTuple):
    """One product of all the experts."""

    format: str
    weight: Weight
    bias: Tensor | None


class Experts:
    def __init__(self, checkpoint: Checkpoint, adapters: list[Adapter], name: str) -> None:
        config = self.config = checkpoint.config
        hidden, width, router = config.hidden, config.expert_width, "gate"
        self.activation: Literal["silu", "swigluoai"] = "silu"
        gate, up, down = "gate_proj", "up_proj", "down_proj"
        if config.family == "mixtral":
            name, gate, up, down = name.removesuffix("mlp") + "block_sparse_moe", "w1", "w3", "w2"
        experts = f"{name}.experts"
        if config.family == "gpt_oss":
            router, self.activation = "router", "swigluoai"
            rows = torch.arange(2 * width, device=checkpoint.device)
            gate_then_up = torch.cat([rows[::2], rows[1::2]])  # they are stored interleaved
            gate_up = read_gpt_oss(checkpoint, f"{experts}.gate_up_proj", gate_then_up, hidden)
            in_order = torch.arange(hidden, device=checkpoint.device)
            down_proj = read_gpt_oss(checkpoint, f"{experts}.down_proj", in_order, width)
        else:
            gate_up = read_each(checkpoint, experts, [gate, up], width, hidden)
            down_proj = read_each(checkpoint, experts, [down], hidden, width)
        self.gate_up, self.down = gate_up, down_proj
        self.router = Linear(checkpoint, adapters, hidden, {f"{name}.{router}": config.experts})
        if len(formats := {gate_up.format, down_proj.format}) > 1:
            raise ValueError(f"{experts} must have one format, got {sorted(formats)}")

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        # gpt-oss takes a softmax of the best logits, which is the same as renormalising.
        logits, config = self.router(x, batch), self.config
        weights, ids = K.topk_softmax(logits, config.top_k, renormalize=config.renormalize)
        return K.moe_experts(
            x, self.gate_up.weight, self.down.weight, weights, ids,
            activation=self.activation, gate_up_bias=self.gate_up.bias, down_bias=self.down.bias,
        )  # fmt: skip


def read_each(
    checkpoint: Checkpoint, name: str, parts: list[str], rows: int, columns: int
) -> Projection:
    """Stacks experts that are stored as modules of their own."""
    count = checkpoint.config.experts
    modules = [[f"{name}.{expert}.{part}" for part in parts] for expert in range(count)]
    experts = []
    for names in modules:
        # K.moe_experts takes no static scale: it finds one for each token.
        stored, *others = (
            replace(read_weight(checkpoint, each, rows, columns), input_scale=None)
            for each in names
        )
        for other in others:
            if not stored.can_join(other):
                raise ValueError(f"{stored.name} and {other.name} cannot be one product")
            stored = stored.join(other)
        experts.append(stored)
        if not stored.matches(experts[0]):
            raise ValueError(f"{stored.name} must be quantised as {experts[0].name} is")

    tensors = [torch.stack(each) for each in zip(*(e.tensors for e in experts), strict=True)]
    orders = [expert.g_idx for expert in experts if expert.g_idx is not None]
    stacked = replace(experts[0], tensors=tensors, g_idx=torch.stack(orders) if orders else None)
    bias = read_bias(checkpoint, {each: rows for names in modules for each in names})
    return Projection(
        stacked.format, stacked.pack(), bias if bias is None else bias.view(count, -1)
    )


def read_gpt_oss(checkpoint: Checkpoint, name: str, order: Tensor, columns: int) -> Projection:
    """gpt-oss stores its experts stacked, in mxfp4 or else transposed. `order` picks the rows."""
    shape = checkpoint.config.experts, len(order)
    bias = checkpoint.take(f"{name}_bias", *shape)[:, order]
    if f"{name}_blocks" in checkpoint:
        blocks = checkpoint.take_raw(f"{name}_blocks", *shape, columns // 32, 16)
        scales = checkpoint.take_raw(f"{name}_scales", *shape, columns // 32)
        return Projection("mxfp4", K.pack_mxfp4(blocks[:, order], scales[:, order]), bias)
    transposed = checkpoint.take(name, shape[0], columns, shape[1])
    return Projection("plain", transposed.mT[:, order].contiguous(), bias)
