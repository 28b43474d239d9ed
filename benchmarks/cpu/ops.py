"""The contests of single ops. Each contender is run, and its result checked, before it is timed."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import llm_kernels as K

from .race import Row, race

_ROUNDS = 15
_SILU = ((1, 14336), (32, 14336), (512, 14336), (8, 1536), (300, 4864))  # tokens, width
# tokens, hidden, rank, width
_LORA = (
    *((512, 4096, rank, 4096) for rank in (8, 16, 64)),
    (512, 4096, 16, 14336),
    (2048, 896, 32, 4864),
    (100, 2048, 128, 2048),
    (32, 4096, 16, 4096),
    (1, 4096, 16, 4096),
)


def _contest(name: str, peer: Callable[[], Tensor], ours: Callable[[], Tensor]) -> Row:
    want = peer().clone()
    tolerance = 1e-4 if want.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(ours(), want, rtol=tolerance, atol=tolerance)
    theirs, mine = race([peer, ours], _ROUNDS)
    return name, theirs, mine


def _silu_and_mul(input: Tensor) -> Tensor:
    gate, up = input.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def _silu_contest(dtype: torch.dtype, tokens: int, width: int) -> Row:
    torch.compiler.reset()
    compiled = torch.compile(_silu_and_mul, dynamic=False, fullgraph=True)
    x = torch.randn(tokens, 2 * width).to(dtype)
    return _contest(f"{tokens} x {width}", lambda: compiled(x), lambda: K.silu_and_mul(x))


def silu(dtype: torch.dtype) -> Iterator[Row]:
    """SiLU beside torch.compile, for tokens x width. Both allocate their result."""
    return (_silu_contest(dtype, *shape) for shape in _SILU)


def _lora_contest(dtype: torch.dtype, tokens: int, hidden: int, rank: int, width: int) -> Row:
    x, base = (torch.randn(tokens, size).to(dtype) for size in (hidden, width))
    a = (torch.randn(1, rank, hidden) / hidden**0.5).to(dtype)
    b = (torch.randn(1, width, rank) / rank**0.5).to(dtype)
    down, up, outs = a[0].T, b[0].T, (base.clone(), base.clone())
    adapter, length = torch.tensor([0]), torch.tensor([tokens])

    def ours() -> Tensor:
        K.add_lora(outs[0], x, a, b, adapter, seq_lens=length)
        return outs[0]

    name = f"{tokens} x {hidden} x {rank} x {width}"
    return _contest(name, lambda: outs[1].addmm_(x @ down, up), ours)


def lora(dtype: torch.dtype) -> Iterator[Row]:
    """LoRA with one adapter beside torch's mm and addmm_, for tokens x in x rank x out."""
    return (_lora_contest(dtype, *shape) for shape in _LORA)
