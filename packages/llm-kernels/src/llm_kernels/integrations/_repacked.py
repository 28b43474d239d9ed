"""A tensor that is held in our layout, and gives whoever reads it the checkpoint's."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class Layout(NamedTuple):
    pack: Callable[[Tensor], Tensor]
    unpack: Callable[[Tensor], Tensor]


def _marks(tensor: Tensor) -> dict[str, Any]:
    """The attributes that others have set on it, which a pickle holds."""
    return {name: mark for name, mark in vars(tensor).items() if name not in ("held", "conversion")}


class Repacked(Tensor):
    """Every op runs on an unpacked copy, which is packed again if the op wrote to it.

    So no saving or copying can reach our layout, and `held` never moves, as a graph needs.
    """

    held: Tensor
    conversion: Layout

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor, held: Tensor, conversion: Layout) -> "Repacked":
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        self.held, self.conversion = held, conversion
        vars(self).update(_marks(like))
        return self

    def __init__(self, *args: Any) -> None:
        pass

    def detach(self) -> Tensor:
        """The checkpoint's values. torch's op would make them a view that keeps this alive."""
        with torch.inference_mode(False):
            return self.conversion.unpack(self.held).clone(memory_format=torch.contiguous_format)

    def plain(self) -> Tensor:
        """The tensor that this one stands for."""
        plain = self.detach()
        vars(plain).update(_marks(self))
        return plain

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        copies = {id(t): t.detach() for t in tree_leaves((args, kwargs)) if isinstance(t, cls)}
        plain_args, plain_kwargs = tree_map_only(cls, lambda t: copies[id(t)], (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        arguments = op._schema.arguments
        given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
        for argument in (a for a in arguments if a.alias_info and a.alias_info.is_write):
            for tensor in tree_leaves(given.get(argument.name)):
                if isinstance(tensor, cls):
                    tensor.held.copy_(tensor.conversion.pack(copies[id(tensor)]))
                    result = tensor if result is copies[id(tensor)] else result
        return result

    def __setitem__(self, index: Any, value: Any) -> None:
        plain = self.detach()
        plain[index] = value
        self.copy_(plain)

    @property
    def data(self) -> Tensor:
        """Not a copy, since loaders write through this."""
        alias = Repacked(self, self.held, self.conversion)
        for name in _marks(alias):
            delattr(alias, name)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        self.copy_(value)

    def data_ptr(self) -> NoReturn:
        raise RuntimeError("an accelerated weight has no address: use state_dict(), or undo()")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.plain()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain())
