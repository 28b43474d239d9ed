"""Generates a given text, with transformers' `generate` or by replaying a CUDA graph."""

import inspect
import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, StaticCache

from .build import Setup

# Logits are compared for the prompt and two steps, the second of which a graph replays.
CHECKED_TOKENS = 3


class Run(NamedTuple):
    logits: Tensor  # [CHECKED_TOKENS, batch, vocabulary]
    first_token: float  # seconds
    per_token: float


def _clock(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def _median_step(marks: list[float]) -> float:
    return median(after - before for before, after in pairwise(marks))


def eager(model: Any, text: Tensor, setup: Setup, tokens: int, **adapters: Any) -> Run:
    logits: list[Tensor] = []
    marks: list[float] = []

    def choose(so_far: Tensor, scores: Tensor) -> Tensor:
        marks.append(_clock(text.device))
        if len(logits) < CHECKED_TOKENS:
            logits.append(scores.clone())
        return torch.zeros_like(scores).scatter_(1, text[:, so_far.shape[1], None], 1.0)

    prompts = text[:, : setup.prompt].contiguous()
    start = _clock(text.device)
    model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=tokens,
        do_sample=False,
        logits_processor=[choose],
        **adapters,
    )
    return Run(torch.stack(logits), marks[0] - start, _median_step(marks))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **_: Any
) -> tuple[Tensor, None]:
    """Attention over a static cache.

    Given a mask, transformers' would copy the cache for each query head, in about as much time as
    the rest of the step takes. Here the query heads of one key head pass for its query rows.
    """
    batch, heads, length, size = query.shape
    if length > 1:
        key, value = key[:, :, :length], value[:, :, :length]
        out = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2), None
    rows = query.reshape(batch, key.shape[1], -1, size)
    return scaled_dot_product_attention(rows, key, value, mask).reshape(batch, 1, heads, size), None


def capture(step: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            step()
        finally:
            graph.capture_end()
    return graph.replay


def graphed(model: Any, text: Tensor, setup: Setup, **adapters: Any) -> Run:
    """The prompt and the first step run eagerly, and each further step is one replay."""
    device, length = text.device, -(-text.shape[1] // 16) * 16  # a mask that needs no padding
    # Releases of transformers differ in this name.
    parameters = inspect.signature(model.get_decoder().forward).parameters
    cache_name = "cache" if "cache" in parameters else "past_key_values"
    cache = StaticCache(config=model.config, max_cache_len=length)
    options = {cache_name: cache, "use_cache": True, "logits_to_keep": 1, **adapters}

    places = torch.arange(length, device=device)
    position = torch.full((1, 1), setup.prompt, device=device)
    token = torch.empty_like(text[:, :1], memory_format=torch.contiguous_format)
    scores = torch.empty(setup.batch, setup.vocabulary, device=device)

    def step() -> None:
        mask = torch.zeros(1, 1, 1, length, dtype=torch.bfloat16, device=device)
        mask.masked_fill_(places > position, -torch.inf)
        output = model(input_ids=token, position_ids=position, attention_mask=mask, **options)
        token.copy_(scores.copy_(output.logits[:, -1]).argmax(1, keepdim=True))
        position.add_(1)

    AttentionInterface.register("static_cache", _attend)
    with mock.patch.object(model.config, "_attn_implementation_internal", "static_cache"):
        start = _clock(device)
        prompts, positions = text[:, : setup.prompt], places[None, : setup.prompt]
        logits = [model(input_ids=prompts, position_ids=positions, **options).logits[:, -1].float()]
        first_token = _clock(device) - start
        token.copy_(text[:, setup.prompt, None])
        step()
        logits.append(scores.clone())
        replay = capture(step)
        marks = []
        for place in range(setup.prompt + 1, text.shape[1] - 1):
            token.copy_(text[:, place, None])
            replay()
            if len(logits) < CHECKED_TOKENS:
                logits.append(scores.clone())
            marks.append(_clock(device))
    return Run(torch.stack(logits), first_token, _median_step(marks))
