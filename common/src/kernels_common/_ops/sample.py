"""Draws a token from each row of logits. csrc/launch/sample.h states the draw for kernels."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal, TypedDict, overload

import torch
from torch import Tensor, float32, int64
from typing_extensions import Unpack

from .._checks import INDICES, refuse, refuse_shape
from .._examples import Arguments, Data, Examples
from .._op import Op, op
from .._philox import halves, philox
from .._signature import In, Must, Out, finite, limit, within
from .._tolerance import Close

__all__ = ["sample"]

LogprobsMode = Literal["raw", "scaled", "processed"]
# The values of the op's `logprobs_mode`, by their public names.
LOGPROBS_MODES = {"raw": 0, "scaled": 1, "processed": 2}
MAX_VOCABULARY = 2**20
# Between these, a temperature and its reciprocal are both normal in fp32.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 2.0**-126, 2.0**126
# Weights are summed as whole multiples of 1 / _MASS_SCALE, so that no device's order matters.
_MASS_SCALE = 2.0**40
# The reference takes this many logits at a time, which bounds its temporaries.
_MAX_LOGITS = 2**23


class _Options(TypedDict, total=False):
    offsets: Tensor | None
    temperature: float | Tensor
    top_k: int | Tensor | None
    top_p: float | Tensor | None
    min_p: float | Tensor | None
    logprobs_mode: LogprobsMode


@overload
def sample(
    logits: Tensor,
    *,
    seeds: Tensor,
    return_logprobs: Literal[False] = False,
    out: Tensor | None = None,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def sample(
    logits: Tensor,
    *,
    seeds: Tensor,
    return_logprobs: Literal[True],
    out: tuple[Tensor, Tensor] | None = None,
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


def sample(
    logits: Tensor,
    *,
    seeds: Tensor,
    offsets: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    return_logprobs: bool = False,
    logprobs_mode: LogprobsMode = "raw",
    out: Tensor | tuple[Tensor, Tensor] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draws one token from each row, after temperature, top-k, top-p and min-p in that order.

    Of equal logits, the lowest id ranks first. NaN and -inf are never drawn, and a row with nothing
    else gives 0. If a row has +inf, those tokens share all the probability.

    A row's result depends only on its logits, settings, seed and offset: never on the batch, and on
    no generator's state. The kept token with the largest `logit / temperature + noise` wins, where
    the Gumbel noise comes from Philox and depends on the seed, the offset and the id alone. One
    backend always gives the same bits. Two may differ where fp32 rounding decides between the best
    two scores, or whether a token is kept. Probabilities below about 1e-9 are not resolved.

    Each setting is a number, or a tensor `[rows]`: int32 or int64 for `top_k`, else fp32. A number
    out of range raises. A tensor's entry acts as the nearest value in range, and NaN as a
    temperature of 0 or as no filter.

    Args:
        logits: `[rows, vocabulary]`, up to 2^20 wide. It is not changed.
        seeds: int64 `[rows]`, such as one for each request.
        offsets: int64 `[rows]`, such as each token's position; by default 0. The same seed and
            offset give the same noise, so change one of them at every step.
        temperature: Divides the logits. With 0, the best token is taken.
        top_k: Keeps exactly this many tokens; all if it is 0 or less, or past the vocabulary.
        top_p: From 0 to 1. Keeps the fewest best tokens, and at least one, that have this share of
            the mass that top-k kept.
        min_p: From 0 to 1. Keeps the tokens that are at least this likely, relative to the best.
        return_logprobs: Also return each drawn token's log-probability; -inf if there was none.
        logprobs_mode: Of which distribution. "raw" is the softmax of the logits. "scaled" is that
            after temperature, where 0 counts as 1. "processed" is the one that was drawn from.
        out: Where to write the result; these ids may also be int32.

    Returns:
        int64 ids `[rows]`, or with `return_logprobs` those and fp32 `[rows]`.

    >>> logits = torch.tensor([[0.0, 2.0, 2.0, 1.0]]).expand(6, 4)
    >>> sample(logits, seeds=torch.arange(6), temperature=0.7, top_k=2)
    tensor([2, 2, 1, 1, 2, 1])
    """
    if logprobs_mode not in LOGPROBS_MODES:
        refuse("sample", "logprobs_mode", "be 'raw', 'scaled' or 'processed'", repr(logprobs_mode))
    ids, logprobs = _outputs(logits, return_logprobs, out)
    temperatures, temperature = _tensor_or_number(temperature, 1.0)
    top_ks, top_k = _tensor_or_number(0 if top_k is None else top_k, 0)
    top_ps, top_p = _tensor_or_number(1.0 if top_p is None else top_p, 1.0)
    min_ps, min_p = _tensor_or_number(0.0 if min_p is None else min_p, 0.0)
    settings = temperatures, top_ks, top_ps, min_ps, temperature, top_k, top_p, min_p
    _sample.call(ids, logprobs, logits, seeds, offsets, *settings, LOGPROBS_MODES[logprobs_mode])
    return ids if logprobs is None else (ids, logprobs)


def _outputs(
    logits: Tensor, with_logprobs: bool, out: Tensor | tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor | None]:
    if out is None:
        if logits.dim() != 2:
            refuse_shape("sample", "logits", "[rows, vocabulary]", logits)
        ids = logits.new_empty(logits.shape[0], dtype=int64)
        return ids, logits.new_empty(ids.shape, dtype=float32) if with_logprobs else None
    if isinstance(out, Tensor) == bool(with_logprobs):
        form = "(ids, logprobs) with" if with_logprobs else "one tensor without"
        refuse("sample", "out", f"be {form} return_logprobs", type(out).__name__)
    if isinstance(out, Tensor):
        return out, None
    ids, logprobs = out
    if logprobs is None:
        refuse("sample", "logprobs", "be a tensor", None)
    return ids, logprobs


def _tensor_or_number(setting: Any, unused: float) -> tuple[Tensor | None, Any]:
    return (setting, unused) if isinstance(setting, Tensor) else (None, setting)


def drawable(logits: Tensor) -> Tensor:
    """In fp32, with -inf for NaN and 0 for -0."""
    return logits.float().nan_to_num(-math.inf, math.inf, -math.inf).add_(0.0)


def last_kept(logits: Tensor, scale: Tensor, top_k: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """The logit and the id of the worst token that top-k and top-p keep, of `drawable` logits.

    `scale` is the temperature's reciprocal. It, the settings and the results are `[rows, 1]`.
    """
    width = logits.shape[1]
    ranked, ids = logits.sort(dim=1, descending=True, stable=True)
    last = torch.where(top_k > 0, top_k.long().clamp(max=width), width) - 1
    mass = _weights(_below_best(ranked) * scale).cumsum(1)
    wanted = (top_p.nan_to_num(1.0).clamp(0, 1) * mass.gather(1, last).float()).long()
    last = torch.where(top_p < 1, last.minimum((mass < wanted).sum(1, keepdim=True)), last)
    return ranked.gather(1, last), ids.gather(1, last)


def _below_best(logits: Tensor) -> Tensor:
    """Each logit less its row's largest, which may be infinite."""
    best = logits.amax(1, keepdim=True)
    return torch.where(logits == best, 0.0, logits - best)


def _weights(log_weights: Tensor) -> Tensor:
    return log_weights.exp().mul_(_MASS_SCALE).round_().long()


def _gumbel_noise(seeds: Tensor, offsets: Tensor, width: int) -> Tensor:
    quads = torch.arange((width + 3) // 4, device=seeds.device)
    words = philox((*halves(offsets), *halves(quads)), halves(seeds))
    bits = torch.stack([(word >> 1).float() for word in words], 2).flatten(1)[:, :width]
    uniform = bits.add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    # Winners come from numbers near 0, where fp32 is finest.
    return uniform.neg().log1p_().neg_().log_().neg_()


def _draw(
    logits: Tensor,
    seeds: Tensor,
    offsets: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    *,
    cuts: bool,
    logprobs_mode: int | None,
) -> tuple[Tensor, Tensor | None]:
    """The other tensors and the results are `[rows, 1]`. Top-k and top-p apply only with `cuts`."""
    logits, width = drawable(logits), logits.shape[1]
    ids = torch.arange(width, dtype=torch.int32, device=logits.device)
    warm = temperature >= _MIN_TEMPERATURE
    scale = torch.where(warm, temperature.clamp(max=_MAX_TEMPERATURE), 1.0).reciprocal()
    raw = _below_best(logits)
    scaled = raw * scale

    kept = scaled >= min_p.nan_to_num(0.0).clamp(0, 1).log()
    kept &= warm | (ids == logits.argmax(1, keepdim=True))
    if cuts:
        last_logit, last_id = last_kept(logits, scale, top_k, top_p)
        kept &= (logits > last_logit) | ((logits == last_logit) & (ids <= last_id))
    processed = torch.where(kept, scaled, -math.inf)

    empty = logits.amax(1, keepdim=True) == -math.inf
    scores = processed + _gumbel_noise(seeds, offsets, width)
    drawn = scores.argmax(1, keepdim=True).masked_fill_(empty, 0)
    if logprobs_mode is None:
        return drawn, None
    log_weights = (raw, scaled, processed)[logprobs_mode]
    mass = _weights(log_weights).sum(1, keepdim=True).float() / _MASS_SCALE
    return drawn, (log_weights.gather(1, drawn) - mass.log()).masked_fill_(empty, -math.inf)


def _example(
    data: Data,
    tokens: int,
    vocabulary: int = 300,
    top_k: int = 40,
    min_p: float = 0.05,
    per_row: bool = True,
    logprobs_mode: LogprobsMode | None = "processed",
) -> Arguments:
    """With `per_row`, the settings vary around the numbers, and some rows are greedy."""

    def around(value: float) -> Tensor | None:
        steps = data.integers(0, 8, tokens).float()
        return steps * (value / 5) if per_row else None

    logits = data.normal(tokens, vocabulary, std=2.0)
    seeds, offsets = data.integers(-(2**62), 2**62, 2, tokens, dtype=int64)
    return dict(
        ids=data.output(tokens, dtype=data.index_type),
        logprobs=data.output(tokens, dtype=float32) if logprobs_mode else None,
        logits=logits,
        seeds=seeds,
        offsets=offsets if per_row else None,
        temperature=around(0.9),
        top_k=data.integers(0, top_k + 1, tokens) if per_row else None,
        top_p=around(0.9),
        min_p=around(min_p),
        shared_temperature=0.7,
        shared_top_k=top_k,
        shared_top_p=0.9,
        shared_min_p=min_p,
        logprobs_mode=LOGPROBS_MODES[logprobs_mode or "raw"],
    )


def _settle(sample: Op, got: Arguments, want: Arguments) -> None:
    """Takes the kernel's result for a row where a slight change to the settings gives it too."""
    outputs = [name for name in ("ids", "logprobs") if want[name] is not None]
    mine = {name: got[name].to(want[name].device) for name in outputs}
    if all(torch.equal(mine[name], want[name]) for name in outputs):
        return
    runs = [want]
    for nudge in (1 - 1e-5, 1 + 1e-5):
        call = want | {name: want[name].clone() for name in outputs}
        for name, factor in dict(temperature=nudge, top_p=nudge, min_p=1 / nudge).items():
            key = f"shared_{name}" if call[name] is None else name
            call[key] = call[key] * factor
        sample.reference(*call.values())
        runs.append(call)
    near = (torch.stack([run["ids"] for run in runs]) == mine["ids"]).any(0)
    if "logprobs" in mine:
        low, high = torch.stack([run["logprobs"] for run in runs]).aminmax(dim=0)
        near &= (low <= mine["logprobs"]) & (mine["logprobs"] <= high)
    for name in outputs:
        want[name][near] = mine[name][near]


def _share(name: str) -> Must:
    return Must("(0 <= it) & (it <= 1)", "be from 0 to 1", name=name)


_QWEN = dict(vocabulary=151_936, min_p=0.0, per_row=False, logprobs_mode=None)
_MODELS = {"Qwen3, top-p": _QWEN | dict(top_k=0), "Qwen3, top-k and top-p": _QWEN | dict(top_k=50)}
_VARIANTS = {"numbers": dict(per_row=False)}

RowIntegers = Annotated[Tensor, In("rows", int64, "any")]
RowFloats = Annotated[Tensor, In("rows", float32, "any")]
Temperature = Annotated[float, replace(finite(0), name="temperature")]


@op(
    args="SampleArgs",
    examples=Examples(_example, _MODELS, _VARIANTS, max_tokens=256),
    flops="4 * logits.numel()",
    tolerance={"logprobs": Close()},
    settle=_settle,
)
def _sample(
    ids: Annotated[Tensor, Out("rows", INDICES, "any")],
    logprobs: Annotated[Tensor, Out("rows", float32, "any")] | None,
    logits: Annotated[Tensor, In("rows, vocabulary"), limit("vocabulary", 1, MAX_VOCABULARY)],
    seeds: RowIntegers,
    offsets: RowIntegers | None,
    temperature: RowFloats | None,
    top_k: Annotated[Tensor, In("rows", INDICES, "any")] | None,
    top_p: RowFloats | None,
    min_p: RowFloats | None,
    # Each of these serves all rows if its tensor is None.
    shared_temperature: Temperature,
    shared_top_k: int,
    shared_top_p: Annotated[float, _share("top_p")],
    shared_min_p: Annotated[float, _share("min_p")],
    logprobs_mode: Annotated[int, within(0, len(LOGPROBS_MODES) - 1)],
) -> None:
    def column(tensor: Tensor | None, number: float, dtype: torch.dtype) -> Tensor:
        return (seeds.new_full((rows,), number, dtype=dtype) if tensor is None else tensor)[:, None]

    rows, width = logits.shape
    inputs = (
        logits,
        seeds[:, None],
        column(offsets, 0, int64),
        column(temperature, shared_temperature, float32),
        column(top_k, shared_top_k, int64),
        column(top_p, shared_top_p, float32),
        column(min_p, shared_min_p, float32),
    )
    cuts = top_k is not None or top_p is not None or 0 < shared_top_k < width or shared_top_p < 1
    mode, step = None if logprobs is None else logprobs_mode, _MAX_LOGITS // width
    for part in (slice(first, first + step) for first in range(0, rows, step)):
        results = _draw(*(tensor[part] for tensor in inputs), cuts=cuts, logprobs_mode=mode)
        for out, result in zip((ids, logprobs), results, strict=True):
            if out is not None and result is not None:
                out[part].copy_(result[:, 0])
