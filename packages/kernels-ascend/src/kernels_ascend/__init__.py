"""The Ascend NPU backend of llm-kernels."""

import importlib

from kernels_common import Backend

from ._probe import describe, probe

__all__ = ["backend"]


def _load() -> None:
    # torch imports it by itself, unless TORCH_DEVICE_BACKEND_AUTOLOAD=0.
    importlib.import_module("torch_npu")
    from ._registration import register  # imports triton

    register()


backend = Backend(
    name="ascend", device_type="npu", spec_version=1, probe=probe, load=_load, describe=describe
)
