"""Lists the NVIDIA GPUs that torch will see, without starting CUDA."""

import ctypes
import functools
import os
import re
from typing import NamedTuple

import torch

_DRIVER_NOT_LOADED = 9  # an nvmlReturn_t


class Gpu(NamedTuple):
    name: str
    capability: int  # such as 86
    uuid: str = ""


def visible() -> list[list[Gpu]]:
    """For each of torch's devices, the GPUs that it may be. That list is empty if NVML is silent.

    NVML counts in PCI order. By default CUDA puts the fastest GPU first, by a rule of its own.
    """
    if torch.cuda.is_initialized():
        known = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return [[Gpu(gpu.name, 10 * gpu.major + gpu.minor)] for gpu in known]
    gpus = _installed()
    every = ",".join(map(str, range(1 if gpus is None else len(gpus))))
    devices = []
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", every).split(","):
        candidates = _named_by(entry.strip(), gpus)
        if candidates is None:  # CUDA ignores the rest
            break
        devices.append(candidates)
    return devices


def _named_by(entry: str, gpus: list[Gpu] | None) -> list[Gpu] | None:
    """The GPUs that an entry of CUDA_VISIBLE_DEVICES may mean, or None if it is invalid."""
    number = re.match(r"\+?\d+", entry)
    if gpus is None:
        return [] if number or entry.startswith(("GPU-", "MIG-")) else None
    if number:
        index, in_pci_order = int(number[0]), os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        return None if index >= len(gpus) else [gpus[index]] if in_pci_order else gpus
    if entry.startswith("MIG-"):
        return gpus or None
    matches = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
    return matches if len(matches) == 1 else None


@functools.cache
def _installed() -> list[Gpu] | None:
    """Every GPU, or None if NVML is missing or fails."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    count = ctypes.c_uint()
    if status := nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return [] if status == _DRIVER_NOT_LOADED else None
    handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    name, uuid = ctypes.create_string_buffer(96), ctypes.create_string_buffer(96)
    gpus = []
    for index in range(count.value):
        if (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
            or nvml.nvmlDeviceGetName(handle, name, len(name))
            or nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid))
            or nvml.nvmlDeviceGetCudaComputeCapability(handle, *map(ctypes.byref, (major, minor)))
        ):
            return None
        capability = 10 * major.value + minor.value
        gpus.append(Gpu(name.value.decode(errors="replace"), capability, uuid.value.decode()))
    return gpus
