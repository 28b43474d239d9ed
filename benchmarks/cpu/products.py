"""The contest of linear layers."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import linear as torch_linear

import llm_kernels as K

from .race import Row, race

_SIZE = 4096
_TOKENS = (1, 4, 16, 256)
# Each call has a weight of its own, so that even the 4-bit ones overflow a cache of 32 MB.
_WEIGHTS = 8
_ROUNDS = 3


def _int4(dtype: torch.dtype) -> K.PackedWeight:
    codes = torch.randint(-(2**31), 2**31, (_SIZE // 8, _SIZE), dtype=torch.int32)
    return K.pack_gptq(codes, (torch.rand(_SIZE // 128, _SIZE) / 200).to(dtype))


def _mxfp4(dtype: torch.dtype) -> K.PackedWeight:
    blocks = torch.randint(256, (_SIZE, _SIZE // 32, 16), dtype=torch.uint8)
    return K.pack_mxfp4(blocks, torch.randint(118, 122, blocks.shape[:2], dtype=torch.uint8))


def _plain(dtype: torch.dtype) -> Tensor:
    return torch.randn(_SIZE, _SIZE).div(_SIZE**0.5).to(dtype)


def _fp8(dtype: torch.dtype) -> K.PackedWeight:
    return K.pack_fp8(*K.scaled_fp8_quant(_plain(dtype), per_token=True))


_FORMATS: dict[str, Callable[[torch.dtype], Tensor | K.PackedWeight]] = {
    "plain": _plain,
    "fp8": _fp8,
    "int4": _int4,
    "mxfp4": _mxfp4,
}


def _contest(name: str, x: Tensor, ours: list[Tensor | K.PackedWeight], plain: list[Tensor]) -> Row:
    want = torch_linear(x, plain[0]).float()
    # fp8 rounds the input to 4 bits.
    if (K.linear(x, ours[0]) - want).norm() > 0.04 * want.norm():
        raise AssertionError(f"{name} differs from torch's result")
    contenders = [
        lambda: [torch_linear(x, weight) for weight in plain],
        lambda: [K.linear(x, weight) for weight in ours],
    ]
    theirs, mine = race(contenders, _ROUNDS)
    return name, theirs / _WEIGHTS, mine / _WEIGHTS


def linear(dtype: torch.dtype) -> Iterator[Row]:
    """A weight of 4096 x 4096 beside torch's product by its plain values, by tokens."""
    for format, make in _FORMATS.items():
        ours = [make(dtype) for _ in range(_WEIGHTS)]
        plain = [(w if isinstance(w, Tensor) else w.dequantize()).to(dtype) for w in ours]
        for tokens in _TOKENS:
            x = torch.randn(tokens, _SIZE).to(dtype)
            yield _contest(f"{format}, {tokens}", x, ours, plain)
