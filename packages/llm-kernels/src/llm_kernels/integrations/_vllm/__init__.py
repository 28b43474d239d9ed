"""Routes vLLM's calls to our ops. Every change is prepared before the first one is made."""

from importlib import import_module

from ..._backends import SERVING, explain
from . import ascend, functions, layers, lora, model
from .routing import LOG, Change, Mismatch


def install() -> None:
    try:
        changes = _prepare()
    except (Mismatch, ImportError, AttributeError) as error:
        LOG.warning("llm-kernels leaves vLLM unchanged: %s", error)
        return
    for change in changes:
        change.apply()
    if changes:
        LOG.warning("llm-kernels is loaded, and will say what it serves")


def _prepare() -> list[Change]:
    platform = import_module("vllm.platforms").current_platform
    device_type = platform.device_type
    if device_type not in SERVING:
        raise Mismatch(f"no backend serves its device, {device_type!r}.\n{explain(device_type)}")
    wrapper = platform.get_punica_wrapper()
    if wrapper.startswith(__name__):
        return []  # vLLM may load a plugin twice
    if import_module("vllm.envs").VLLM_BATCH_INVARIANT:
        raise Mismatch("VLLM_BATCH_INVARIANT is set, and our results may depend on the batch")
    if wrapper == ascend.WRAPPER:
        return [ascend.change(type(platform))]  # vllm-ascend calls none of the functions
    # An outside platform runs forwards of its own, and registers its layers later, by these names.
    own = () if platform.is_out_of_tree() else (*layers.changes(), *model.changes())
    return [*own, *functions.changes(), lora.change(type(platform))]
