"""Runs a function of transformers' attention interface through `paged_attention`.

Nothing is registered with the interface, which picks by a name in the config. An attention's
`forward` sees `Interface` in its place. transformers still makes the masks, so its own function
can take any call.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import paged_attention
from .._graphs import is_capturing
from ._masks import Layout, as_pages, dense, masked, rows_apart, whole
from ._serving import kernel_obstacle, kernel_tiers

_SDPA, _EAGER = "sdpa_attention_forward", "eager_attention_forward"
_UNSERVED = ("is_causal", "position_bias", "head_mask")
# Tensor cores take rows of 16 bytes, and their prefill kernel heads up to this size.
_MAX_HEAD_SIZE, _HEAD_STEP = 256, 8


@dataclass
class Step:
    """One call of a decoder, whose layers share their masks."""

    own_masks: bool  # whether transformers makes them in this call, so that they hold no bias
    layouts: dict[Any, tuple[Tensor | None, Layout | None]] = field(default_factory=dict)


STEP: ContextVar[Step | None] = ContextVar("step", default=None)


class Interface:
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def get_interface(self, name: str, default: Any) -> Any:
        function = self._stock.get_interface(name, default)
        return partial(_attend, function) if _is_known(function) else function

    def __getitem__(self, name: str) -> Any:
        return self._stock[name]


def _is_known(function: Any) -> bool:
    origin = getattr(function, "__module__", None) or ""
    return origin.startswith("transformers.") and function.__name__ in (_SDPA, _EAGER)


@cache
def _takes_softcap(function: Any) -> bool:
    return "softcap" in inspect.signature(function).parameters


def obstacle(module: Any, like: Tensor) -> str | None:
    """Why no call of the module is served at present, with data like this tensor."""
    name = module.config._attn_implementation or "eager"
    if name not in ("sdpa", "eager"):
        return f"its attn_implementation is {name}"
    if name == "eager" and module._forward_hooks:
        return "a hook may read the weights of eager attention"
    if missing := kernel_obstacle("paged_attention", like.device):
        return missing
    if like.device.type == "cpu":
        if module.num_key_value_groups > 1 or (like.itemsize == 2 and name == "sdpa"):
            return None
        return f"on the CPU, {name} is as fast in {like.dtype} for heads that share no keys"
    size = getattr(module, "qk_head_dim", None) or module.head_dim
    sizes = size, getattr(module, "v_head_dim", size)
    fits = like.itemsize == 2 and all(n <= _MAX_HEAD_SIZE and n % _HEAD_STEP == 0 for n in sizes)
    if not fits or "tuned" not in kernel_tiers("paged_attention", like.device):
        return f"no tuned kernel takes heads of {size} in {like.dtype} on {like.device}"
    return None


def _is_slower(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> bool:
    """docs/transformers.md has the CPU's times."""
    is_decode = query.shape[2] == 1
    if query.device.type != "cpu":
        return is_decode and rows_apart(key) != rows_apart(value)  # a copy of the cache
    # A prefill gains only by skipping what a mask hides, and by not repeating the kv heads.
    gains = mask is not None and query.shape[1] > key.shape[1] and query.dtype != torch.bfloat16
    return not (is_decode or gains)


def _attend(
    stock: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    **options: Any,
) -> Any:
    step, eager = STEP.get(), stock.__name__ == _EAGER
    if (
        step is not None
        and _has_plain_options(stock, module, options)
        and query.dtype == key.dtype == value.dtype
        and query.numel() > 0
        and not obstacle(module, query)
        and not _is_slower(query, key, value, mask)
        and _is_readable(step, module, eager, query, key, mask)
    ):
        out = _run(step, eager, query, key, value, mask, options)
        if out is not None:
            return out, None
    return stock(module, query, key, value, mask, **options)


def _has_plain_options(stock: Any, module: Any, options: dict[str, Any]) -> bool:
    """Whether `stock` would do with its options what `paged_attention` does."""
    if options.get("dropout") or options.get("output_attentions"):
        return False
    if any(options.get(name) is not None for name in _UNSERVED):
        return False
    if options.get("softcap") is not None and not _takes_softcap(stock):
        return False
    sinks = module._parameters.get("sinks") if stock.__name__ == _EAGER else None
    return options.get("s_aux") is sinks


def _is_readable(
    step: Step, module: Any, eager: bool, query: Tensor, key: Tensor, mask: Any
) -> bool:
    (batch, _, queries, _), length = query.shape, key.shape[2]
    if mask is None:  # which SDPA takes for a causal one, and eager attention does not
        return queries == 1 or (not eager and module.is_causal and queries <= length)
    if type(mask) is not Tensor or mask.device != query.device:
        return False
    if mask.shape not in ((batch, 1, queries, length), (1, 1, queries, length)):
        return False
    if eager == (mask.dtype == torch.bool):  # eager attention would add a boolean one
        return False
    if queries == 1:
        return step.own_masks or not eager
    return step.own_masks and not is_capturing(query.device)


def _run(
    step: Step,
    eager: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
) -> Tensor | None:
    """Returns `[batch, queries, heads, value_size]`, or None if no table expresses the mask."""
    (batch, heads, queries, size), length = query.shape, key.shape[2]
    apart = rows_apart(key)
    if not apart or apart != rows_apart(value):  # as with DeepSeek's, which each step expands anew
        key, value = dense(key), dense(value)
        apart = key.shape[1] * length

    window = options.get("sliding_window")
    name = id(mask), batch, queries, length, apart, window, query.device
    if name not in step.layouts:  # which holds the mask, so that no other gets its id
        if mask is None:
            step.layouts[name] = None, whole(batch, queries, length, query.device)
        else:
            step.layouts[name] = mask, masked(mask, batch, apart, window)
    if (layout := step.layouts[name][1]) is None:
        return None

    if mask is None:
        keys, values = key.transpose(1, 2), value.transpose(1, 2)
    else:
        keys, values = as_pages(key, apart), as_pages(value, apart)
    sinks = options.get("s_aux")
    out = paged_attention(
        query.transpose(1, 2).reshape(-1, heads, size), keys, values, *layout[:3],
        max_query_len=queries, scale=options.get("scaling"), window=layout.window,
        softcap=options.get("softcap"), sinks=sinks,
    ).view(batch, queries, heads, -1)  # fmt: skip
    if eager and sinks is None and layout.blind is not None:
        # Eager attention gives a padding token that sees no key the mean of all values.
        means = value.mean(2).repeat_interleave(heads // value.shape[1], 1)
        return torch.where(layout.blind[..., None, None], means[:, None], out)
    return out
