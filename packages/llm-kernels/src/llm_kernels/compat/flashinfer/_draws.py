"""Turns the arguments of FlashInfer's samplers into calls of `llm_kernels.sample`."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, float32, int32, int64, uint64

from kernels_common._checks import FLOATS, INDICES, refuse, refuse_shape
from kernels_common._ops.sample import LogprobsMode, drawable, last_kept, sample

from .._shared import expect, expect_output, unit_stride

Key = int | Tensor | None  # a seed or an offset
Filters = Mapping[str, float | Tensor]
Logprobs = tuple[bool, Tensor | None]  # whether they are asked for, and where to write them


class Request(NamedTuple):
    """What every sampler is given."""

    op: str
    indices: Tensor | None
    generator: Generator | None
    check_nan: bool
    seed: Key
    offset: Key
    batch_invariant: bool
    out: Tensor | None


def draw_from_probs(
    request: Request,
    probs: Tensor,
    return_valid: bool,
    filters: Filters,
    order: str = "top_k_first",
) -> Any:
    _check(request, "probs", probs, order)
    logits, options = _arguments(request, probs.float().log(), None, filters)
    ids, logprobs = _draw(logits, options, order, "processed" if return_valid else None)
    ids = _deliver(request, ids)
    return ids if logprobs is None else (ids, logprobs > -math.inf)


def draw_from_logits(
    request: Request,
    logits: Tensor,
    temperature: float | Tensor | None,
    unfiltered: Logprobs,
    filtered: Logprobs = (False, None),
    filters: Filters | None = None,
    order: str = "top_k_first",
) -> Any:
    draws = _check(request, "logits", logits, order)
    kinds: list[tuple[LogprobsMode, str, Logprobs]] = [
        ("scaled", "logprob_out", unfiltered),
        ("processed", "kept_logprob_out", filtered),
    ]
    for _, name, (_, out) in kinds:
        if out is not None:
            expect_output(request.op, name, out, [draws], [float32], logits)
    logits, options = _arguments(request, unit_stride(logits), temperature, filters or {})
    wanted = [(mode, out) for mode, _, (asked, out) in kinds if asked or out is not None]
    if not wanted:
        return _deliver(request, _draw(logits, options, order, None)[0])
    # A call gives one kind of log-probability. With the same keys, a second draws the same ids.
    results: list[Any] = [_draw(logits, options, order, mode) for mode, _ in wanted]
    pairs = zip(wanted, results, strict=True)
    logprobs = [found if out is None else out.copy_(found) for (_, out), (_, found) in pairs]
    return _deliver(request, results[0][0]), *logprobs


def kept_with_ties(
    op: str, logits: Tensor, top_k: int | Tensor = 0, top_p: float | Tensor = 1.0
) -> Tensor:
    """Marks the tokens that a filter keeps, and any that tie with its last."""
    values = drawable(logits)
    filters = as_column(op, "top_k", top_k, logits), as_column(op, "top_p", top_p, logits)
    return values >= last_kept(values, values.new_ones(1, 1), *filters)[0]


def expect_rows(op: str, name: str, tensor: Tensor) -> None:
    expect(op, name, tensor, getattr(tensor, "shape", None), FLOATS, tensor)
    if tensor.dim() != 2 or tensor.shape[1] == 0:
        refuse_shape(op, name, "[rows, vocabulary]", tensor)


def as_column(op: str, name: str, setting: float | Tensor, logits: Tensor) -> Tensor:
    """A setting as `[rows, 1]`."""
    rows, setting = logits.shape[0], _setting(op, name, setting, logits.shape[0], logits)
    if isinstance(setting, Tensor):
        return setting[:, None]
    return logits.new_full((rows, 1), setting, dtype=int64 if name == "top_k" else float32)


def _setting(op: str, name: str, setting: Any, rows: int, beside: Tensor) -> Any:
    """A number, or `[rows]` in a dtype that the op takes."""
    counts = name == "top_k"
    if isinstance(setting, Tensor):
        dtypes = INDICES if counts else (*FLOATS, torch.float64)
        setting = _one_or_each(op, name, setting, rows, dtypes, beside)
        return setting if counts else setting.float()
    if not isinstance(setting, Integral if counts else Real):
        kind = "an integer" if counts else "a number"
        refuse(op, name, f"be {kind} or a tensor", type(setting).__name__)
    return setting


def _one_or_each(
    op: str, name: str, values: Tensor, rows: int, dtypes: tuple[torch.dtype, ...], beside: Tensor
) -> Tensor:
    expect(op, name, values, None if values.shape in ((), (1,)) else [rows], dtypes, beside)
    return values.expand(rows)


def _check(request: Request, name: str, scores: Tensor, order: str) -> int:
    """Returns the number of draws."""
    op, indices = request.op, request.indices
    expect_rows(op, name, scores)
    draws = indices.numel() if isinstance(indices, Tensor) else scores.shape[0]
    if indices is not None:
        expect(op, "indices", indices, [draws], INDICES, scores)
        if draws and not scores.shape[0]:
            refuse_shape(op, name, "[at least 1, vocabulary] with indices", scores)
    if request.out is not None:
        expect_output(op, "out", request.out, [draws], INDICES, scores)
    if order not in ("top_k_first", "joint"):
        refuse(op, "filter_apply_order", "be 'top_k_first' or 'joint'", repr(order))
    if request.check_nan and scores.isnan().any():
        raise ValueError(f"{op}: {name} contains NaN")
    return draws


def _arguments(
    request: Request, logits: Tensor, temperature: float | Tensor | None, filters: Filters
) -> tuple[Tensor, dict[str, Any]]:
    """Those of `sample`, with a row for each draw."""
    op, indices, rows = request.op, request.indices, logits.shape[0]
    options = {name: _setting(op, name, value, rows, logits) for name, value in filters.items()}
    if indices is not None:
        chosen = indices.clamp(0, rows - 1)
        logits = logits[chosen].masked_fill((chosen != indices)[:, None], -math.inf)
        options = {k: v[chosen] if isinstance(v, Tensor) else v for k, v in options.items()}
    if temperature is not None:
        options["temperature"] = _setting(op, "temperature", temperature, logits.shape[0], logits)
    return logits, options | _keys(request, logits)


def _keys(request: Request, logits: Tensor) -> dict[str, Tensor]:
    op, draws, device = request.op, logits.shape[0], logits.device
    if request.seed is None or request.offset is None:
        source: Any = {} if request.generator is None else dict(generator=request.generator)
        return dict(seeds=torch.randint(2**63 - 1, (draws,), device=device, **source))

    def each(name: str, key: int | Tensor) -> Tensor:
        if isinstance(key, Tensor):
            return _one_or_each(op, name, key, draws, (int64, uint64), logits).view(int64)
        if not isinstance(key, Integral):
            refuse(op, name, "be an integer or a tensor", type(key).__name__)
        return logits.new_full((draws,), (int(key) + 2**63) % 2**64 - 2**63, dtype=int64)

    seeds, offsets = each("seed", request.seed), each("offset", request.offset)
    if not request.batch_invariant:
        seeds = seeds ^ (torch.arange(draws, device=device) << 32)
    elif draws > 1 and not any(
        isinstance(key, Tensor) and key.numel() > 1 for key in (request.seed, request.offset)
    ):
        refuse(
            op, "seed or offset", "have a value for each row with batch_invariant", "one of each"
        )
    return dict(seeds=seeds, offsets=offsets)


def _draw(
    logits: Tensor, options: dict[str, Any], order: str, mode: LogprobsMode | None
) -> tuple[Tensor, Tensor | None]:
    if order == "joint":
        return _draw_jointly(logits, options, mode)
    ids = logits.new_empty(logits.shape[0], dtype=int32)
    if mode is None:
        return sample(logits, out=ids, **options), None
    out = ids, ids.new_empty(ids.shape, dtype=float32)
    return sample(logits, return_logprobs=True, logprobs_mode=mode, out=out, **options)


def _draw_jointly(
    logits: Tensor, options: dict[str, Any], mode: LogprobsMode | None
) -> tuple[Tensor, Tensor | None]:
    """Draws under each filter alone, with the same noise. One keeps a subset of what the other
    does, so if the draws differ, the stricter filter's is the one that ranks higher."""
    a, a_logprobs = _draw(logits, options | dict(top_p=None), "top_k_first", mode)
    b, b_logprobs = _draw(logits, options | dict(top_k=None), "top_k_first", mode)
    a_logit, b_logit = logits.gather(1, torch.stack([a, b], 1).long()).unbind(1)
    ids = torch.where((a_logit > b_logit) | ((a_logit == b_logit) & (a < b)), a, b)
    if a_logprobs is None or b_logprobs is None:
        return ids, None
    # The stricter filter's token is no less likely, and is so among less mass.
    return ids, a_logprobs.maximum(b_logprobs)


def _deliver(request: Request, ids: Tensor) -> Tensor:
    if request.out is not None:
        return request.out.copy_(ids)
    return ids if request.indices is None else ids.to(request.indices.dtype)
