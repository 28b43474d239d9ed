"""Compares the ops that promise vLLM's bits with vLLM's own kernels, on 16M elements a mode."""

from collections.abc import Iterator

import torch
from torch import Tensor, float32

import llm_kernels as K
from kernels_common._examples import Data

from .workloads.awq import Awq

_SIDE, _GPU = 4096, torch.device("cuda")

Pair = tuple[str, tuple[Tensor, ...], tuple[Tensor, ...]]


def differing_bytes() -> dict[str, int]:
    return {
        mode: sum(
            int((a.view(torch.uint8) != b.view(torch.uint8)).sum())
            for a, b in zip(ours, theirs, strict=True)
        )
        for mode, ours, theirs in _pairs()
    }


def _pairs() -> Iterator[Pair]:
    normal = Data(_GPU).normal
    for dtype in (torch.bfloat16, torch.float16, float32):
        # Rows span many magnitudes, down to those that meet the floor of the per-token scale.
        sizes = torch.logspace(-5, 2, _SIDE, device="cuda")[:, None]
        x = (normal(_SIDE, _SIDE, dtype=float32) * sizes).to(dtype)
        x[0], x[1, :2] = 0, -0.0
        yield from _fp8(str(dtype).removeprefix("torch."), x)
    yield from _fp8("zeros", torch.zeros(4, 256, device="cuda"))
    for special in ("nan", "inf", "-inf"):
        x = normal(4, 256)
        x[1, 5] = float(special)
        yield from _fp8(special, x)
    for powers in (False, True):
        yield _per_group(normal(_SIDE, _SIDE), powers)
    awq = Awq((_SIDE // 128, _SIDE, 128))
    awq.vllm()
    yield "awq float16", (K.awq_dequantize(awq.qweight, awq.scales, awq.zeros),), (awq.out,)


def _per_group(x: Tensor, powers: bool) -> Pair:
    codes = Data(_GPU).output(*x.shape, dtype=torch.float8_e4m3fn)
    scales = Data(_GPU).output(len(x), x.size(1) // 128, dtype=float32)
    torch.ops._C.per_token_group_fp8_quant(
        x, codes, scales, 128, 1e-10, -448, 448, powers, False, False
    )
    ours = K.per_group_fp8_quant(x, power_of_two_scales=powers)
    return f"fp8 per-group{' power-of-two' * powers}", ours, (codes, scales)


def _fp8(data: str, x: Tensor) -> Iterator[Pair]:
    vllm, codes = torch.ops._C, Data(_GPU).output(*x.shape, dtype=torch.float8_e4m3fn)
    for mode, blocks in (("static", (1,)), ("block-static", (len(x) // 2, x.size(1) // 128))):
        scale = torch.rand(blocks, device="cuda") / 8 + 0.01
        vllm.static_scaled_fp8_quant(codes, x, scale, None)
        yield f"fp8 {mode} {data}", K.scaled_fp8_quant(x, scale), (codes, scale)

    scale = torch.zeros(1, device="cuda")
    vllm.dynamic_scaled_fp8_quant(codes, x, scale)
    yield f"fp8 per-tensor {data}", K.scaled_fp8_quant(x), (codes, scale)

    scale = Data(_GPU).output(len(x), 1, dtype=float32)
    for mode, bound in (("per-token", None), ("bounded", torch.full((1,), 2.5, device="cuda"))):
        vllm.dynamic_per_token_scaled_fp8_quant(codes, x, scale, bound)
        ours = K.scaled_fp8_quant(x, per_token=True, scale_ub=bound)
        yield f"fp8 {mode} {data}", ours, (codes, scale)
