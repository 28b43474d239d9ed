"""LoRA: bgmv where every token is a segment of its own, and sgmv otherwise.

vLLM's metadata, which groups the tokens by adapter, is prepared outside the timing. Our kernels
do that work inside it.
"""

from functools import cached_property

from torch import Tensor, float32

from kernels_common import ALL_OPS, Op
from kernels_common._examples import Arguments
from kernels_common._ops.lora import adapter_of_row

from ..peers import forget_lora_weights, vllm_lora
from .base import Shapes, Workload

_BATCHES = ((1, 1), (32, 32), (256, 256), (2048, 8), (8192, 16))


class _Lora(Workload):
    def adapt(self) -> None:
        forget_lora_weights()

    @cached_property
    def metadata(self) -> tuple[Tensor, ...]:
        tokens, adapters = len(self.input), len(self.call.get("a", [self.call.get("weights")])[0])
        metadata = vllm_lora().Metadata.make(adapters, tokens, "cuda")
        metadata.prepare_tensors(
            adapter_of_row(tokens, self.call.get("seq_lens"), self.indices).int()
        )
        return tuple(metadata.meta_args(tokens, False))


class _Step(_Lora):
    fields = "tokens, segments, adapters, hidden, rank, ragged"
    fixed = dict(offset=0)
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

    def choose(self, tokens: int, options: Arguments) -> Op:
        options["widths"] = (options["hidden"],)
        return ALL_OPS[
            self.name.replace("lora", "sgmv" if options["segments"] < tokens else "bgmv")
        ]


class Shrink(_Step):
    name = "lora_shrink"

    def vllm(self) -> None:
        vllm_lora().shrink(self.input, [self.weights], self.out[None], *self.metadata, self.scale)


class Expand(_Step):
    name = "lora_expand"

    def vllm(self) -> None:
        vllm_lora().expand(self.input[None], [self.weights], self.out, *self.metadata, 0, True)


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
    fixed = dict(segments=0, ragged=False, offset=0)

    @cached_property
    def low_rank(self) -> Tensor:
        return self.data.output(len(self.a), len(self.input), self.a[0].size(1), dtype=float32)

    def vllm(self) -> None:
        vllm_lora().shrink(self.input, self.a, self.low_rank, *self.metadata, self.scale)
        vllm_lora().expand(self.low_rank, self.b, self.out, *self.metadata, 0, True)
