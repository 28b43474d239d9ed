"""Stands in for `flashinfer.sampling`, on `llm_kernels.sample`.

Every sampler draws from `[rows, vocabulary]`, once for each row or for each entry of `indices`.
A filter is a number, or has a value for each row. With both `seed` and `offset` the draw is
repeatable; otherwise seeds come from `generator`, or from the device's default one. A row's place
in the batch changes its draw unless `batch_invariant` is set, which needs a key for each row.
`deterministic` and `top_k_max` have no effect, and `check_nan` waits for the device.

The functions that return whole rows are composed of torch's ops.
"""

import math
from typing import Any

import torch
from torch import Generator, Tensor, float32

from kernels_common._checks import refuse

from ._draws import (
    Key,
    Request,
    as_column,
    draw_from_logits,
    draw_from_probs,
    expect_rows,
    kept_with_ties,
)

__all__ = [
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_prob",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_prob",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    *,
    batch_invariant: bool = False,
    temperature: float | Tensor | None = None,
    return_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
) -> Any:
    """Draws from the softmax. Returns the ids, or `(ids, logprobs)` if those are asked for."""
    request = Request(
        "sampling_from_logits", indices, generator, check_nan, seed, offset, batch_invariant, out
    )
    return draw_from_logits(request, logits, temperature, (return_logprob, logprob_out))


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    temperature: float | Tensor | None = None,
    return_logprob: bool = False,
    return_kept_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
    kept_logprob_out: Tensor | None = None,
) -> Any:
    """Returns the ids, then any log-probabilities asked for: before the filters, and after them.

    With the order "joint", top-p is a share of the whole row's mass.
    """
    request = Request(
        "top_k_top_p_sampling_from_logits",
        indices,
        generator,
        check_nan,
        seed,
        offset,
        batch_invariant,
        out,
    )
    logprobs = (return_logprob, logprob_out), (return_kept_logprob, kept_logprob_out)
    filters = dict(top_k=top_k, top_p=top_p)
    return draw_from_logits(request, logits, temperature, *logprobs, filters, filter_apply_order)


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Returns the ids, and with `return_valid` whether each row had a token to draw."""
    request = Request(
        "sampling_from_probs", indices, generator, check_nan, seed, offset, batch_invariant, out
    )
    return draw_from_probs(request, probs, return_valid, {})


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: int | Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`sampling_from_probs` among the `top_k` likeliest tokens."""
    request = Request(
        "top_k_sampling_from_probs",
        indices,
        generator,
        check_nan,
        seed,
        offset,
        batch_invariant,
        out,
    )
    return draw_from_probs(request, probs, return_valid, dict(top_k=top_k))


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: float | Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`sampling_from_probs` among the fewest likeliest tokens whose mass reaches `top_p`."""
    request = Request(
        "top_p_sampling_from_probs",
        indices,
        generator,
        check_nan,
        seed,
        offset,
        batch_invariant,
        out,
    )
    return draw_from_probs(request, probs, return_valid, dict(top_p=top_p))


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: float | Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`sampling_from_probs` among the tokens at least `min_p` times as likely as the best."""
    request = Request(
        "min_p_sampling_from_probs",
        indices,
        generator,
        check_nan,
        seed,
        offset,
        batch_invariant,
        out,
    )
    return draw_from_probs(request, probs, return_valid, dict(min_p=min_p))


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: Generator | None = None,
    check_nan: bool = False,
    seed: Key = None,
    offset: Key = None,
    return_valid: bool = False,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`sampling_from_probs` with the filters of `top_k_top_p_sampling_from_logits`."""
    request = Request(
        "top_k_top_p_sampling_from_probs",
        indices,
        generator,
        check_nan,
        seed,
        offset,
        batch_invariant,
        out,
    )
    return draw_from_probs(
        request, probs, return_valid, dict(top_k=top_k, top_p=top_p), filter_apply_order
    )


def softmax(
    logits: Tensor,
    temperature: float | Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """In fp32. As in FlashInfer, a temperature of 0 makes all finite logits equally likely."""
    given = dict(
        batch_invariant=batch_invariant, out_dtype=out_dtype is not None, out=out is not None
    )
    for name, is_given in given.items():
        if is_given:
            raise NotImplementedError(f"softmax: {name} is not supported")
    expect_rows("softmax", "logits", logits)
    if temperature is None:
        return logits.softmax(1, dtype=float32)
    if not isinstance(temperature, Tensor) and not temperature >= 0:
        refuse("softmax", "temperature", "not be negative", temperature)
    divisor = as_column("softmax", "temperature", temperature, logits)
    return (logits / divisor.masked_fill(divisor == 0, torch.finfo(float32).max)).softmax(1)


def top_k_mask_logits(logits: Tensor, top_k: int | Tensor) -> Tensor:
    """A copy with -inf for the logits below each row's `top_k`-th best."""
    op = "top_k_mask_logits"
    expect_rows(op, "logits", logits)
    return torch.where(kept_with_ties(op, logits, top_k=top_k), logits, -math.inf)


def top_k_renorm_probs(
    probs: Tensor, top_k: int | Tensor, is_deterministic: bool = False
) -> Tensor:
    """The distribution over the tokens that are as likely as each row's `top_k`-th best."""
    return _renormalised("top_k_renorm_probs", probs, top_k=top_k)


def top_p_renorm_probs(
    probs: Tensor, top_p: float | Tensor, is_deterministic: bool = False
) -> Tensor:
    """The distribution over the tokens that are as likely as the last that top-p keeps."""
    return _renormalised("top_p_renorm_probs", probs, top_p=top_p)


def _renormalised(op: str, probs: Tensor, **filters: Any) -> Tensor:
    expect_rows(op, "probs", probs)
    kept = torch.where(kept_with_ties(op, probs.float().log(), **filters), probs.float(), 0.0)
    total = kept.sum(1, keepdim=True)
    return (kept / total.masked_fill(total == 0, 1)).to(probs.dtype)


top_k_renorm_prob, top_p_renorm_prob = top_k_renorm_probs, top_p_renorm_probs
