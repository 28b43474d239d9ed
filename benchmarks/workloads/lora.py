"""LoRA: bgmv where every token is a segment of its own, and sgmv otherwise.

vLLM's metadata, which groups the tokens by adapter, is prepared outside the timing. Our kernels
do that work inside it.
"""

from functools import cached_property

import torch
from torch import Tensor, float32

import llm_kernels as K
from kernels_common import OPS

from ..peers import forget_lora_weights, vllm_lora
from .base import Shapes, Workload, integers, normal, output, size_of

_SCALE = 0.5
_BATCHES = ((1, 1), (32, 32), (256, 256), (2048, 8), (8192, 16))


class _Lora(Workload):
    """A ragged batch has segments of random lengths, and some rows with no adapter."""

    def __init__(self, tokens: int, segments: int, adapters: int, ragged: bool) -> None:
        forget_lora_weights()
        self.adapters = adapters
        self.indices = self.by_token = integers(adapters, segments)
        if ragged:
            self.indices[4::8] = -1
        self.seq_lens: Tensor | None = None
        if segments < tokens:
            ends = torch.arange(1, segments + 1, device="cuda") * tokens // segments
            if ragged:
                ends[:-1] = integers(tokens, segments - 1).sort().values
            self.seq_lens = ends.diff(prepend=ends.new_zeros(1)).int()
            self.by_token = self.indices.repeat_interleave(self.seq_lens, output_size=tokens)

    @property
    def rows(self) -> tuple[Tensor, ...]:
        return (self.indices,) if self.seq_lens is None else (self.seq_lens, self.indices)

    def op(self, step: str) -> str:
        return f"{'b' if self.seq_lens is None else 's'}gmv_{step}"

    @cached_property
    def metadata(self) -> tuple[Tensor, ...]:
        metadata = vllm_lora().Metadata.make(self.adapters, len(self.by_token), "cuda")
        metadata.prepare_tensors(self.by_token)
        return tuple(metadata.meta_args(len(self.by_token), False))

    def used(self, by_row: list[Tensor], by_adapter: list[Tensor]) -> int:
        """The bytes of the rows that have an adapter, and of the adapters that they use."""
        present = self.by_token[self.by_token >= 0]
        row, adapter = (size_of(*(t[0] for t in tensors)) for tensors in (by_row, by_adapter))
        return len(present) * row + len(present.unique()) * adapter


class _Step(_Lora):
    fields = "tokens, segments, adapters, hidden, rank, ragged"
    shapes = tuple((*batch, 8, 3584, rank, False) for batch in _BATCHES for rank in (16, 64))
    odd_shapes = (
        (7, 7, 8, 1536, 8, True),
        (100, 100, 16, 2880, 32, True),
        (500, 500, 4, 1536, 128, True),
        (1024, 1024, 32, 4096, 16, True),
        (1000, 11, 8, 2880, 32, True),
        (3000, 5, 8, 2880, 8, True),
        (5000, 23, 8, 1536, 128, True),
    )

    @classmethod
    def resized(cls, tokens: int) -> Shapes:
        return [(tokens, segments, 8, 3584, 16, True) for segments in (tokens, tokens // 4, 16)]


class Shrink(_Step):
    name = "lora_shrink"
    tolerance = 1e-5

    def __init__(
        self, tokens: int, segments: int, adapters: int, hidden: int, rank: int, ragged: bool
    ) -> None:
        super().__init__(tokens, segments, adapters, ragged)
        self.x, self.a = normal(tokens, hidden), normal(adapters, rank, hidden, std=hidden**-0.5)
        self.y = output(tokens, rank, dtype=float32)

    def ours(self) -> None:
        getattr(K, self.op("shrink"))(self.x, self.a, self.y, *self.rows, _SCALE)

    def vllm(self) -> None:
        vllm_lora().shrink(self.x, [self.a], self.y[None], *self.metadata, _SCALE)

    def reference(self) -> None:
        OPS[self.op("shrink")].reference(self.x, self.a, self.y, *self.rows, _SCALE)

    def result(self) -> list[Tensor]:
        return [self.y]

    def moved(self) -> int:
        return self.used([self.x, self.y], [self.a])


class Expand(_Step):
    name = "lora_expand"
    tolerance = 4e-3

    def __init__(
        self, tokens: int, segments: int, adapters: int, hidden: int, rank: int, ragged: bool
    ) -> None:
        super().__init__(tokens, segments, adapters, ragged)
        self.y, self.out = normal(tokens, rank, dtype=float32), normal(tokens, hidden)
        self.b = normal(adapters, hidden, rank, std=rank**-0.5)

    def ours(self) -> None:
        getattr(K, self.op("expand"))(self.y, self.b, self.out, *self.rows)

    def vllm(self) -> None:
        vllm_lora().expand(self.y[None], [self.b], self.out, *self.metadata, 0, True)

    def reference(self) -> None:
        OPS[self.op("expand")].reference(self.y, self.b, self.out, *self.rows, 0, True)

    def result(self) -> list[Tensor]:
        return [self.out]

    def moved(self) -> int:
        return self.used([self.y, self.out, self.out], [self.b])


class AddLora(_Lora):
    name = "add_lora"
    fields = "tokens, adapters, hidden, rank, widths"
    shapes = tuple((tokens, 8, 3584, rank, (3584,)) for tokens in (1, 8, 32) for rank in (16, 64))
    odd_shapes = (
        (1, 8, 3584, 16, (3584, 512, 512)),
        (7, 8, 1536, 8, (1536,)),
        (20, 16, 2880, 32, (2880,)),
        (32, 8, 3584, 16, (3584, 512, 512)),
        (32, 8, 3584, 16, (18944, 18944)),
        (32, 8, 18944, 16, (3584,)),
    )
    tolerance = 4e-3

    def __init__(
        self, tokens: int, adapters: int, hidden: int, rank: int, widths: tuple[int, ...]
    ) -> None:
        super().__init__(tokens, tokens, adapters, False)
        self.x, self.out = normal(tokens, hidden), normal(tokens, sum(widths))
        self.a = [normal(adapters, rank, hidden, std=hidden**-0.5) for _ in widths]
        self.b = [normal(adapters, width, rank, std=rank**-0.5) for width in widths]
        self.y = output(len(widths), tokens, rank, dtype=float32)

    def ours(self) -> None:
        K.add_lora(self.out, self.x, self.a, self.b, self.indices, scale=_SCALE)

    def vllm(self) -> None:
        vllm_lora().shrink(self.x, self.a, self.y, *self.metadata, _SCALE)
        vllm_lora().expand(self.y, self.b, self.out, *self.metadata, 0, True)

    def reference(self) -> None:
        OPS["add_lora"].reference(self.out, self.x, self.a, self.b, self.indices, None, _SCALE, 0)

    def result(self) -> list[Tensor]:
        return [self.out]

    def moved(self) -> int:
        return self.used([self.x, self.out, self.out], self.a + self.b)
