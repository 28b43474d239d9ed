"""Stacks the adapters of a group of PEFT's LoRA layers, as `add_lora` takes them.

A stack is no copy: PEFT's parameters move into its memory. So it sees every write, even one through
`.data` as in PEFT's hot-swapping, and a parameter that was replaced or moved shows by its address.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kernels_common._ops.lora import MAX_RANK
from kernels_common._ops.lora_stack import Entry, stack_lora

from ._hooks import is_hooked
from ._projections import is_linear


class Bank(NamedTuple):
    """The adapters of one rank, scale and dtype, with zeros for the layers that one leaves out."""

    slots: dict[str, int]
    a: list[Tensor]
    b: list[Tensor]
    scale: float


class Pair(NamedTuple):
    """One adapter's weights in one layer."""

    adapter: str
    layer: int
    a: Tensor
    b: Tensor
    scale: float


def pairs_of(layer: Any, position: int) -> tuple[list[Pair], dict[str, str]]:
    """The adapters of a LoRA layer that can be stacked, and by name why any is not served."""
    pairs, refused = [], {}
    # This runs for each call of the model, and Module.__getattr__ would triple its time.
    ups, dropouts = layer.lora_B._modules, layer.lora_dropout._modules
    variants = getattr(layer, "lora_variant", {})
    for name, down in layer.lora_A._modules.items():
        up, dropout = ups[name], dropouts[name]
        if layer.use_dora.get(name):
            refused[name] = "it uses DoRA"
        elif name in variants:
            refused[name] = f"it uses {type(variants[name]).__name__}"
        elif not (is_linear(down) and is_linear(up)):
            refused[name] = "its matrices are no plain linear layers"
        elif up._parameters["bias"] is not None:
            refused[name] = "it has a bias"
        elif dropout.training and not isinstance(dropout, nn.Identity):
            refused[name] = "its dropout is in training mode"
        elif layer.r[name] > MAX_RANK:
            refused[name] = f"its rank is above {MAX_RANK}"
        else:
            a, b = down._parameters["weight"], up._parameters["weight"]
            pairs.append(Pair(name, position, a, b, layer.scaling[name]))
            # It stays stacked, or a passing hook would move the weights that a graph reads.
            if is_hooked(down) or is_hooked(up) or is_hooked(dropout):
                refused[name] = "its matrices or its dropout are hooked"
    return pairs, refused


class Banks:
    """The banks of one group, which are stacked anew when its adapters have changed."""

    def __init__(self) -> None:
        self._banks: list[Bank] = []
        self._tied = False  # a parameter of two layers can lie in only one of their stacks
        self._pairs: Sequence[Pair] = ()
        self._stacked: list[tuple[object, ...]] = []

    def holding(self, pairs: Sequence[Pair], bases: Sequence[Any]) -> list[Bank]:
        # The old stacks are alive, so no other tensor can have one of their addresses.
        if self._tied or _identify(pairs) != self._stacked:
            alike = defaultdict(list)
            for pair in pairs:
                alike[pair.a.shape[0], float(pair.scale), pair.a.dtype].append(pair)
            self._banks = [_stack(members, bases) for members in alike.values()]
            self._pairs, self._stacked = pairs, _identify(pairs)
            self._tied = len({id(w) for pair in pairs for w in (pair.a, pair.b)}) < 2 * len(pairs)
        return self._banks

    def release(self) -> None:
        """Gives the parameters that still lie in the stacks memory of their own again."""
        for pair, (_, _, *addresses, _) in zip(self._pairs, self._stacked, strict=True):
            for parameter in (pair.a, pair.b):
                if parameter.data_ptr() in addresses:
                    with torch.inference_mode(parameter.is_inference()):
                        parameter.data = parameter.detach().clone()


def _identify(pairs: Sequence[Pair]) -> list[tuple[object, ...]]:
    return [(name, layer, a.data_ptr(), b.data_ptr(), scale) for name, layer, a, b, scale in pairs]


@torch.inference_mode(False)
def _stack(pairs: Sequence[Pair], bases: Sequence[Any]) -> Bank:
    slots = {name: slot for slot, name in enumerate(dict.fromkeys(pair.adapter for pair in pairs))}
    adapters: list[list[Entry | None]] = [[None] * len(bases) for _ in slots]
    for pair in pairs:
        # The stacks become the parameters, so they hold no scale and no padding.
        adapters[slots[pair.adapter]][pair.layer] = pair.a, pair.b, 1.0
    first, widths = pairs[0].a, [base.weight.shape[0] for base in bases]
    rank, hidden = first.shape
    a, b = stack_lora(adapters, hidden, widths, rank=rank, dtype=first.dtype, device=first.device)
    for pair in pairs:
        move(pair.a, a[pair.layer][slots[pair.adapter]])
        move(pair.b, b[pair.layer][slots[pair.adapter]])
    return Bank(slots, a, b, float(pairs[0].scale))


def move(parameter: Tensor, view: Tensor) -> None:
    """Gives a parameter the memory of a contiguous view, under a storage that covers nothing else.

    torch.save and pickle write a tensor's whole storage, and safetensors refuses a part of one.
    A slice of a storage shares its memory and keeps it alive.
    """
    if view.is_meta:
        return
    start = int(view.storage_offset()) * view.element_size()
    storage = view.untyped_storage()[start : start + view.nbytes]
    # In the other mode than it was made in, it could no longer be trained, or not even be used.
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = view.new_empty(0).set_(storage, 0, view.shape, view.stride())
