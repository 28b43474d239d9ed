"""Runs a module of transformers' experts interface through `moe_experts`, on its own weights.

The interface gives the arguments and describes the layout. Nothing is registered with it: it picks
an implementation by a name in the config, which copies, pickles and other models would share.
"""

from typing import Any

from torch import Tensor, nn

from kernels_common._checks import FLOATS
from kernels_common._ops.experts import MAX_EXPERTS

from .. import moe_experts
from . import _fp8
from ._hooks import is_hooked
from ._serving import kernel_obstacle

# By the name of the activation's class.
_ACTIVATIONS: dict[str, Any] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
}
_LAYOUT = {"has_gate": True, "is_concatenated": True, "is_transposed": False, "has_bias": False}
# What makes `FP8Experts` compute more than the gated activation.
_EXTRAS = ("swiglu_alpha", "limit", "gate_softcap")


def _is_fp8(module: Any) -> bool:
    return type(module).__module__ == _fp8.ORIGIN


def layout_obstacle(module: Any) -> str | None:
    """Why the module can never be served."""
    if any(getattr(module, flag, None) != value for flag, value in _LAYOUT.items()):
        return "moe_experts would need a copy of its weights in another layout"
    if _is_fp8(module) and module.activation_scheme != "dynamic":
        return "its fp8 scheme has static input scales"
    extra = next((name for name in _EXTRAS if getattr(module, name, None) is not None), None)
    return extra and f"moe_experts has no {extra}"


def _obstacle(module: Any, gate_up: Tensor, down: Tensor) -> str | None:
    activation = module._modules["act_fn"]
    if type(activation).__name__ not in _ACTIVATIONS:
        return f"there is no op for {type(activation).__name__}"
    if is_hooked(activation):
        return "act_fn is hooked or wrapped"
    if getattr(module, "_is_expert_parallel", False):
        return "its experts are spread over several ranks"
    if gate_up.shape[0] > MAX_EXPERTS:
        return f"it has more than {MAX_EXPERTS} experts"
    if _is_fp8(module):
        return (
            _fp8.weight_obstacle(gate_up, module.gate_up_proj_scale_inv, module.block_size, 2)
            or _fp8.weight_obstacle(down, module.down_proj_scale_inv, module.block_size)
            or kernel_obstacle("fp8_experts", gate_up.device)
        )
    for weight in (gate_up, down):
        plain = type(weight) in (nn.Parameter, Tensor) and weight.is_contiguous()
        if not plain or weight.dtype not in FLOATS or weight.dtype != gate_up.dtype:
            return "its weights are not contiguous tensors of one 16- or 32-bit float type"
    return kernel_obstacle("moe_experts", gate_up.device)


def obstacle(module: Any) -> str | None:
    """Why the module cannot be served at present."""
    return _obstacle(module, module.gate_up_proj, module.down_proj)


def run(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
    """Returns None if the module must run its own code."""
    # Read as attributes: during a call, PEFT makes them properties that add the active adapters.
    gate_up, down = module.gate_up_proj, module.down_proj
    if _obstacle(module, gate_up, down) or weights.dtype not in FLOATS:
        return None
    if _is_fp8(module):
        gate_up = _fp8.weight_of(gate_up, module.gate_up_proj_scale_inv, module.block_size)
        down = _fp8.weight_of(down, module.down_proj_scale_inv, module.block_size)
    elif x.dtype != gate_up.dtype:
        return None
    activation = _ACTIVATIONS[type(module._modules["act_fn"]).__name__]
    routing = weights.contiguous(), ids.contiguous()
    return moe_experts(x.contiguous(), gate_up, down, *routing, activation=activation)
