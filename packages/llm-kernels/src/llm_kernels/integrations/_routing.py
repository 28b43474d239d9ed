"""What the engines' plugins share: whether our ops take a call, and the log lines that say so."""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kernels_common._checks import FLOATS

from .._backends import serving

Function = Callable[..., Any]

HALVES = (torch.float16, torch.bfloat16)
# These fill the tiles of attention. Other sizes are padded, or have no prefill kernel.
HEAD_SIZES = (64, 128, 256)


class Unserved(Exception):
    """Why a layer or a call stays with the engine."""


def leave_if(obstacles: Mapping[str, object]) -> None:
    """Raises the first of these reasons that holds."""
    for reason, holds in obstacles.items():
        if holds:
            raise Unserved(reason)


def reporters(log: logging.Logger, engine: str) -> tuple[Function, Function]:
    """`report_run` and `report_left`, which say each thing once."""

    @cache
    def report_run(what: str) -> None:
        log.warning("llm-kernels serves %s", what)

    @cache
    def report_left(what: str, reason: str) -> None:
        log.warning("llm-kernels leaves %s to %s: %s", what, engine, reason)

    return report_run, report_left


def is_data(first: Tensor, *others: Tensor | None) -> bool:
    """Whether these are rows of one float type, on a device that a backend serves."""
    if first.dtype not in FLOATS or serving(first.device) is None:
        return False
    for tensor in (first, *others):
        if tensor is not None and not (tensor.dtype == first.dtype and has_rows(tensor)):
            return False
    return True


def has_rows(tensor: Tensor) -> bool:
    return 1 <= tensor.dim() <= 4 and tensor.stride(-1) == 1


def is_norm(input: Tensor, other: Tensor, weight: Tensor | None) -> bool:
    """Whether our norms take these. `other` is the residual or the output."""
    plain_weight = weight is None or weight.dim() == 1
    return is_data(input, other, weight) and other.shape == input.shape and plain_weight


def is_rotary(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor
) -> bool:
    """Whether `rotary_embedding` takes these."""
    return (
        is_data(query, key)
        and is_data(cos_sin_cache)
        and cos_sin_cache.device == query.device
        and _has_heads(query, positions, head_size)
        and (key is None or (key is not query and _has_heads(key, positions, head_size)))
    )


def _has_heads(heads: Tensor, positions: Tensor, head_size: int) -> bool:
    lead = positions.dim()
    split = heads.dim() == lead + 2 and heads.shape[-1] == head_size
    return (split or heads.dim() == lead + 1) and heads.shape[:lead] == positions.shape
