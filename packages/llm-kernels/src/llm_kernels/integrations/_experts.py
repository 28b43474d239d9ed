"""Runs a module of transformers' experts interface through `moe_experts`, on its own weights.

The interface gives the arguments and describes the layout. Nothing is registered with it: it picks
an implementation by a name in the config, which copies, pickles and other models would share.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from kernels_common import ALL_OPS
from kernels_common._checks import FLOATS
from kernels_common._ops.experts import MAX_EXPERTS
from kernels_common._tiers import tiers_of

from .. import moe_experts
from .._backends import serving
from ._hooks import is_hooked

# By the name of the activation's class.
_ACTIVATIONS: dict[str, Any] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
}
_LAYOUT = {"has_gate": True, "is_concatenated": True, "is_transposed": False, "has_bias": False}


@cache
def _has_kernel(device: torch.device) -> bool:
    """The composite has nothing over transformers' own code."""
    tiers = tiers_of(ALL_OPS["moe_experts"], device.type) if serving(device) else []
    return any(tier != "composite" for tier in tiers)


def layout_obstacle(module: Any) -> str | None:
    """Why the module can never be served."""
    if any(getattr(module, flag, None) != value for flag, value in _LAYOUT.items()):
        return "moe_experts would need a copy of its weights in another layout"
    return None


def _obstacle(module: Any, gate_up: Tensor, down: Tensor) -> str | None:
    activation = module._modules["act_fn"]
    if type(activation).__name__ not in _ACTIVATIONS:
        return f"there is no op for {type(activation).__name__}"
    if is_hooked(activation):
        return "act_fn is hooked or wrapped"
    if getattr(module, "_is_expert_parallel", False):
        return "its experts are spread over several ranks"
    for weight in (gate_up, down):
        plain = type(weight) in (nn.Parameter, Tensor) and weight.is_contiguous()
        if not plain or weight.dtype not in FLOATS or weight.dtype != gate_up.dtype:
            return "its weights are not contiguous tensors of one 16- or 32-bit float type"
    if gate_up.shape[0] > MAX_EXPERTS:
        return f"it has more than {MAX_EXPERTS} experts"
    if not _has_kernel(gate_up.device):
        return f"no backend has a kernel for moe_experts on {gate_up.device}"
    return None


def obstacle(module: Any) -> str | None:
    """Why the module cannot be served at present."""
    return _obstacle(module, module.gate_up_proj, module.down_proj)


def run(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
    """Returns None if the module must run its own code."""
    # Read as attributes: during a call, PEFT makes them properties that add the active adapters.
    gate_up, down = module.gate_up_proj, module.down_proj
    if _obstacle(module, gate_up, down) or x.dtype != gate_up.dtype or weights.dtype not in FLOATS:
        return None
    activation = _ACTIVATIONS[type(module._modules["act_fn"]).__name__]
    routing = weights.contiguous(), ids.contiguous()
    return moe_experts(x.contiguous(), gate_up, down, *routing, activation=activation)
