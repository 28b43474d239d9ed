"""Routes vLLM's calls to our ops. Every change is prepared before the first one is made."""

import logging
from importlib import import_module

from ..._backends import SERVING, explain
from . import functions, layers, lora
from .routing import Change, Mismatch

# A child of vLLM's logger. Plugins may load before that is set up, when only warnings show.
_LOG = logging.getLogger("vllm.llm_kernels")


def install() -> None:
    try:
        changes = _prepare()
    except (Mismatch, ImportError, AttributeError) as error:
        _LOG.warning("llm-kernels leaves vLLM unchanged: %s", error)
        return
    for change in changes:
        change.apply()
    if changes:
        _LOG.warning("llm-kernels serves %s", ", ".join(change.name for change in changes))


def _prepare() -> list[Change]:
    platform = import_module("vllm.platforms").current_platform
    device_type = platform.device_type
    if device_type not in SERVING:
        raise Mismatch(f"no backend serves its device, {device_type!r}.\n{explain(device_type)}")
    if lora.is_ours(platform):
        return []  # vLLM may load a plugin twice
    if import_module("vllm.envs").VLLM_BATCH_INVARIANT:
        raise Mismatch("VLLM_BATCH_INVARIANT is set, and our results may depend on the batch")
    return [*layers.changes(), *functions.changes(), lora.change(type(platform))]
