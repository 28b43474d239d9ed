"""The record by which a backend makes itself known."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

SPEC_VERSION = 1
"""Rises whenever a schema or its meaning changes. A backend loads only if it has the same one."""

# A released backend would ignore a new argument of one of these, and misread a new dtype. So they
# never change, and a new option is a new op.
SPEC_OPS = """
    silu_and_mul gelu_and_mul awq_dequantize fp8_quant_static fp8_quant_per_tensor
    fp8_quant_per_token per_group_fp8_quant moe_align_block_size moe_sum rms_norm fused_add_rms_norm
    topk_softmax topk_sigmoid grouped_topk fused_add_rms_norm_fp8_quant silu_and_mul_fp8_quant
    moe_route bgmv_shrink sgmv_shrink bgmv_expand sgmv_expand add_lora rotary_embedding
""".split()  # noqa: SIM905

# The `fp8_dtype` of each loaded backend that has one, by its type of device.
FP8_FORMATS: dict[str, Callable[[torch.device], torch.dtype]] = {}


class SettingError(ValueError):
    """From a backend's probe or load, fails the import: an environment variable has a bad value."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    """What a backend publishes under the entry-point group `llm_kernels.backends`.

    Attributes:
        name: That of its entry point, by which `LLM_KERNELS_BACKEND` chooses it.
        device_type: The type of torch device that it serves, such as "cuda".
        spec_version: The `SPEC_VERSION` that it was written for, as a literal.
        probe: Returns None if it is usable, else why not and what to do. Starts no device.
        load: Registers a kernel for each op that it has. Starts no device.
        fp8_dtype: Returns a device's fp8 format. Left out, that is `torch.float8_e4m3fn`.
        describe: Returns one line on the build, such as the architectures that it has code for.
        unserved: Returns why not, by index, for each device that it cannot serve although it serves
            others. Starts no device.
    """

    name: str
    device_type: str
    spec_version: int
    probe: Callable[[], str | None]
    load: Callable[[], None]
    fp8_dtype: Callable[[torch.device], torch.dtype] | None = None
    describe: Callable[[], str] | None = None
    unserved: Callable[[], dict[int, str]] | None = None
