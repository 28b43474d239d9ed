"""Routes SGLang's calls to our ops.

SGLang's registries of backends are not used: it branches on their names in many places, and a new
name would have to be chosen before the model shows whether we can serve it. So SGLang builds what
it always does, and our ops then go in front of its kernels.
"""

from importlib import import_module
from typing import Any

from .routing import LOG

# The parts reach into SGLang's classes, which change in every release.
RELEASES = ("0.5.23", "1.0.1")
# By its end the model is loaded, and no graph has been captured.
_READY = "sglang.srt.managers.scheduler.Scheduler.init_all_attention_backends"


def install() -> None:
    version = import_module("sglang").__version__
    if version.partition(".post")[0].partition("+")[0] not in RELEASES:
        reason = f"it is {version}, and the plugin is written for {' and '.join(RELEASES)}"
        LOG.warning("llm-kernels leaves SGLang unchanged: %s", reason)
        return
    hooks = import_module("sglang.srt.plugins.hook_registry")
    hooks.HookRegistry.register(_READY, _adopt, hooks.HookType.AFTER)


def _adopt(result: None, scheduler: Any) -> None:
    from .model import adopt  # It imports SGLang's layers, which only this process needs.

    adopt(scheduler.tp_worker.model_runner)
