"""The devices that the command can run on."""

import platform

import torch

from .._backends import SERVING, explain, serving
from .._settings import PROBLEMS

DEVICE_HELP = "such as cpu or cuda:1 (default: an accelerator, if any)"


def choose_device(name: str | None) -> torch.device:
    if PROBLEMS:
        raise RuntimeError("\n".join(map(str, PROBLEMS)))
    accelerators = (device_type for device_type in SERVING if device_type != "cpu")
    device = torch.device(name or next(accelerators, "cpu"))
    if not serving(device):
        raise RuntimeError(f"no backend serves {device}.\n{explain(device)}")
    if device.index is not None:
        torch.get_device_module(device).set_device(device)
    return device


def name_of(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    get_name = getattr(torch.get_device_module(device), "get_device_name", str)
    return str(get_name(device))
