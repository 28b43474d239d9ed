"""Each op's examples at the shapes of real models, on tensors that have no memory."""

import sys

import torch
from ascend_host import record

from kernels_ascend._launch import Kernel
from kernels_ascend._registration import _LAUNCHERS, run
from kernels_common import ALL_OPS
from kernels_common._examples import Data

BF16, FP32, INT32 = torch.bfloat16, torch.float32, torch.int32
FLOATS = torch.float16, BF16, FP32
ON_THE_CUBE = {"_sgmv", "_attend"}

# Beside each op's own models, the sizes that select its other tiles.
_RANKS = [dict(rank=rank) for rank in (64, 320)]
OTHER_TILES = {
    "bgmv_expand": _RANKS,
    "sgmv_expand": _RANKS,
    "fp8_quant_static": [dict(blocks=4096), dict(blocks=32), dict(hidden=128, blocks=128)],
    "paged_attention": [dict(page_size=128), dict(quantised=True)],
    "per_group_fp8_quant": [dict(group_size=7168)],
    "rms_norm": [dict(heads=32, hidden=128)],
    "rotary_embedding": [dict(cache_type=FP32)],
    "topk_softmax": [dict(experts=512, k=10), dict(experts=4096, k=4096)],
    "write_kv_cache": [dict(quantised=True)],
}


class Shapes(Data):
    def __post_init__(self):
        self._generator = None  # the meta device has none


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def calls(tokens, dtype, names=_LAUNCHERS):
    data = Shapes(torch.device("meta"), dtype=dtype)
    for name in names:
        for model in ALL_OPS[name].examples.models.values():
            for changes in ({}, *OTHER_TILES.get(name, ())):
                yield name, *ALL_OPS[name].example(data, tokens, **model | changes).values()


def gated_calls():
    """Those whose kernels the compiler and the front ends must take."""
    for dtype in FLOATS:
        types = [str(dtype).removeprefix("torch.")]
        names = [n for n, f in _LAUNCHERS.items() if not record.is_spared(f.__module__, types)]
        yield from calls(512, dtype, names)


def launch(some_calls):
    for call in some_calls:
        run(*call)


def kernel_names():
    modules = [module for name, module in sys.modules.items() if name.startswith("kernels_ascend")]
    return {name for m in modules for name, value in vars(m).items() if isinstance(value, Kernel)}


def assert_no_recompiles(keys):
    """`keys(calls)` has Triton's cache keys, which may single out 1, 16s and sizes past int32."""
    warm = set(keys(calls(1, BF16)))
    for tokens in (2, 16, 17, 255, 4096, 70_001):
        assert set(keys(calls(tokens, BF16))) == warm, tokens
    assert set(keys(calls(2**31 - 1, BF16, ["add_lora", "bgmv_shrink"]))) <= warm  # their limit
    assert set(keys(calls(2**31 + 1, BF16, ["silu_and_mul"]))) <= warm
