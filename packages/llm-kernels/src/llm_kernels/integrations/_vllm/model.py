"""Takes the layers that we serve from each model, once its weights are loaded, and says which."""

from collections import Counter
from collections.abc import Iterator
from functools import wraps
from importlib import import_module
from typing import Any

from torch import device, nn

from ... import __version__, _settings
from ..._backends import serving
from .._routing import Unserved
from . import fusions, layers, parts
from .routing import LOG, Change, report_left

_RELEASES = ("0.35.", "0.36.")  # whose classes the parts reach into
_CACHE_KEY = "LLM_KERNELS_IN_VLLM"
_CHECKPOINT_LOADERS = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("pt", "npcache", "mistral", "dummy"),
}

_served: list[str] = []  # by each model of this process


def changes() -> Iterator[Change]:
    try:
        loader: Any = import_module("vllm.model_executor.model_loader.base_loader")
        theirs = loader.process_weights_after_loading
        current_config = import_module("vllm.config").get_current_vllm_config_or_none
    except (ImportError, AttributeError) as error:
        report_left("linear layers, experts, attention and sampling", str(error))
        return

    @wraps(theirs)
    def process(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if config := current_config():
            adopt(model, config)
        theirs(model, *args, **kwargs)

    def apply() -> None:
        loader.process_weights_after_loading = process
        import_module("vllm.envs").environment_variables[_CACHE_KEY] = _cache_key

    yield Change("models", apply)


def _cache_key() -> str:
    """vLLM keys its compiled graphs by its variables, and would not see that the layers changed."""
    return repr((__version__, _settings.CHECK, sorted(parts.ON), _served))


def adopt(model: nn.Module, config: Any) -> None:
    fusions.note(config)
    served: Counter[str] = Counter()
    if obstacle := _obstacle(model):
        report_left("linear layers, experts, attention and sampling", obstacle)
    else:
        served.update(_adopt_parts(model, config))
    served.update(layers.running(model))
    if served:
        _served.append(", ".join(f"{name} x {count}" for name, count in served.items()))
        LOG.warning("llm-kernels serves %s", _served[-1])


def _obstacle(model: nn.Module) -> str | None:
    version = import_module("vllm").__version__
    if not version.startswith(_RELEASES):
        return f"it is {version}, and they are written for {'0 and '.join(_RELEASES)}0"
    if not is_hopper():
        return "ours have been measured against its own only on Hopper"
    device_type = import_module("vllm.platforms").current_platform.device_type
    for weight in model.parameters():
        is_away = weight.device.type == "cpu" != device_type and weight.dim() > 1
        if is_away or getattr(weight, "_vllm_is_uva_offloaded", False):
            return "weights are offloaded"
    return None


def is_hopper() -> bool:
    platform = import_module("vllm.platforms").current_platform
    backend = serving(device("cuda")) if platform.is_cuda() else None
    return backend is not None and backend.name == "cuda" and platform.is_device_capability(90)


def _fixed_layouts(modules: list[nn.Module], config: Any) -> str | None:
    """Why weights must keep the layouts of vLLM's kernels, if they must."""
    if any(type(each).__module__.startswith("vllm.models.") for each in modules):
        return "the model has kernels of its own that read their weights"
    is_processed = import_module("vllm.model_executor.utils").is_weights_pre_processed()
    if is_processed or config.load_config.load_format not in _CHECKPOINT_LOADERS:
        return f"load_format={config.load_config.load_format} may bring vLLM's own layouts"
    # With these, weights come from or go to another process as they lie. 0.35 lacks the second.
    settings = "weight_transfer_config", "model_share_config"
    return next((f"{name} is set" for name in settings if getattr(config, name, None)), None)


def _adopt_parts(model: nn.Module, config: Any) -> Iterator[str]:
    from . import attention, experts, linear, qwen3, sampling  # These import most of vLLM.

    modules = list(model.modules())
    fixed = _fixed_layouts(modules, config)
    for layer in modules:
        try:
            if linear.is_linear(layer):
                kind = "linear layers"
                yield f"{linear.adopt(layer, config, fixed)} {kind}"
            elif linear.is_head(layer, model):
                kind = "output heads"
                yield f"{linear.adopt(layer, config, fixed)} {kind}"
            elif experts.is_experts(layer):
                kind = "experts"
                if label := experts.adopt(layer, config, fixed):
                    yield f"{label} {kind}"
            elif attention.is_attention(layer):
                kind = "attention layers"
                attention.adopt(layer, config)
                yield kind
        except Unserved as reason:
            report_left(kind, str(reason))
    if not fixed:
        yield from ("gates inside products" for each in modules if linear.fuse_gate(each, config))
        for layer in modules:
            yield from qwen3.fuse(layer, config)
    if "sampling" in parts.ON:
        sampling.follow_samplers()
