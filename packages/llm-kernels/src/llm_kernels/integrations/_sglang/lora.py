"""LoRA on linear layers, in SGLang's default backend. Embeddings and the head keep its kernels."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernels_common._ops.lora import MAX_RANK, add_lora

from .._routing import Function, leave_if
from .routing import report_left, report_run

_Base: Any = import_module("sglang.srt.lora.backend.chunked_backend").ChunkedSgmvLoRABackend
_lengths = import_module("sglang.srt.lora.utils").generate_sequence_lengths
_variables = import_module("sglang.srt.environ").envs
_layers = import_module("sglang.srt.lora.layers")
_LINEAR = {
    getattr(_layers, f"{kind}LinearWithLoRA")
    for kind in ("ColumnParallel", "MergedColumnParallel", "QKVParallel", "RowParallel")
} | {_layers.ReplicatedLinearWithLoRA}


class _Stacks(NamedTuple):
    """Views of SGLang's pool of adapters, for each slice of a layer's columns."""

    a: list[Tensor]
    b: list[Tensor]


class LlmKernelsLoraBackend(_Base):  # type: ignore[misc]
    stacks: dict[Any, _Stacks]  # by layer

    def prepare_lora_batch(
        self,
        forward_batch: Any,
        weight_indices: list[int],
        lora_ranks: list[int],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().prepare_lora_batch(forward_batch, weight_indices, lora_ranks, *args, **kwargs)
        # The graphs of a phase share one such object, whose tensors have room for the largest.
        batch = self.batch_info
        if not hasattr(batch, "llm_kernels_indices"):
            batch.llm_kernels_indices = torch.empty_like(batch.permutation)
        adapters = [slot if lora_ranks[slot] else -1 for slot in weight_indices]
        with torch.device("cpu"):
            by_token = torch.tensor(adapters).repeat_interleave(_lengths(forward_batch))
            indices = torch.full(batch.permutation.shape, -1, dtype=torch.int32, pin_memory=True)
        indices[: len(by_token)] = by_token
        batch.llm_kernels_indices.copy_(indices, non_blocking=True)

    def forward_with_base(
        self, layer: Any, x: Tensor, base_fn: Callable[[], Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        if layer not in self.stacks:
            return super().forward_with_base(layer, x, base_fn, *args, **kwargs)
        out, batch = base_fn(), self.batch_info
        if batch.has_active_lora or batch.use_cuda_graph:
            tokens = min(len(x), len(batch.llm_kernels_indices))  # either may be padded
            indices = batch.llm_kernels_indices[:tokens]
            add_lora(out[:tokens], x[:tokens], *self.stacks[layer], indices)
            report_run("LoRA")
        # Each rank has added its share of the adapter's product, so one reduction sums both.
        all_reduce = kwargs.get("all_reduce")
        return out if all_reduce is None else all_reduce(out)


def adopt(manager: Any, has_latent_attention: bool) -> None:
    backend, pool = manager.lora_backend, manager.memory_pool
    layers = [layer for block in manager.lora_modules for layer in block.values()]
    others = sorted({type(layer).__name__ for layer in layers if type(layer) not in _LINEAR})
    obstacles = {
        f"its backend is {type(backend).__name__}": type(backend) is not _Base,
        f"it has layers of {', '.join(others)}": others,
        "other kernels read its adapters": (
            has_latent_attention or _variables.SGLANG_EXPERIMENTAL_LORA_OPTI.get()
        ),
        f"its rank is over {MAX_RANK}": pool.max_lora_rank > MAX_RANK,
        "adapters are on the device already": any(pool.uid_to_buffer_id),
    }
    leave_if(obstacles)
    if manager.embed_tokens_module or manager.lm_head_module:
        report_left("LoRA on embeddings and the head", "the plugin has no part for them")
    backend.__class__ = LlmKernelsLoraBackend
    backend.stacks = {layer: _stacks(layer) for layer in layers}
    # Two layers may read one buffer, which must be laid out once.
    buffers = {layer.lora_a.data_ptr(): (layer.lora_a, layer.lora_b) for layer in layers}
    load = partial(_load, pool.load_lora_weight_to_buffer, list(buffers.values()))
    pool.load_lora_weight_to_buffer = load


def _stacks(layer: Any) -> _Stacks:
    a, b = layer.lora_a, layer.lora_b
    columns = pairwise(layer.lora_offsets)
    return _Stacks(list(a.split(b.shape[2], dim=1)), [b[:, start:end] for start, end in columns])


def _load(
    theirs: Function,
    buffers: list[tuple[Tensor, Tensor]],
    uid: str | None,
    slot: int,
    adapter: Any,
    *args: Any,
) -> None:
    theirs(uid, slot, adapter, *args)
    if uid is not None:
        for a, b in buffers:
            _lay_out(a[slot], b[slot], adapter.config.r, adapter.scaling)


def _lay_out(a: Tensor, b: Tensor, rank: int, scale: float) -> None:
    """Pads an adapter to the pool's rank, and multiplies its scale in, as `stack_lora` does.

    SGLang puts the slices of `a` right after each other, and leaves an earlier adapter's values
    past the rank.
    """
    slices = a.unflatten(0, (-1, b.shape[1]))
    if rank < b.shape[1]:
        slices[:, :rank] = a[: len(slices) * rank].unflatten(0, (-1, rank)).clone()
        slices[:, rank:].zero_()
        b[:, rank:].zero_()
    if scale != 1:
        b.mul_(scale)
