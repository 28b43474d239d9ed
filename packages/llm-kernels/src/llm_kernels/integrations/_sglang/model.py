"""Takes the parts that we serve from a model that has loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from ..._backends import explain, serving
from .._routing import Unserved, leave_if
from . import attention, experts, layers, lora, sampling
from .routing import LOG, report_left

_resolved = import_module("sglang.srt.arg_groups.model_override_base").resolved_view
_context = import_module("sglang.srt.runtime_context")


def adopt(runner: Any) -> None:
    try:
        _check_device(torch.device(runner.device))
        _check_settings(_resolved(runner.server_args))
    except Unserved as reason:
        LOG.warning("llm-kernels leaves SGLang unchanged: %s", reason)
        return
    report_left("linear layers, routing and the cache write", "the plugin has no part for them")
    for layer in runner.model.modules():
        with _leaving(f"{type(layer).__name__} layers"):
            layers.adopt(layer)
    if manager := getattr(runner, "lora_manager", None):
        with _leaving("LoRA"):
            lora.adopt(manager, runner.use_mla_backend)
    if not is_hopper():
        report_left("attention, experts and sampling", "ours are tuned only for Hopper")
        return
    with _leaving("attention"):
        attention.adopt(runner)
    for layer in filter(experts.is_experts, runner.model.modules()):
        with _leaving("experts"):
            experts.adopt(layer, runner.server_args)
    with _leaving("sampling"):
        sampling.adopt(runner.sampler, runner.server_args)


@contextmanager
def _leaving(what: str) -> Iterator[None]:
    try:
        yield
    except Unserved as reason:
        report_left(what, str(reason))


def is_nvidia() -> bool:
    return bool(import_module("sglang.srt.utils").is_cuda())


def is_hopper() -> bool:
    return torch.cuda.get_device_capability() == (9, 0)


def _check_device(device: torch.device) -> None:
    if not is_nvidia():
        raise Unserved("the plugin stands in only for its kernels for NVIDIA GPUs")
    if serving(device) is None:
        raise Unserved(f"no backend serves its device.\n{explain(device)}")


def _check_settings(settings: Any) -> None:
    parallel = _context.get_parallel()
    is_traced = settings.cuda_graph_config.prefill.backend == "tc_piecewise"
    obstacles = {
        "it compiles the model": settings.enable_torch_compile or is_traced,
        "deterministic inference is on": settings.enable_deterministic_inference,
        "tokens are drafted": settings.speculative_algorithm,
        "attention is data parallel": parallel.attn_dp_size > 1,
        "contexts are split between ranks": parallel.attn_cp_size > 1 or settings.dcp_size > 1,
        "two batches overlap": settings.enable_two_batch_overlap,
        "its megakernel is on": settings.enable_nvidia_megakernel,
        "weights are offloaded": (
            settings.cpu_offload_gb > 0
            or settings.offload_group_size > 0
            or settings.enable_paged_experts
        ),
    }
    leave_if(obstacles)
