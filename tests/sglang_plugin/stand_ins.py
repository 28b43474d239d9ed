"""Lets the official SGLang, which is built for CUDA, run on a CPU. Import this before it.

Its Triton kernels run in Triton's interpreter. Its compiled kernels are absent, and a call that
reaches one fails.
"""

import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch

MODELS = ("llama", "qwen3", "qwen3_moe", "gemma2")

_folder = Path(find_spec("sglang").origin).parent / "srt" / "models"
_others = (each.name for each in pkgutil.iter_modules([str(_folder)]) if each.name not in MODELS)
os.environ.update(
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_DISABLED_MODEL_ARCHS=",".join(_others),  # or it imports hundreds
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    TRITON_INTERPRET="1",
    TORCHDYNAMO_DISABLE="1",
)


class _Absent(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name} needs a GPU")

        return kernel


for _name in ("sgl_kernel", "sgl_kernel.flash_attn", "sgl_fa3"):
    sys.modules[_name] = _Absent(_name)
    sys.modules[_name].__spec__ = ModuleSpec(_name, None)

# torchvision's library does not load beside a CPU build of torch, and its import needs these.
_torchvision = torch.library.Library("torchvision", "FRAGMENT")
if not torch.version.cuda:
    for _name in ("nms", "qnms"):
        _torchvision.define(f"{_name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def _unpinned(factory):
    return lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs)


def drop_pinning(patch):
    """Only a build of torch with an accelerator has pinned memory."""
    for name in ("arange", "empty", "full", "tensor", "zeros"):
        patch.setattr(torch, name, _unpinned(getattr(torch, name)))
    patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)


def pose_as_hopper(patch):
    """The plugin takes the CPU for a Hopper, and SGLang makes the choices that it would on one."""
    from sglang.kernels.ops.lora.dense import lora_tuning_config
    from sglang.srt.layers.attention import attention_registry, flashattention_backend
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod as Experts

    from llm_kernels.integrations._sglang import model

    patch.setattr(model, "is_nvidia", lambda: True)
    patch.setattr(model, "is_hopper", lambda: True)
    patch.setattr(flashattention_backend, "get_device_capability", lambda *_: (9, 0), raising=False)
    patch.setattr(lora_tuning_config, "get_device_name", lambda: "cpu")
    flash = flashattention_backend.FlashAttentionBackend
    for default in ("intel_amx", "torch_native"):  # on x86, and on Arm
        patch.setitem(attention_registry.ATTENTION_BACKENDS, default, flash)
    patch.setattr(Experts, "forward", Experts.forward_cuda)
