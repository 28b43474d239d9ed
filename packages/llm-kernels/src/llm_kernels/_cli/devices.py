"""The devices that the command can run on."""

import platform

import torch

from .._backends import SERVING


def served_types() -> list[str]:
    """The device types that have a backend, accelerators first."""
    return sorted(SERVING, key=lambda device_type: device_type == "cpu")


def name_of(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    get_name = getattr(torch.get_device_module(device), "get_device_name", str)
    return str(get_name(device))
