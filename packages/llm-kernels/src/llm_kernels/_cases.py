"""A call of every op at the shapes of real models, with seeded random arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, float32, int32

from kernels_common import OPS, Op
from kernels_common._moe import aligned_size
from kernels_common._routing import SCORINGS

from ._fp8 import codes_dtype

Arguments = tuple[Any, ...]

_ADAPTERS, _RANK = 8, 16
_GROUPS = (SCORINGS["sigmoid"], 8, 4)


class Data:
    """Makes the tensors of one call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, std: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return self._empty(shape, dtype).normal_(std=std, generator=self._generator)

    def integers(self, high: int, *shape: int, dtype: torch.dtype = int32) -> Tensor:
        return self._empty(shape, dtype).random_(high, generator=self._generator)

    def words(self, *shape: int) -> Tensor:
        return self._empty(shape, int32).random_(-(2**31), None, generator=self._generator)

    def output(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Filled with a value that shows up in a comparison if the op leaves it there."""
        return torch.full(shape, 96, device=self.device).to(dtype)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


@dataclass(frozen=True)
class Case:
    op: Op
    model: str
    shape: str
    _make: Callable[[Data], Arguments]

    def arguments(self, device: torch.device) -> Arguments:
        """The registered op's arguments: the same values in new tensors each time."""
        return self._make(Data(device))


def _fp8(mode: str, tokens: int, data: Data) -> Arguments:
    input = data.normal(tokens, 4096)
    out = data.output(tokens, 4096, dtype=codes_dtype(input))
    if mode == "static":
        return out, input, input.new_full((1,), 0.01, dtype=float32)
    if mode == "per_tensor":
        return out, data.output(1, dtype=float32), input
    return out, data.output(tokens, 1, dtype=float32), input, None


def _per_group(fused: bool, tokens: int, data: Data) -> Arguments:
    width = 18432 if fused else 7168
    input = data.normal(tokens, width)
    if fused:  # SiLU leaves these gates as they are, so that no code hangs on a rounding
        input = torch.cat([(32 * data.integers(3, tokens, width)).to(input.dtype), input], dim=1)
    out = data.output(tokens, width, dtype=codes_dtype(input))
    return out, data.output(tokens, width // 128, dtype=float32), input, 128, 1e-10, False


def _norm(tokens: int, data: Data) -> Arguments:
    return data.output(tokens, 4096), data.normal(tokens, 4096), data.normal(4096), 1e-5


def _add_norm(tokens: int, data: Data) -> Arguments:
    return data.normal(tokens, 4096), data.normal(tokens, 4096), data.normal(4096), 1e-5


def _norm_fp8(tokens: int, data: Data) -> Arguments:
    # Rows of signs normalise to the weights, so that no code hangs on a rounding.
    input = (2 * data.integers(2, tokens, 4096) - 1).to(torch.bfloat16)
    out, scale = data.output(tokens, 4096, dtype=codes_dtype(input)), data.output(tokens, 1)
    return out, scale.float(), input, 3 * input, data.normal(4096), 1e-5, None


def _gated(options: Arguments, tokens: int, data: Data) -> Arguments:
    return data.output(tokens, 14336), data.normal(tokens, 2 * 14336), *options


def _rotary(tokens: int, data: Data) -> Arguments:
    query, key, _ = data.normal(tokens, 48 * 128).split([32 * 128, 8 * 128, 8 * 128], dim=1)
    angles = data.normal(8192, 64, std=3.0, dtype=float32)
    cache = torch.cat([angles.cos(), angles.sin()], dim=1).to(query.dtype)
    return data.integers(8192, tokens, dtype=torch.int64), query, key, 128, cache, True, 0, False


def _topk(tokens: int, data: Data) -> Arguments:
    # Evenly spaced logits in random order, so that no choice hangs on a rounding.
    logits = data.normal(tokens, 128, dtype=float32).argsort(dim=1) / 16
    weights, ids = data.output(tokens, 8, dtype=float32), data.output(tokens, 8, dtype=int32)
    return weights, ids, logits, True, None


def _sigmoid(options: Arguments, tokens: int, data: Data) -> Arguments:
    # Few values, whose scores and sums of two scores either tie or lie well apart.
    logits, bias = data.integers(16, tokens, 256) / 4, -data.integers(2, 256).float()
    weights, ids = data.output(tokens, 8, dtype=float32), data.output(tokens, 8, dtype=int32)
    return weights, ids, logits, True, bias, 2.5, *options


def _route(tokens: int, data: Data) -> Arguments:
    weights, ids, *choice = _sigmoid(_GROUPS, tokens, data)
    *lists, _, _, block, expert_map = _align(tokens, data)
    return weights, ids, *lists, *choice, block, expert_map


def _align(tokens: int, data: Data) -> Arguments:
    block = 16 if tokens <= 32 else 64
    size = aligned_size(tokens * 8, 256, block)
    outputs = (data.output(length, dtype=int32) for length in (size, size // block, 1))
    return *outputs, data.integers(256, tokens, 8), 256, block, None


def _sum(tokens: int, data: Data) -> Arguments:
    return data.output(tokens, 7168), data.normal(tokens, 8, 7168), 1.0, None, None


def _rows(segmented: bool, tokens: int, data: Data) -> tuple[Tensor, ...]:
    """`indices`, after `seq_lens` if segmented."""
    if not segmented:
        return (data.integers(_ADAPTERS, tokens),)
    segments = min(tokens, 8)
    lengths = torch.full((segments,), tokens // segments, device=data.device)
    return lengths, data.integers(_ADAPTERS, segments)


def _lora_a(data: Data) -> Tensor:
    return data.normal(_ADAPTERS, _RANK, 3584, std=3584**-0.5)


def _lora_b(width: int, data: Data) -> Tensor:
    return data.normal(_ADAPTERS, width, _RANK, std=_RANK**-0.5)


def _shrink(segmented: bool, tokens: int, data: Data) -> Arguments:
    out = data.output(tokens, _RANK, dtype=float32)
    return data.normal(tokens, 3584), _lora_a(data), out, *_rows(segmented, tokens, data), 0.5


def _expand(segmented: bool, tokens: int, data: Data) -> Arguments:
    input, out = data.normal(tokens, _RANK, dtype=float32), data.normal(tokens, 3584)
    return input, _lora_b(3584, data), out, *_rows(segmented, tokens, data), 0, True


def _add_lora(tokens: int, data: Data) -> Arguments:
    widths = (3584, 512, 512)
    a, b = [_lora_a(data) for _ in widths], [_lora_b(width, data) for width in widths]
    lengths, indices = _rows(True, tokens, data)
    return data.normal(tokens, sum(widths)), data.normal(tokens, 3584), a, b, indices, lengths, 1, 0


def _awq(rows: int, columns: int, data: Data) -> Arguments:
    groups, words = rows // 128, columns // 8
    scales = data.normal(groups, columns, std=0.01, dtype=torch.float16)
    out = data.output(rows, columns, dtype=torch.float16)
    return out, data.words(rows, words), scales, data.words(groups, words)


# Op, model, the shape after the token count, and the maker of the arguments.
_BY_TOKENS: tuple[tuple[str, str, str, Callable[[int, Data], Arguments]], ...] = (
    ("fp8_quant_static", "Llama-3-8B", "4096", partial(_fp8, "static")),
    ("fp8_quant_per_tensor", "Llama-3-8B", "4096", partial(_fp8, "per_tensor")),
    ("fp8_quant_per_token", "Llama-3-8B", "4096", partial(_fp8, "per_token")),
    ("per_group_fp8_quant", "DeepSeek-V3", "7168", partial(_per_group, False)),
    ("rms_norm", "Llama-3-8B", "4096", _norm),
    ("fused_add_rms_norm", "Llama-3-8B", "4096", _add_norm),
    ("fused_add_rms_norm_fp8_quant", "Llama-3-8B", "4096", _norm_fp8),
    ("silu_and_mul", "Llama-3-8B", "2 x 14336", partial(_gated, ())),
    ("gelu_and_mul", "Gemma-2-9B", "2 x 14336", partial(_gated, (True,))),
    ("silu_and_mul_fp8_quant", "DeepSeek-V3", "2 x 18432", partial(_per_group, True)),
    ("rotary_embedding", "Llama-3-8B", "(32+8) x 128", _rotary),
    ("topk_softmax", "Qwen3-30B-A3B", "8 of 128", _topk),
    ("topk_sigmoid", "MiniMax-M2", "8 of 256", partial(_sigmoid, ())),
    ("grouped_topk", "DeepSeek-V3", "8 of 256", partial(_sigmoid, _GROUPS)),
    ("moe_route", "DeepSeek-V3", "8 of 256", _route),
    ("moe_align_block_size", "DeepSeek-V3", "8 of 256", _align),
    ("moe_sum", "DeepSeek-V3", "8 x 7168", _sum),
    ("bgmv_shrink", "Qwen2.5-7B", "3584, r16", partial(_shrink, False)),
    ("bgmv_expand", "Qwen2.5-7B", "3584, r16", partial(_expand, False)),
    ("sgmv_shrink", "Qwen2.5-7B", "3584, r16", partial(_shrink, True)),
    ("sgmv_expand", "Qwen2.5-7B", "3584, r16", partial(_expand, True)),
    ("add_lora", "Qwen2.5-7B", "qkv, r16", _add_lora),
)

# bgmv serves decoding, where a batch has one token for each request.
_MOST_REQUESTS = 512


def cases(token_counts: tuple[int, ...]) -> Iterator[Case]:
    for name, model, shape, make in _BY_TOKENS:
        for tokens in token_counts:
            if tokens <= _MOST_REQUESTS or not name.startswith("bgmv"):
                yield Case(OPS[name], model, f"{tokens} x {shape}", partial(make, tokens))
    for rows, columns in ((3584, 4608), (18944, 3584)):
        make_awq = partial(_awq, rows, columns)
        yield Case(OPS["awq_dequantize"], "Qwen2.5-7B", f"{rows} x {columns}", make_awq)
