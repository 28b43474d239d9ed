"""The record by which a backend makes itself known."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

SPEC_VERSION = 1
"""Rises whenever a schema or its meaning changes. A backend loads only if it has the same one."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    """What a backend publishes under the entry-point group `llm_kernels.backends`.

    Attributes:
        name: That of its entry point, by which `LLM_KERNELS_BACKEND` chooses it.
        device_type: The type of torch device that it serves, such as "cuda".
        spec_version: The `SPEC_VERSION` that it was written for, as a literal.
        probe: Returns None if it is usable, else why not and what to do. Starts no device.
        load: Registers its implementations with torch's dispatcher. Starts no device.
        fp8_dtype: Returns a device's fp8 format. Left out, that is `torch.float8_e4m3fn`.
        describe: Returns one line on the build, such as the architectures that it has code for.
    """

    name: str
    device_type: str
    spec_version: int
    probe: Callable[[], str | None]
    load: Callable[[], None]
    fp8_dtype: Callable[[torch.device], torch.dtype] | None = None
    describe: Callable[[], str] | None = None
