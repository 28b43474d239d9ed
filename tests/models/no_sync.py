"""Records a step and replays it, on any device, under the rules of a device graph."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# lift_fresh brings in a tensor made of Python values, which is a copy from the host.
FORBIDDEN = ("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select")
FORBIDDEN += ("_unique2", "lift_fresh")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.before = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name in FORBIDDEN:
            raise RuntimeError(f"{name} cannot be captured")
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
        for argument in op._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in tree_leaves((given | kwargs).get(argument.name)):
                    if tensor is not None and id(tensor) not in self.before:
                        self.before[id(tensor)] = (tensor, tensor.clone())
        result = op(*args, **kwargs)
        self.calls.append((op, args, kwargs, result))
        return result


def capture(step):
    """As in a graph, capturing leaves no trace, and a replay runs the ops but no Python."""
    with Recorder() as recorder:
        step()
    for tensor, values in reversed(recorder.before.values()):
        tensor.copy_(values)

    def replay():
        fresh = {}
        for op, args, kwargs, result in recorder.calls:
            args, kwargs = tree_map_only(
                torch.Tensor, lambda old: fresh.get(id(old), old), (args, kwargs)
            )
            outputs = tree_leaves(op(*args, **kwargs))
            fresh.update(zip(map(id, tree_leaves(result)), outputs, strict=True))

    return replay
