"""The ops under test, each with its shapes and contenders."""

from . import activation, attention, awq, fp8, kv_cache, lora, moe, norm, rotary, sample
from .base import Workload

__all__ = ["WORKLOADS", "Workload"]

WORKLOADS: dict[str, type[Workload]] = {
    workload.name: workload
    for workload in (
        lora.Shrink,
        lora.Expand,
        lora.AddLora,
        moe.Align,
        rotary.Rotary,
        fp8.PerTensor,
        moe.TopkSoftmax,
        fp8.PerToken,
        moe.Sum,
        fp8.Static,
        awq.Awq,
        norm.Norm,
        norm.AddNorm,
        activation.Silu,
        activation.Gelu,
        activation.PerGroup,
        moe.Sigmoid,
        moe.Grouped,
        norm.AddNormFp8,
        activation.SiluFp8,
        moe.Route,
        attention.Attention,
        kv_cache.NormRotaryCache,
        sample.Sample,
    )
}
