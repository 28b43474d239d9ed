"""Lists the AMD GPUs that torch will see, from the kernel driver's files, without starting HIP."""

import os
from pathlib import Path
from typing import NamedTuple

_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_RENDER_NODES = Path("/dev/dri")


class _Gpu(NamedTuple):
    target: str | None
    uuid: str


def visible_targets() -> list[str | None]:
    """The target, such as gfx942, of each of torch's devices. None stands for an unknown one."""
    if not _NODES.is_dir():  # as under WSL
        return [None]
    # HIP chooses among the GPUs that ROCr has left.
    gpus = _chosen(_installed(), os.environ.get("ROCR_VISIBLE_DEVICES"))
    for_hip = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    return [gpu.target for gpu in _chosen(gpus, for_hip)]


def _chosen(gpus: list[_Gpu], entries: str | None) -> list[_Gpu]:
    """Those that a list of indices and UUIDs names, up to its first invalid entry."""
    if entries is None:
        return gpus
    indices = []
    for entry in map(str.strip, entries.upper().split(",")):
        matches = [
            index
            for index, gpu in enumerate(gpus)
            if entry == str(index) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
        ]
        if not matches:
            break
        indices.append(matches[0])
    return [gpus[index] for index in dict.fromkeys(indices)]


def _installed() -> list[_Gpu]:
    folders = sorted(_NODES.iterdir(), key=lambda folder: int(folder.name))
    nodes = enumerate(filter(None, map(_properties, folders)))
    return [
        _Gpu(_target(number, node), f"GPU-{node.get('unique_id', 0):016X}")
        for number, node in nodes
        if node["simd_count"]  # the others are processors
    ]


def _properties(folder: Path) -> dict[str, int] | None:
    """None for a GPU that this process may not use, as in a container that was given another."""
    try:
        words = (folder / "properties").read_text().split()
    except OSError:
        return None
    node = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    render_node = _RENDER_NODES / f"renderD{node['drm_render_minor']}"
    return node if not node["simd_count"] or os.access(render_node, os.R_OK | os.W_OK) else None


def _target(number: int, node: dict[str, int]) -> str | None:
    """With an override, a GPU runs the code of a close relative."""
    name = "HSA_OVERRIDE_GFX_VERSION"
    if override := os.environ.get(f"{name}_{number}") or os.environ.get(name):
        parts = override.split(".")
        if len(parts) != 3 or not all(map(str.isdecimal, parts)):
            return None  # ROCr reports it
        major, minor, stepping = map(int, parts)
    elif version := node.get("gfx_target_version"):
        major, minor, stepping = version // 10000, version // 100 % 100, version % 100
    else:
        return None
    return f"gfx{major}{minor:x}{stepping:x}"
