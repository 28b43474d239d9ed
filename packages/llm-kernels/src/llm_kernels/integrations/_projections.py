"""Runs the linear layers that share an input into one tensor, and adds a batch's adapters to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ._hooks import is_hooked, is_hooked_since, next_hook_id
from ._patches import Patch

Group = tuple[str, ...]

QKV, OUTPUT = ("q_proj", "k_proj", "v_proj"), ("o_proj",)
GATE_UP, DOWN = ("gate_proj", "up_proj"), ("down_proj",)
FUSED_QKV, FUSED_GATE_UP = ("qkv_proj",), ("gate_up_proj",)

# While a mixed-adapter batch runs, this attribute of a module holds its `Plan`.
PLAN = "_llm_kernels_plan"


class Served(NamedTuple):
    """What takes the place of a group's LoRA layers."""

    sequences: int
    bases: Sequence[nn.Module]
    add_adapters: Callable[[Tensor, Tensor], None]  # to the rows of an output, given the input's


@dataclass
class Plan(Patch):
    """The served groups of one attention or MLP."""

    groups: dict[Group, Served]
    hook_id: int  # the hooks before this one have been allowed for

    def drop_hooked(self, owner: Any) -> None:
        """A plan lasts for a whole `generate`, during which a callback may add hooks."""
        for group in list(self.groups):
            if any(is_hooked_since(self.hook_id, owner._modules[name]) for name in group):
                del self.groups[group]
        self.hook_id = next_hook_id()


def is_linear(layer: Any) -> bool:
    weight = layer._parameters.get("weight")
    return type(layer) is nn.Linear and type(weight) in (nn.Parameter, Tensor)


def is_plain(layer: Any) -> bool:
    """Whether a product with the layer's weight is as good as a call of it."""
    return is_linear(layer) and not is_hooked(layer)


def project(owner: nn.Module, group: Group, x: Tensor) -> tuple[Tensor, list[int]] | None:
    """The outputs of `owner`'s layers side by side in a new tensor, and their widths.

    Returns None, having done nothing, if the layers must be called.
    """
    served = None
    if plan := owner.__dict__.get(PLAN):
        if plan.hook_id != next_hook_id():
            plan.drop_hooked(owner)
        served = plan.groups.get(group)
    layers: Sequence[Any]
    if served and served.sequences == x.shape[0]:
        layers = served.bases
    else:
        served, layers = None, [owner._modules[name] for name in group]
        if not all(map(is_plain, layers)):
            return None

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


def project_one(owner: Any, group: Group, x: Tensor) -> Any:
    """The output of a group's only layer."""
    fused = project(owner, group, x)
    return fused[0] if fused else owner._modules[group[0]](x)
