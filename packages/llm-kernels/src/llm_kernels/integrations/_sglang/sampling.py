"""The draw of SGLang's sampler. SGLang keeps penalties, biases and grammars."""

from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernels_common._ops.sample import MAX_VOCABULARY, sample

from .._routing import leave_if
from .routing import route

_Sampler = import_module("sglang.srt.layers.sampler").Sampler


class _Batch(NamedTuple):
    """What SGLang knows on the host: that all requests are greedy, or that some have a setting."""

    is_greedy: bool
    has_top_k: bool
    has_top_p: bool
    has_min_p: bool
    has_seeds: bool


def adopt(sampler: Any, arguments: Any) -> None:
    obstacles = {
        f"its sampler is {type(sampler).__name__}": type(sampler) is not _Sampler,
        "its backend was chosen by name": arguments.sampling_backend is not None,
    }
    leave_if(obstacles)
    sampler.forward = route("sampling", partial(_draw, sampler), sampler.forward)


def _draw(
    sampler: Any,
    logits_output: Any,
    sampling_info: Any,
    return_logprob: bool,
    *for_logprobs: Any,
    **more_for_logprobs: Any,
) -> Tensor:
    logits, batch = logits_output.next_token_logits, _batch(sampling_info)
    obstacles = {
        "all their requests are greedy": batch.is_greedy,
        "they return log-probabilities": return_logprob,
        "they return the kept tokens": sampling_info.sampling_mask_batch_indices is not None,
        "a request has a seed": batch.has_seeds,
        # SGLang's top-p is a share of the whole vocabulary, and ours of what top-k has kept.
        "they have both top-k and top-p": batch.has_top_k and batch.has_top_p,
        "the vocabulary is too large": logits.shape[1] > MAX_VOCABULARY,
    }
    leave_if(obstacles)
    if hasattr(sampler, "_preprocess_logits"):  # 1.0.1 has run the logit processors by now
        logits = sampler._preprocess_logits(logits, sampling_info)
    ids: Tensor = logits.new_empty(len(logits), dtype=torch.int32)
    sample(
        logits,
        # From torch's generator, as SGLang's are: it keeps the ranks in step.
        seeds=logits.new_empty(len(logits), dtype=torch.int64).random_(),
        temperature=sampling_info.temperatures[:, 0],
        top_k=sampling_info.top_ks if batch.has_top_k else None,
        top_p=sampling_info.top_ps if batch.has_top_p else None,
        min_p=sampling_info.min_ps if batch.has_min_p else None,
        out=ids,
    )
    sampler._sync_token_ids_across_tp(ids, sampling_info)
    return ids


def _batch(info: Any) -> _Batch:
    if hasattr(info, "facts"):  # 1.0.1
        filters = info.facts.need_top_k, info.facts.need_top_p, info.facts.need_min_p
        return _Batch(info.facts.all_greedy, *filters, info.sampling_seeds is not None)
    filters = info.need_top_k_sampling, info.need_top_p_sampling, info.need_min_p_sampling
    return _Batch(info.is_all_greedy, *filters, info.sampling_seed is not None)
