"""Host time of an eager call through compat.vllm, beside vLLM's op with no wrapper around it."""

from collections.abc import Iterator

import torch

from llm_kernels.compat import vllm as ops

from .timing import Call, on_host
from .workloads import awq, fp8, lora, moe, rotary


def host_times() -> dict[str, dict[str, float]]:
    return {name: on_host(ours=ours, vllm=vllm) for name, ours, vllm in _calls()}


def _calls() -> Iterator[tuple[str, Call, Call]]:
    rope = rotary.Rotary(*rotary.Rotary.shapes[0])
    yield rope.name, lambda: ops.rotary_embedding(*rope.arguments), rope.vllm

    static = fp8.Static(1, 4096)
    yield (
        static.name,
        lambda: ops.scaled_fp8_quant(static.x, static.scale, output=static.out),
        static.vllm,
    )

    topk = moe.TopkSoftmax(1, 256, 8)
    yield (
        topk.name,
        lambda: ops.topk_softmax(topk.weights, topk.ids, topk.rows, topk.logits, True),
        topk.vllm,
    )

    align = moe.Align(1, 256, 8, 16)
    yield (
        align.name,
        lambda: ops.moe_align_block_size(align.ids, 256, 16, *align.outputs),
        align.vllm,
    )

    total = moe.Sum(1, 8, 7168)
    yield total.name, lambda: ops.moe_sum(total.x, total.out), total.vllm

    weights = awq.Awq(1536, 256, 128)
    yield (
        weights.name,
        lambda: ops.awq_dequantize(*weights.inputs, 0, 0, 0),
        lambda: torch.ops._C.awq_dequantize(*weights.inputs, 0, 0, 0),
    )

    down = lora.Shrink(*lora.Shrink.shapes[0])
    yield down.name, lambda: ops.bgmv_shrink(down.x, down.a, down.y, down.indices), down.vllm

    up = lora.Expand(*lora.Expand.shapes[0])
    yield up.name, lambda: ops.bgmv_expand(up.y, up.b, up.out, up.indices), up.vllm
