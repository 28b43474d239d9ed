"""The cases, in an order that lets neighbours share their weights."""

from collections.abc import Iterator, Sequence
from itertools import product

from .case import Case, Key
from .experts import Experts
from .layer import Layer
from .linear import Linear

OPS: dict[str, type[Case]] = {"linear": Linear, "experts": Experts, "layer": Layer}

_DENSE = ("bf16", "fp8", "fp8_blocks", "int4")
_ROUTED = ("bf16", "fp8_blocks", "int4")
# Rows and columns.
_QWEN3_8B = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))
_QKV_AND_DOWN = _QWEN3_8B[::3]
_QWEN2_7B = ((4608, 3584), (37888, 3584), (3584, 18944))
# Experts, top-k, hidden and inner. DeepSeek-V3's are one shard of eight.
_QWEN3_30B, _DEEPSEEK = (128, 8, 2048, 768), (256, 8, 7168, 256)
_MIXTRAL, _GPT_OSS_20B = (8, 2, 4096, 14336), (32, 4, 2880, 2880)
_QWEN3_8B_LAYER = (4096, 6144, 12288)  # hidden, qkv and inner


def _grid(
    op: str,
    kind: str,
    formats: Sequence[str],
    sizes: Sequence[tuple[int, ...]],
    tokens: Sequence[int],
) -> Iterator[Key]:
    return (Key(op, f, s, kind, t) for f, s, t in product(formats, sizes, tokens))


CASES = (
    *_grid("linear", "standard", _DENSE, _QWEN3_8B, (1, 16, 64, 256, 4096)),
    *_grid("experts", "standard", _ROUTED, (_QWEN3_30B, _DEEPSEEK), (1, 16, 128, 4096)),
    *_grid("layer", "qwen3", _DENSE, [_QWEN3_8B_LAYER], (1, 8, 16, 32)),
    *_grid("experts", "lora", ["bf16"], [_QWEN3_30B], (1, 16, 128, 4096)),
    *_grid("experts", "lora", _ROUTED[1:], [_QWEN3_30B], (1, 16, 128)),
    *_grid("experts", "gpt-oss", ["mxfp4"], [_GPT_OSS_20B], (1, 16, 128, 4096)),
    *_grid("experts", "mixtral", _ROUTED, [_MIXTRAL], (1, 64, 2048)),
    *_grid("experts", "skewed", _ROUTED, [_QWEN3_30B], (128, 4096)),
    *_grid("linear", "qwen3", ["mxfp4"], _QKV_AND_DOWN, (1, 16, 256, 4096)),
    *_grid("linear", "quantising", _DENSE[1:3], _QKV_AND_DOWN, (1, 16, 256)),
    *_grid("linear", "qwen3", _DENSE, _QKV_AND_DOWN, (32, 128, 1024)),
    *_grid("linear", "qwen2.5", _DENSE, _QWEN2_7B, (1, 128)),
)


def chosen(selections: Sequence[str]) -> list[Key]:
    """The cases that have all the words, between commas, of any selection; with none, all."""
    wanted = [set(selection.split(",")) for selection in selections] or [set()]
    return [key for key in CASES if any(words <= set(str(key).split()) for words in wanted)]
