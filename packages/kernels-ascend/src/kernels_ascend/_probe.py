"""Says what a machine lacks. It only looks at files, so it imports no vendor code."""

import os
import re
import shutil
from importlib import metadata, util
from pathlib import Path

import torch

_DEVICE_NODES = Path("/dev")
_PCI_DEVICES = Path("/sys/bus/pci/devices")

# PCI identifiers, as sysfs spells them.
_HUAWEI, _ACCELERATOR_CLASS = "0x19e5", "0x12"
_SUPPORTED = {"0xd802": "910B (Atlas A2)", "0xd803": "910C (Atlas A3)"}
_OLDER = {"0xd100": "310", "0xd500": "310P", "0xd801": "910A"}
_CHIPS = f"Ascend {' and '.join(_SUPPORTED.values())}"

_INSTALL = (
    "pip install --extra-index-url https://mirrors.huaweicloud.com/ascend/repos/pypi "
    "triton-ascend==VERSION, where VERSION is 3.2.2 or 3.6.0 for CANN 9 (with vllm-ascend, the one "
    "that it pins), or 3.2.0 for CANN 8.5"
)


def probe() -> str | None:
    problems = (_torch_npu_problem(), _cann_problem(), _triton_problem(), _device_problem())
    return ". Also, ".join(filter(None, problems)) or None


def describe() -> str:
    return f"Triton kernels for {_CHIPS}; triton-ascend {_triton_version() or 'is missing'}"


def _torch_npu_problem() -> str | None:
    if util.find_spec("torch_npu"):
        return None
    return (
        "torch_npu is not installed; once CANN is, install the torch-npu release that matches torch"
    )


def _cann_problem() -> str | None:
    """triton-ascend finds CANN's headers by this variable, and a compiler on PATH or in itself."""
    home = os.environ.get("ASCEND_HOME_PATH")
    if not (home and Path(home).is_dir()):
        return (
            "CANN was not found (ASCEND_HOME_PATH names no folder); "
            "install the CANN toolkit and source its set_env.sh"
        )
    backend = _triton_backend()
    if not (shutil.which("bishengir-compile") or (backend and (backend / "bishengir").is_dir())):
        return (
            "CANN's bishengir-compile is not on PATH; "
            f"source set_env.sh, or upgrade the CANN in {home}"
        )
    return None


def _cann_version() -> str:
    """Empty if CANN does not say."""
    if home := os.environ.get("ASCEND_HOME_PATH"):
        for record in Path(home).glob("*-linux/ascend_*_install.info"):
            if found := re.search(r"^version=(\S+)", _text(record), re.MULTILINE):
                return found[1]
    return ""


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _triton_version() -> str | None:
    try:
        return metadata.version("triton-ascend")
    except metadata.PackageNotFoundError:
        return None


def _triton_backend() -> Path | None:
    """The folder that triton-ascend adds to the `triton` that would be imported."""
    spec = util.find_spec("triton")
    folder = Path(spec.origin).with_name("backends") / "ascend" if spec and spec.origin else None
    return folder if folder and folder.is_dir() else None


def _triton_problem() -> str | None:
    """Before its first launch, triton-ascend compiles C++ against CANN's and torch's headers."""
    version, backend = _triton_version(), _triton_backend()
    if not version:
        return f"triton-ascend is not installed; run: {_INSTALL}"
    if not backend:
        return (
            "`import triton` does not give triton-ascend; "
            f"run: pip uninstall triton triton-ascend, then {_INSTALL}"
        )
    if _release(version) < (3, 2, 1) and _release(cann := _cann_version()) >= (9,):
        return f"triton-ascend {version} does not build against CANN {cann}; run: {_INSTALL}"
    standards = set(re.findall(r"c\+\+(\d\d)\b", _text(backend / "utils.py")))
    if standards == {"17"} and _release(torch.__version__) >= (2, 14):
        return (
            f"triton-ascend {version} compiles as C++17, and the headers of torch "
            f"{torch.__version__} need C++20; install torch and torch-npu 2.10 to 2.13"
        )
    return None


def _device_problem() -> str | None:
    if not any(_DEVICE_NODES.glob("davinci[0-9]*")):
        return (
            "no Ascend NPU is visible (there is no /dev/davinciN); "
            "check the driver with npu-smi info, and pass the device to a container"
        )
    # A sandbox may hide the PCI bus, so finding no chip there is no reason to refuse.
    chips = _chips_on_the_bus()
    if chips and chips.isdisjoint(_SUPPORTED):
        names = ", ".join(_OLDER.get(chip, f"with PCI id {chip}") for chip in sorted(chips))
        return f"the Ascend {names} is not supported; use one of {_CHIPS}"
    return None


def _chips_on_the_bus() -> set[str]:
    return {
        _text(folder / "device").strip()
        for folder in _PCI_DEVICES.glob("*")
        if _text(folder / "vendor").strip() == _HUAWEI
        and _text(folder / "class").startswith(_ACCELERATOR_CLASS)
    } - {""}
