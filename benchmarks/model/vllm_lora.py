"""Puts vLLM's Triton kernels in the place of `add_lora`, and changes nothing around it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .. import peers


@contextmanager
def swapped_in(packed: Path | None) -> Iterator[None]:
    if packed:
        peers.stand_in_for_vllm(packed)
    kernels = peers.vllm_lora()
    peers.forget_lora_weights()
    batch: Tensor | None = None
    prepared = 0
    metadata: tuple[Any, ...] = ()

    def add_lora(
        out: Tensor,
        x: Tensor,
        a: list[Tensor],
        b: list[Tensor],
        indices: Tensor,
        seq_lens: Tensor | None,
        scale: float,
        offset: int,
    ) -> None:
        nonlocal batch, prepared, metadata
        tokens, (adapters, rank, _) = x.shape[0], a[0].shape
        # Once for all layers, and not again while the steps are alike. It waits for the device.
        if indices is not batch or tokens != prepared:
            maker = kernels.Metadata.make(adapters, tokens, x.device)
            maker.prepare_tensors(indices.repeat_interleave(tokens // len(indices)))
            batch, prepared, metadata = indices, tokens, maker.meta_args(tokens, False)
        low_rank = x.new_empty((len(a), tokens, rank), dtype=torch.float32)
        kernels.shrink(x, a, low_rank, *metadata, scale)
        kernels.expand(low_rank, b, out, *metadata, offset, True)

    with mock.patch("llm_kernels.integrations._peft.add_lora", add_lora):
        yield
