"""Stands in for `flash_attn`, for inference.

Positional arguments are FlashAttention 2's. The keywords of FlashAttention 3, and of vLLM's and
SGLang's builds, work too. One that only tunes a launch has no effect, and one that we lack raises
`NotImplementedError`.

>>> from llm_kernels.compat.flash_attn import flash_attn_varlen_func
>>> q, v = torch.zeros(3, 1, 1), torch.tensor([2.0, 4.0, 7.0]).view(3, 1, 1)
>>> starts = torch.tensor([0, 2, 3], dtype=torch.int32)
>>> flash_attn_varlen_func(q, q, v, starts, starts, 2, 2, causal=True).flatten()
tensor([2., 3., 7.])
"""

from ._flash_kvcache import flash_attn_with_kvcache
from ._flash_varlen import flash_attn_varlen_func

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache"]
