"""Says what a machine lacks. It only looks at files, so it imports no vendor code."""

import os
import shutil
from importlib import metadata, util
from pathlib import Path

_DEVICE_NODES = Path("/dev")
_PCI_DEVICES = Path("/sys/bus/pci/devices")

# PCI identifiers, as sysfs spells them.
_HUAWEI, _ACCELERATOR_CLASS = "0x19e5", "0x12"
_SUPPORTED = {"0xd802": "910B (Atlas A2)", "0xd803": "910C (Atlas A3)"}
_OLDER = {"0xd100": "310", "0xd500": "310P", "0xd801": "910A"}
_CHIPS = f"Ascend {' and '.join(_SUPPORTED.values())}"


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
    """triton-ascend finds CANN's headers by this variable, and its compiler on PATH."""
    home = os.environ.get("ASCEND_HOME_PATH")
    if not (home and Path(home).is_dir()):
        return (
            "CANN was not found (ASCEND_HOME_PATH names no folder); "
            "install the CANN toolkit and source its set_env.sh"
        )
    if not shutil.which("bishengir-compile"):
        return (
            "CANN's bishengir-compile is not on PATH; "
            f"source set_env.sh, or upgrade the CANN in {home}"
        )
    return None


def _triton_version() -> str | None:
    try:
        return metadata.version("triton-ascend")
    except metadata.PackageNotFoundError:
        return None


def _triton_problem() -> str | None:
    if not _triton_version():
        return "triton-ascend is not installed; run: pip install triton-ascend"
    spec = util.find_spec("triton")
    if not (
        spec and spec.origin and Path(spec.origin).with_name("backends").joinpath("ascend").is_dir()
    ):
        return (
            "`import triton` does not give triton-ascend; "
            "run: pip uninstall triton && pip install --force-reinstall triton-ascend"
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
    chips = set()
    for folder in _PCI_DEVICES.glob("*"):
        try:
            if (folder / "vendor").read_text().strip() == _HUAWEI and (
                (folder / "class").read_text().startswith(_ACCELERATOR_CLASS)
            ):
                chips.add((folder / "device").read_text().strip())
        except OSError:
            continue
    return chips
