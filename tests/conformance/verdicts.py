"""Puts one call to both the backend and the spec's Python checks, which must agree."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernels_common import ALL_OPS

from .good_calls import GOOD, Spec


def tensor_specs(op):
    """The good call's tensors by the names that errors use, such as `a[1]`."""
    specs = {}
    for name, value in GOOD[op].items():
        if isinstance(value, list):
            specs |= {f"{name}[{i}]": item for i, item in enumerate(value)}
        elif isinstance(value, Spec):
            specs[name] = value
    return specs


def outputs_of(op):
    return [parameter.name for parameter in ALL_OPS[op].parameters if parameter.written]


def parameter_of(op, name):
    return next(p for p in ALL_OPS[op].parameters if p.name == name.partition("[")[0])


def arguments(op, changes, make):
    """The good call with `changes`, in the schema's order, with each Spec passed to `make`."""
    values = {}
    for name, good in GOOD[op].items():
        value = changes.get(name, good)
        if isinstance(value, list):
            value = [changes.get(f"{name}[{i}]", item) for i, item in enumerate(value)]
        values[name] = tree_map_only(Spec, make, value)
    return values


def memory_of(tensor):
    """A copy of every byte of the tensor's storage."""
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return whole.to("cpu", copy=True)


def refusal(function, *args):
    """The text of the RuntimeError that the call raises, or None."""
    try:
        function(*args)
    except RuntimeError as error:
        assert type(error) is RuntimeError, error
        return str(error)
    return None


def verdict(op, changes, device):
    """Why the changed call is refused, without the op's name, or None if it runs."""
    args = list(arguments(op, changes, lambda spec: spec.make(device)).values())
    tensors = [arg for arg in tree_leaves(args) if torch.is_tensor(arg) and not arg.is_meta]
    before = list(map(memory_of, tensors))
    # By its key, as a tensor on another device could draw the call away from the backend.
    key = getattr(torch.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    text = refusal(ALL_OPS[op].overload.redispatch, torch.DispatchKeySet(key), *args)
    assert text == refusal(ALL_OPS[op].check, *args), changes
    if text is None:
        return None
    assert all(map(torch.equal, map(memory_of, tensors), before)), f"a refused call wrote: {text}"
    name, _, reason = text.partition(": ")
    assert name == ALL_OPS[op].public_name
    return reason
