"""probe() on made-up machines, each of which lacks one thing."""

import importlib
import shutil
import sys

import pytest
import torch

from kernels_ascend import _probe, backend


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def plug_in(machine, slot, device, vendor="0x19e5", kind="0x120000"):
    for name, value in {"vendor": vendor, "device": device, "class": kind}.items():
        write(machine / "pci" / slot / name, f"{value}\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A complete one, on which importing the vendor's code would fail."""
    for package in ("torch_npu", "triton", "triton/backends/ascend"):
        write(tmp_path / "site" / package / "__init__.py", "raise SystemExit('imported')")
    write(tmp_path / "site/triton_ascend-3.2.0.dist-info/METADATA", "Version: 3.2.0\n")
    write(tmp_path / "cann/bin/bishengir-compile")
    (tmp_path / "cann/bin/bishengir-compile").chmod(0o755)
    write(tmp_path / "dev/davinci0")
    write(tmp_path / "dev/davinci_manager")
    plug_in(tmp_path, "npu", "0xd802")
    plug_in(tmp_path, "network", "0xa222", kind="0x020000")
    plug_in(tmp_path, "another vendor's", "0x1020", vendor="0x1da3")

    standard = [path for path in sys.path if "site-packages" not in path]
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *standard])
    monkeypatch.delitem(sys.modules, "triton")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    monkeypatch.setenv("PATH", str(tmp_path / "cann/bin"))
    monkeypatch.setattr(_probe, "_DEVICE_NODES", tmp_path / "dev")
    monkeypatch.setattr(_probe, "_PCI_DEVICES", tmp_path / "pci")
    return tmp_path


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    importlib.invalidate_caches()


@pytest.mark.parametrize("device", ["0xd802", "0xd803"])
def test_a_complete_machine(machine, device):
    plug_in(machine, "npu", device)
    assert backend.probe() is None
    assert backend.describe().endswith("triton-ascend 3.2.0")


@pytest.mark.parametrize(
    ("missing", "reason"),
    [
        ("site/torch_npu", "torch_npu is not installed"),
        ("cann", "CANN was not found"),
        ("cann/bin/bishengir-compile", "CANN's bishengir-compile is not on PATH"),
        ("site/triton_ascend-3.2.0.dist-info", "triton-ascend is not installed"),
        ("site/triton/backends", "`import triton` does not give triton-ascend"),
        ("dev/davinci0", "no Ascend NPU is visible"),
    ],
)
def test_one_missing_thing_is_named_alone(machine, missing, reason):
    remove(machine / missing)
    assert backend.probe().startswith(reason)
    assert "Also" not in backend.probe()


def install(machine, monkeypatch, triton, cann, torch_version, standard=17):
    write(machine / "site/triton_ascend-3.2.0.dist-info/METADATA", f"Version: {triton}\n")
    write(machine / "site/triton/backends/ascend/utils.py", f'flags = ["-std=c++{standard}"]')
    record = f"package_name=Ascend-cann-toolkit\nversion={cann}\ninnerversion=V100R001C25\n"
    write(machine / "cann/aarch64-linux/ascend_toolkit_install.info", record)
    monkeypatch.setattr(torch, "__version__", torch_version)


@pytest.mark.parametrize(
    "stack",
    [
        ("3.2.0", "8.5.0", "2.10.0"),
        ("3.2.2", "9.1.0", "2.10.0+cpu"),
        ("3.6.0+dev20261215", "9.2.1", "2.13.0+cpu"),
        ("3.7.0", "9.2.1", "2.14.0", 20),
    ],
    ids=str,
)
def test_versions_that_fit(machine, monkeypatch, stack):
    install(machine, monkeypatch, *stack)
    assert backend.probe() is None


@pytest.mark.parametrize(
    ("stack", "reason", "advice"),
    [
        (("3.2.0", "9.0.0", "2.10.0"), "does not build against CANN 9.0.0", "3.2.2 or 3.6.0"),
        (("3.2.0rc4", "10.0.RC1", "2.13.0"), "against CANN 10.0.RC1", "--extra-index-url"),
        (("3.2.0", "8.5.0", "2.14.0+cpu"), "torch 2.14.0+cpu need C++20", "2.10 to 2.13"),
        (("3.6.0", "9.2.1", "2.16.0"), "3.6.0 compiles as C++17", "2.10 to 2.13"),
    ],
    ids=str,
)
def test_versions_that_do_not_fit(machine, monkeypatch, stack, reason, advice):
    install(machine, monkeypatch, *stack)
    assert reason in backend.probe()
    assert advice in backend.probe()


@pytest.mark.parametrize("missing", ["site/triton_ascend-3.2.0.dist-info", "site/triton/backends"])
def test_the_advice_names_the_versions_and_their_index(machine, missing):
    remove(machine / missing)
    assert "/ascend/repos/pypi triton-ascend==" in backend.probe()
    assert "3.2.2 or 3.6.0 for CANN 9" in backend.probe()


def test_triton_ascend_may_bring_its_own_compiler(machine):
    remove(machine / "cann/bin/bishengir-compile")
    write(machine / "site/triton/backends/ascend/bishengir/bin/bishengir-compile")
    assert backend.probe() is None


@pytest.mark.parametrize(
    ("device", "name"), [("0xd500", "310P"), ("0xd801", "910A"), ("0xd8ff", "with PCI id 0xd8ff")]
)
def test_an_unsupported_chip(machine, device, name):
    plug_in(machine, "npu", device)
    assert backend.probe().startswith(f"the Ascend {name} is not supported; use one of Ascend 910B")


@pytest.mark.parametrize("hidden", ["pci", "pci/npu", "pci/npu/device"])
def test_a_chip_that_cannot_be_identified_is_not_refused(machine, hidden):
    remove(machine / hidden)
    assert backend.probe() is None


def test_loading_gives_the_cause_when_torch_npu_cannot_be_imported(machine):
    write(machine / "site/torch_npu/__init__.py", "raise ImportError('libhccl.so is missing')")
    with pytest.raises(ImportError, match="libhccl"):
        backend.load()
