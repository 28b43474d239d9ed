"""Builds the cache that `rotary_embedding` reads, for the RoPE scalings that checkpoints use."""

import math
from collections.abc import Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .._checks import refuse

__all__ = ["rotary_cache"]

_refuse = partial(refuse, "rotary_cache")
_TYPES = ("default", "mrope", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LONGEST, _TRAINED = "max_position_embeddings", "original_max_position_embeddings"


def _above(least: float, name: str, value: Any) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and least < value < math.inf):
        _refuse(name, f"be a finite number above {least}", repr(value))
    return float(value)


def _number(scaling: Mapping[str, Any], key: str, default: float | None = None) -> float:
    if key not in scaling and default is None:
        _refuse("scaling", f"have the key {key!r} (see the model's config)", list(scaling))
    least = 1 if key in ("rope_theta", _LONGEST, _TRAINED) else 0
    return _above(least, f"scaling[{key!r}]", scaling.get(key, default))


def _type_of(scaling: Mapping[str, Any]) -> str:
    kind = scaling.get("rope_type", scaling.get("type"))
    nested = any(isinstance(value, Mapping) for value in scaling.values())
    if kind is None and (nested or scaling.keys() & {"factor", "long_factor"}):
        _refuse("scaling", "have a 'rope_type' or 'type', and be for one layer type", list(scaling))
    if kind == "su" or (kind == "yarn" and "long_factor" in scaling):
        return "longrope"  # as early Phi-3 checkpoints name it
    if kind not in (None, *_TYPES):
        _refuse("scaling", f"have a rope_type among {', '.join(_TYPES)}", repr(kind))
    return kind or "default"


def stretch_and_mscale(
    scaling: Mapping[str, Any], base: float, pairs: Tensor, length: int
) -> tuple[Tensor | float, float]:
    """What multiplies each pair's frequency, and what multiplies the cosines and sines."""
    kind, number, half = _type_of(scaling), partial(_number, scaling), len(pairs)
    if kind in ("default", "mrope"):
        return 1.0, 1.0
    if kind == "linear":
        return 1 / number("factor"), 1.0
    if kind == "proportional":
        rotated = pairs < int(number("partial_rotary_factor", 1) * half)
        return rotated.double() / number("factor", 1), 1.0
    if kind == "dynamic":
        if scaling.get("alpha"):  # Hunyuan's does not depend on the length
            alpha = number("alpha")
        else:
            alpha = 1 + number("factor") * max(length / number(_LONGEST) - 1, 0)
        return alpha ** (-pairs / max(half - 1, 1)), 1.0

    # Phi-3's two lengths differ, so for longrope one does not stand in for the other.
    unextended = kind != "longrope" and _TRAINED not in scaling and _LONGEST in scaling
    trained = number(_LONGEST if unextended else _TRAINED)
    if kind == "llama3":
        low, high = number("low_freq_factor"), number("high_freq_factor")
        if high < low:
            _refuse("scaling['high_freq_factor']", f"be at least low_freq_factor ({low})", high)
        turns = trained / math.tau * base ** (-pairs / half)
        kept = ((turns - low) / ((high - low) or 1e-12)).clamp(0, 1)  # Llama 4's are equal
        return kept + (1 - kept) / number("factor"), 1.0
    if kind == "longrope":
        reach = "long" if length > trained else "short"
        name, given = f"scaling['{reach}_factor']", scaling.get(f"{reach}_factor")
        if not isinstance(given, list | tuple) or len(given) != half:
            _refuse(name, f"be a list of rotary_dim / 2 ({half}) numbers", given)
        stretch = 1 / pairs.new_tensor([_above(0, name, value) for value in given])
        if key := next((k for k in (f"{reach}_mscale", "attention_factor") if k in scaling), None):
            return stretch, number(key)
        factor = number("factor") if "factor" in scaling else number(_LONGEST) / trained
        return stretch, math.sqrt(1 + math.log(max(factor, 1), trained))

    derived = "factor" not in scaling and _LONGEST in scaling and not unextended
    factor = number(_LONGEST) / trained if derived else number("factor")
    # YaRN's ramp runs between the pairs that turn beta_fast and beta_slow times in training.
    betas = number("beta_fast", 32), number("beta_slow", 1)
    low, high = (half * math.log(trained / (math.tau * beta), base) for beta in betas)
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * half - 1)
    ramp = ((pairs - low) / ((high - low) or 1e-3)).clamp(0, 1)
    gain = 0.1 * math.log(max(factor, 1))
    mscale = 1 + gain
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        mscale = (1 + gain * number("mscale")) / (1 + gain * number("mscale_all_dim"))
    return 1 - ramp + ramp / factor, number("attention_factor", mscale)


def rotary_cache(
    rotary_dim: int,
    max_positions: int,
    base: float | None = None,
    *,
    scaling: Mapping[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """The `[max_positions, rotary_dim]` cache of `rotary_embedding`: cosines, then sines.

    Args:
        rotary_dim: How many channels of a head are rotated. For "proportional", the head's size.
        max_positions: The number of rows. "dynamic" and "longrope" depend on the sequence's length,
            and give what transformers does for a sequence this long.
        base: By default `scaling["rope_theta"]`, or else 10,000. If both are given they must agree.
        scaling: A checkpoint's `rope_scaling` or `rope_parameters`, of type default, mrope, linear,
            dynamic, llama3, yarn, longrope or proportional. Add `max_position_embeddings` and
            `original_max_position_embeddings` to it if the config has them at its top level:
            "dynamic" and Phi-3's "longrope" need them, and a missing key is an error.
        dtype: The result's. The angles are computed in float64 on the CPU.
        device: By default torch's default device.

    >>> rotary_cache(4, 3, 100, scaling={"rope_type": "linear", "factor": 2.0})[2]
    tensor([0.5403, 0.9950, 0.8415, 0.0998])
    """
    for name, size in (("rotary_dim", rotary_dim), ("max_positions", max_positions)):
        if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
            _refuse(name, "be a positive integer", repr(size))
    if rotary_dim % 2:
        _refuse("rotary_dim", "be even", rotary_dim)
    if dtype not in _DTYPES:
        _refuse("dtype", "be torch.float16, bfloat16, float32 or float64", repr(dtype))
    if not isinstance(scaling, Mapping | None):
        _refuse("scaling", "be a mapping or None", type(scaling).__name__)
    try:
        device = torch.get_default_device() if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        _refuse("device", "name a device", repr(device))
    scaling = {key: value for key, value in (scaling or {}).items() if value is not None}
    theta = _number(scaling, "rope_theta", 10_000 if base is None else _above(1, "base", base))
    if base not in (None, theta):
        _refuse("base", f"be None or equal scaling['rope_theta'] ({theta})", base)

    arange = partial(torch.arange, dtype=torch.float64, device="cpu")
    pairs = arange(rotary_dim // 2)
    stretch, mscale = stretch_and_mscale(scaling, theta, pairs, max_positions)
    angles = torch.outer(arange(max_positions), stretch * theta ** (-pairs / len(pairs)))
    halves = [wave(angles).mul_(mscale).to(dtype) for wave in (torch.cos, torch.sin)]
    return torch.cat(halves, 1).to(device)
