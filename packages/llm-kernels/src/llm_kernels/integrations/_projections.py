"""Runs the linear layers that share an input into one tensor, and adds a batch's adapters to it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

Group = tuple[str, ...]

QKV, OUTPUT = ("q_proj", "k_proj", "v_proj"), ("o_proj",)
GATE_UP, DOWN = ("gate_proj", "up_proj"), ("down_proj",)

# While a mixed-adapter batch runs, this attribute of a module maps its groups to their `Served`.
SERVED = "_llm_kernels_served"


class Served(NamedTuple):
    """What takes the place of a group's LoRA layers."""

    sequences: int
    bases: Sequence[nn.Module]
    add_adapters: Callable[[Tensor, Tensor], None]  # to the rows of an output, given the input's


def is_hooked(module: nn.Module) -> bool:
    """Whether a call of the module runs more than its class's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in module.__dict__


def is_plain(layer: Any) -> bool:
    """Whether a product with the layer's weight is as good as a call of it."""
    return (
        type(layer) is nn.Linear
        and type(layer._parameters.get("weight")) in (nn.Parameter, Tensor)
        and not is_hooked(layer)
    )


def project(owner: nn.Module, group: Group, x: Tensor) -> tuple[Tensor, list[int]]:
    """Returns the outputs of `owner`'s layers side by side in a new tensor, and their widths."""
    batch = owner.__dict__.get(SERVED)
    served = batch.get(group) if batch else None
    layers: Sequence[Any]
    if served and served.sequences == x.shape[0]:
        layers = served.bases
    else:
        served, layers = None, [owner._modules[name] for name in group]
        if not all(map(is_plain, layers)):
            outputs = [layer(x) for layer in layers]
            return torch.cat(outputs, -1), [output.shape[-1] for output in outputs]

    *leading, hidden = x.shape
    rows = x.contiguous().view(-1, hidden)
    # Module.__getattr__ would take a microsecond for each parameter.
    tensors = [layer._parameters for layer in layers]
    widths = [own["weight"].shape[0] for own in tensors]
    if len(tensors) == 1:
        out = linear(rows, tensors[0]["weight"], tensors[0]["bias"])
    else:
        out = rows.new_empty(rows.shape[0], sum(widths))
        for own, columns in zip(tensors, out.split_with_sizes(widths, 1), strict=True):
            if own["bias"] is None:
                torch.mm(rows, own["weight"].t(), out=columns)
            else:
                torch.addmm(own["bias"], rows, own["weight"].t(), out=columns)
    if served:
        served.add_adapters(out, rows)
    return out.view(*leading, out.shape[1]), widths
