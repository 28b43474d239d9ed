"""Random weights in each format, with their exact values and in the form each library takes."""

from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, bfloat16, float32, int32, uint8

import llm_kernels as K

from ..peers import imported

FP8 = torch.float8_e4m3fn
GROUP = 128  # the columns of an int4 group, and the sides of an fp8 block
_RUN = 32  # the columns that share an mxfp4 scale
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_FP8_STD, _INT4_STD, _E2M1_STD = 100, 4.7, 2.9  # of the codes

Options = dict[str, Any]


class Random:
    """Seeded tensors, made on the device and with no wider copy."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device, self._generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, std: float = 1.0) -> Tensor:
        values = torch.empty(shape, dtype=bfloat16, device=self.device)
        return values.normal_(std=std, generator=self._generator)

    def around(self, middle: float, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=float32, device=self.device)
        return values.uniform_(middle / 2, middle * 3 / 2, generator=self._generator)

    def integers(self, low: int, end: int, *shape: int, dtype: torch.dtype = int32) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device=self.device)
        return values.random_(low, end, generator=self._generator)

    def fp8(self, std: float, *shape: int, scales: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Codes that fill the type's range, and scales of the shape given."""
        limit = torch.finfo(FP8).max
        codes = self.normal(*shape, std=_FP8_STD).clamp_(-limit, limit).to(FP8)
        return codes, self.around(std / _FP8_STD, *scales)


def spread(scales: Tensor, codes: Tensor) -> Tensor:
    """`codes` in fp32, times a grid of scales for equal blocks of their last two dimensions."""
    *outer, rows, columns = scales.shape
    blocks = codes.to(float32, copy=True).view(*outer, rows, -1, columns, codes.size(-1) // columns)
    return blocks.mul_(scales[..., :, None, :, None]).view(codes.shape)


class Weight:
    """A bf16 `[rows, columns]` matrix, or one for each expert, that keeps inputs at unit size.

    The formats derive from it. `codes` has a row for each of the matrix's.
    """

    codes: Tensor
    scales: Tensor
    bias: Tensor | None = None

    def __init__(self, random: Random, *shape: int) -> None:
        *self.experts, self.rows, self.columns = self.shape = shape
        self.random, self.std = random, self.columns**-0.5
        self.draw()

    def draw(self) -> None:
        self.codes, self.scales = self.random.normal(*self.shape, std=self.std), torch.empty(0)

    @property
    def nbytes(self) -> int:
        """Of one matrix."""
        return (self.codes.nbytes + self.scales.nbytes) // (self.experts or [1])[0]

    @cached_property
    def values(self) -> Tensor:
        return self.codes

    @cached_property
    def ours(self) -> Any:
        return self.codes

    def for_humming(self) -> tuple[Options, Options | None, dict[str, Tensor]]:
        """Its scheme for the weight, that for the input, and the tensors."""
        raise NotImplementedError

    @cached_property
    def humming(self) -> Any:
        """A layer, padded as vLLM pads it."""
        scheme, input_scheme, tensors = self.for_humming()
        with self.codes.device:
            layer = imported("humming.layer").HummingLayer(
                *(self.rows, self.columns, scheme, input_scheme),
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                num_experts=self.experts[0] if self.experts else None,
                has_bias=self.bias is not None,
                torch_dtype=bfloat16,
            )
            layer.load_from_tensors(tensors | ({} if self.bias is None else {"bias": self.bias}))
            layer.transform()
        return layer


class Fp8(Weight):
    """A scale for each row."""

    def draw(self) -> None:
        self.codes, self.scales = self.random.fp8(self.std, *self.shape, scales=self.grid())

    def grid(self) -> tuple[int, ...]:
        return (*self.experts, self.rows, 1)

    @cached_property
    def values(self) -> Tensor:
        return spread(self.scales, self.codes)

    @cached_property
    def ours(self) -> Any:
        return K.pack_fp8(self.codes, self.scales)


class Fp8Blocks(Fp8):
    def grid(self) -> tuple[int, ...]:
        return (*self.experts, self.rows // GROUP, self.columns // GROUP)

    @cached_property
    def ours(self) -> Any:
        return K.pack_fp8(self.codes, self.scales, block=(GROUP, GROUP))

    def for_humming(self) -> tuple[Options, Options | None, dict[str, Tensor]]:
        inputs = dict(dtype="float8e4m3", group_size=GROUP)
        scheme = inputs | dict(group_size_n=GROUP)
        return scheme, inputs, dict(weight=self.codes.view(int32), weight_scale=self.scales)


def _nibbles(codes: Tensor, meanings: Tensor) -> Tensor:
    """What each byte's low half and then its high half mean."""
    pairs = torch.cartesian_prod(meanings, meanings).flip(1).to(codes.device, float32)
    return pairs[codes.int()].flatten(-2)


class Int4(Weight):
    """A dense layer has zero points, as with AWQ. Experts have none, as with symmetric GPTQ."""

    def draw(self) -> None:
        grid = (*self.experts, self.rows, self.columns // GROUP)
        self.codes = self.random.integers(0, 256, *self.shape[:-1], self.columns // 2, dtype=uint8)
        self.scales = self.random.around(self.std / _INT4_STD, *grid).to(bfloat16)
        self.zeros = None if self.experts else self.random.integers(6, 10, *grid, dtype=uint8)

    @property
    def nbytes(self) -> int:
        return super().nbytes + (0 if self.zeros is None else self.zeros.numel() // 2)

    def _zero_words(self, less: int = 0) -> Tensor | None:
        """`[groups, rows / 8]`."""
        if self.zeros is None:
            return None
        zeros = self.zeros.t().flatten() - less
        return (zeros[::2] | zeros[1::2] << 4).view(int32).view(-1, self.rows // 8)

    @cached_property
    def values(self) -> Tensor:
        groups: Tensor = _nibbles(self.codes, torch.arange(16)).unflatten(-1, (-1, GROUP))
        groups -= 8 if self.zeros is None else self.zeros[..., None]
        return groups.mul_(self.scales[..., None]).flatten(-2)

    @cached_property
    def ours(self) -> Any:
        qweight, scales = self.codes.view(int32).mT.contiguous(), self.scales.mT.contiguous()
        return K.pack_gptq(qweight, scales, self._zero_words(less=1))  # as GPTQ stores them

    @cached_property
    def machete(self) -> tuple[Any, ...]:
        """The arguments of `machete_mm` that follow the input."""
        assert self.zeros is not None
        kind, scales = imported("vllm.scalar_type").scalar_types.uint4, self.scales.t().contiguous()
        prepack = imported("vllm._custom_ops").machete_prepack_B
        packed = prepack(self.codes.view(int32).t(), bfloat16, kind, bfloat16)
        return packed, kind, None, scales, (-scales * self.zeros.t()).contiguous(), GROUP

    def for_humming(self) -> tuple[Options, Options | None, dict[str, Tensor]]:
        scheme = dict(dtype="uint4", group_size=GROUP, has_zero_point=self.zeros is not None)
        tensors = dict(weight=self.codes.view(int32), weight_scale=self.scales)
        if (zeros := self._zero_words()) is not None:
            tensors["zero_point"] = zeros.t()
        return scheme, None, tensors


class Mxfp4(Weight):
    """Experts have biases, as gpt-oss's do."""

    def draw(self) -> None:
        self.codes = self.random.integers(0, 256, *self.shape[:-1], self.columns // 2, dtype=uint8)
        scales = self.random.around(self.std / _E2M1_STD, *self.shape[:-1], self.columns // _RUN)
        self.scales = (scales.log2().round() + 127).to(uint8)
        if self.experts:
            self.bias = self.random.normal(*self.shape[:-1], std=0.3)

    @cached_property
    def values(self) -> Tensor:
        codes = _nibbles(self.codes, torch.tensor([*_E2M1, *(-value for value in _E2M1)]))
        return spread((self.scales.float() - 127).exp2(), codes)

    @cached_property
    def ours(self) -> Any:
        return K.pack_mxfp4(self.codes.unflatten(-1, (-1, _RUN // 2)), self.scales)

    def for_humming(self) -> tuple[Options, Options | None, dict[str, Tensor]]:
        return dict(quant_method="mxfp4"), None, dict(weight=self.codes, weight_scale=self.scales)


FORMATS = {"bf16": Weight, "fp8": Fp8, "fp8_blocks": Fp8Blocks, "int4": Int4, "mxfp4": Mxfp4}


@cache
def weight(format: str, device: torch.device, seed: int, *shape: int) -> Weight:
    """Cases that differ only in their tokens share it."""
    return FORMATS[format](Random(device, hash((seed, *shape)) % 2**31), *shape)
