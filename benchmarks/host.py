"""Host time of an eager call through compat.vllm, beside vLLM's op with no wrapper around it."""

from collections.abc import Iterator
from typing import Any

import torch

from llm_kernels.compat import vllm as ops

from .timing import Call, on_host
from .workloads import fp8, lora, moe, rotary
from .workloads.awq import Awq


def host_times() -> dict[str, dict[str, float]]:
    return {name: on_host(ours=ours, vllm=vllm) for name, ours, vllm in _calls()}


def _calls() -> Iterator[tuple[str, Call, Call]]:
    rope = rotary.Rotary(rotary.Rotary.shapes[0])
    yield rope.name, lambda: ops.rotary_embedding(*rope.arguments), rope.vllm
    static = fp8.Static((1, 4096))
    x, scale, out = static.input, static.scale, static.out
    yield static.name, lambda: ops.scaled_fp8_quant(x, scale, output=out), static.vllm
    topk = moe.TopkSoftmax((1, 256, 8))
    routed = topk.weights, topk.ids, topk.rows, topk.logits
    yield topk.name, lambda: ops.topk_softmax(*routed, True), topk.vllm_softmax
    align = moe.Align((1, 256, 8, 16))
    lists: tuple[Any, ...] = align.topk_ids, 256, 16, *align.lists
    theirs = torch.ops._moe_C.moe_align_block_size
    yield align.name, lambda: ops.moe_align_block_size(*lists), lambda: theirs(*lists, None)
    total = moe.Sum((1, 8, 7168))
    yield total.name, lambda: ops.moe_sum(total.input, total.out), total.vllm
    awq = Awq((12, 256, 128))
    yield (
        awq.name,
        lambda: ops.awq_dequantize(awq.qweight, awq.scales, awq.zeros, 0, 0, 0),
        awq.vllm,
    )
    a, b = lora.Shrink(lora.Shrink.shapes[0]), lora.Expand(lora.Expand.shapes[0])
    yield a.name, lambda: ops.bgmv_shrink(a.input, a.weights, a.out, a.indices), a.vllm
    yield b.name, lambda: ops.bgmv_expand(b.input, b.weights, b.out, b.indices), b.vllm
