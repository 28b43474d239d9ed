"""What leaves or enters a running engine is in vLLM's own layouts, and never in ours.

For `state_dict()`, a copy of the layer gets its checkpoint's tensors back, and vLLM's own method
processes that copy.
"""

from copy import copy
from functools import cache, wraps
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from .weights import Format


class StockState:
    """Make it while the layer still has vLLM's method."""

    def __init__(self, layer: Any, formats: list[Format], config: Any) -> None:
        self._method, self._formats, self._config = layer.quant_method, formats, config
        layer._llm_kernels_stock = self
        layer.register_state_dict_post_hook(_write_stock_state)
        _follow_reloads()

    def changes(self, layer: Any) -> dict[str, Tensor | None]:
        """Where stock vLLM's state differs from the layer's. None is for a tensor that it lacks."""
        twin = copy(layer)
        for name in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
            vars(twin)[name] = copy(vars(layer)[name])
        twin._state_dict_hooks = {}
        loaded = {name: t for each in self._formats for name, t in each.unpacked(layer).items()}
        for name, ours in layer.named_parameters(recurse=False):
            data = loaded[name] if name in loaded else ours.data.clone()
            theirs = Tensor._make_subclass(type(ours), data, False)
            vars(theirs).update({key: value for key, value in vars(ours).items() if key != "_ckpt"})
            twin._parameters[name] = theirs
        twin.quant_method = _unused(self._method)
        if getattr(layer, "scheme", None):
            twin.scheme = _unused(layer.scheme)
        with import_module("vllm.config").set_current_vllm_config(self._config), torch.no_grad():
            twin.quant_method.process_weights_after_loading(twin)
        stock, own = _own_state(twin), _own_state(layer)
        same = {name for name, tensor in stock.items() if _is_same(tensor, own.get(name))}
        # vLLM gives some tensors two names, and saves them once if they share their memory.
        kept = {_place(stock[name]): own[name] for name in same}
        changes: dict[str, Tensor | None] = dict.fromkeys(own.keys() - stock.keys())
        for name, tensor in stock.items():
            if _place(tensor) not in kept:
                kept[_place(tensor)] = tensor.cpu()  # the device has no room for a second model
            if name not in same:
                changes[name] = kept[_place(tensor)]
        return changes


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _unused(method: Any) -> Any:
    """Processing leaves marks on a method and on its kernel."""
    method = copy(method)
    for name in ("kernel", "fp8_linear"):
        if hasattr(method, name):
            setattr(method, name, copy(getattr(method, name)))
    return method


def _own_state(layer: nn.Module) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    layer._save_to_state_dict(state, "", False)
    return state


def _is_same(first: Tensor, second: Tensor | None) -> bool:
    if second is None or (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (first, second)))


def _write_stock_state(layer: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    for name, tensor in layer._llm_kernels_stock.changes(layer).items():
        if tensor is None:
            del state[prefix + name]
        else:
            state[prefix + name] = tensor


@cache
def _follow_reloads() -> None:
    module: Any = import_module("vllm.model_executor.model_loader.reload.inplace")
    theirs = module.reload_weights_from_iterator

    @wraps(theirs)
    def reload(
        vllm_config: Any,
        model: nn.Module,
        weights_iterator: Any,
        is_checkpoint_format: bool,
        **configs: Any,
    ) -> Any:
        for name, layer in () if is_checkpoint_format else model.named_modules():
            stock = getattr(layer, "_llm_kernels_stock", None)
            if stock and stock.changes(layer):
                raise ValueError(
                    f"llm-kernels holds {name} in another layout than vLLM's kernel. Reload it in "
                    "the checkpoint's format, or set weight_transfer_config to keep vLLM's kernels"
                )
        return theirs(vllm_config, model, weights_iterator, is_checkpoint_format, **configs)

    module.reload_weights_from_iterator = reload
