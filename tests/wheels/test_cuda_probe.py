"""The drivers and GPUs that a CUDA wheel takes. `nox -s build-cuda` and `build-cuda12` run this."""

import ctypes
import json
import subprocess
from types import SimpleNamespace

import pytest
import torch

from kernels_common import native

from . import host

PACKAGE = host.package_of("cuda")
WHEEL = PACKAGE.__name__.replace("_", "-")
BUILD = native.build_of(host.library_of(PACKAGE).parent)
RELEASE = "80-real 86-real 89-real 90-real 100-real 120"

# MOCK_DRIVER is its version, or minus its error. cuInit would spoil a fork.
DRIVER = """
#include <stdlib.h>
int cuInit(unsigned flags) { abort(); }
int cuDriverGetVersion(int* version) {
  *version = atoi(getenv("MOCK_DRIVER"));
  return *version < 0 ? -*version : 0;
}
"""

# MOCK_GPUS has three digits for each GPU's capability, or minus nvmlInit's error. 000 is forbidden.
NVML = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
typedef const char* Gpu;
#define GPUS getenv("MOCK_GPUS")
static int capability(Gpu gpu) { int value; sscanf(gpu, "%3d", &value); return value; }
int nvmlInit_v2(void) { return *GPUS == '-' ? -atoi(GPUS) : 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = strlen(GPUS) / 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu* gpu) {
  return capability(*gpu = GPUS + 3 * index) ? 0 : 4;
}
int nvmlDeviceGetName(Gpu gpu, char* text, unsigned size) {
  return !snprintf(text, size, "Card %d", capability(gpu));
}
int nvmlDeviceGetUUID(Gpu gpu, char* text, unsigned size) {
  return !snprintf(text, size, "GPU-ab%d-ffff", (int)(gpu - GPUS) / 3);
}
int nvmlDeviceGetCudaComputeCapability(Gpu gpu, int* major, int* minor) {
  *major = capability(gpu) / 10, *minor = capability(gpu) % 10;
  return 0;
}
"""


@pytest.fixture(scope="module")
def mocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mocks")
    for name, source in {"libcuda.so.1": DRIVER, "libnvidia-ml.so.1": NVML}.items():
        command = ["cc", "-shared", "-fPIC", "-o", folder / name, "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)
    return folder


@pytest.fixture
def machine(monkeypatch, mocks):
    """Sets up these GPUs, in PCI order, and a wheel from CUDA 13.1."""
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(mocks / name))
    monkeypatch.delattr(torch.cuda, "device_count")  # it starts CUDA where NVML does not answer
    host.pretend_torch(monkeypatch, cuda="13.0")

    def set_up(*gpus, targets=RELEASE, driver=13010, visible=None, order=None):
        build = {"cuda": "13.1.80", "architectures": "its own", "targets": targets}
        monkeypatch.setattr(native, "build_of", lambda folder: build)
        host.set_variables(
            monkeypatch,
            MOCK_GPUS="".join(f"{gpu:03}" for gpu in gpus),
            MOCK_DRIVER=str(driver),
            CUDA_VISIBLE_DEVICES=visible,
            CUDA_DEVICE_ORDER=order,
        )
        PACKAGE._gpus._installed.cache_clear()

    return set_up


@pytest.mark.parametrize(
    ("driver", "ending"),
    [
        (12080, "CUDA 13; upgrade the driver to 580 or later, or install llm-kernels[cuda12]"),
        (11040, f"11.4, but {WHEEL} was built with CUDA 13; upgrade the driver to 580 or later"),
        (-34, "keep the toolkit's stubs folder out of LD_LIBRARY_PATH"),
    ],
)
def test_an_unfit_driver_is_refused(machine, driver, ending):
    machine(90, driver=driver)
    assert PACKAGE.backend.probe().endswith(ending)


CAPABILITIES = (75, 80, 86, 89, 90, 100, 103, 110, 120, 121, 130)


@pytest.mark.parametrize(
    ("targets", "driver", "served"),
    [
        (RELEASE, 13010, [80, 86, 89, 90, 100, 103, 120, 121, 130]),
        (RELEASE, 13000, [80, 86, 89, 90, 100, 103, 120, 121]),  # too old for the PTX
        ("86-real", 13010, [86, 89]),
        ("89 120-real", 13020, [89, 90, 100, 103, 110, 120, 121, 130]),
        ("103-virtual", 13010, [103, 110, 120, 121, 130]),
        ("103-virtual", 13000, []),
        ("90a 100a", 13010, [90, 100]),
        ("100f", 13010, [100, 103]),
        ("native", 13010, list(CAPABILITIES)),
    ],
)
def test_machine_code_serves_its_major_version_and_ptx_later_ones(machine, targets, driver, served):
    def is_served(gpu):
        machine(gpu, targets=targets, driver=driver)
        return PACKAGE.backend.probe() is None

    assert list(filter(is_served, CAPABILITIES)) == served


@pytest.mark.parametrize(
    ("gpu", "advice"),
    [
        (75, "it needs sm_80 or later"),
        (110, "rebuild it with CUDAARCHS=110"),
        (
            130,
            "its PTX needs a driver for CUDA 13.1.80; upgrade the driver, "
            "or rebuild it with CUDAARCHS=130",
        ),
    ],
)
def test_the_reason_names_the_gpu_once_and_what_to_do(machine, gpu, advice):
    machine(gpu, gpu, driver=13000)
    reason = f"{WHEEL} has no code for Card {gpu} (sm_{gpu}), only for its own; {advice}"
    assert PACKAGE.backend.probe() == reason
    assert PACKAGE.backend.unserved() == {0: reason, 1: reason}


@pytest.mark.parametrize(
    ("visible", "order", "unserved", "loads"),
    [
        (None, "PCI_BUS_ID", {0: 75, 2: 70}, True),
        ("1", "PCI_BUS_ID", {}, True),
        ("1, 2,0", "PCI_BUS_ID", {1: 70, 2: 75}, True),
        ("2,0", "PCI_BUS_ID", {0: 70, 1: 75}, False),
        ("0,3,1", "PCI_BUS_ID", {0: 75}, False),
        ("0,-1,1", "PCI_BUS_ID", {0: 75}, False),
        ("GPU-ab1,GPU-ab2-ffff", None, {1: 70}, True),
        ("GPU-ab0,GPU-ab,GPU-ab1", None, {0: 75}, False),
        # Any of these may be the GPU that has code.
        (None, None, {}, True),
        ("0", "FASTEST_FIRST", {}, True),
        ("MIG-12ab", None, {}, True),
    ],
)
def test_mixed_gpus_go_by_torchs_indices(machine, visible, order, unserved, loads):
    machine(75, 90, 70, visible=visible, order=order)
    names = {index: reason.split()[6] for index, reason in PACKAGE.backend.unserved().items()}
    assert names == {index: str(gpu) for index, gpu in unserved.items()}
    assert (PACKAGE.backend.probe() is None) == loads


def test_the_order_does_not_matter_if_no_gpu_has_code(machine):
    machine(75, 70, visible="1")
    assert "(sm_75)" in PACKAGE.backend.probe()
    assert "(sm_70)" in PACKAGE.backend.probe()


def test_once_cuda_has_started_torch_tells_the_order(machine, monkeypatch):
    machine(75, 90)
    gpus = [SimpleNamespace(name="", major=major, minor=minor) for major, minor in [(9, 0), (7, 5)]]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", gpus.__len__, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    assert list(PACKAGE.backend.unserved()) == [1]


@pytest.mark.parametrize(
    ("gpus", "visible"), [((), None), ((-9,), None), ((90,), ""), ((90,), "1"), ((-3,), "-1")]
)
def test_no_visible_gpu(machine, gpus, visible):
    machine(*gpus, visible=visible)
    assert PACKAGE.backend.probe().startswith("no NVIDIA GPU is visible")


@pytest.mark.parametrize("gpus", [(-3,), (75, 0)], ids=["no start", "a forbidden GPU"])
def test_where_nvml_fails_the_backend_loads(machine, gpus):
    machine(*gpus)
    assert (PACKAGE.backend.probe(), PACKAGE.backend.unserved()) == (None, {})


DOCTOR = """
import torch
torch.version.cuda = "13.0"
from llm_kernels._cli import main
main(["doctor", "--json"])
"""


def test_the_built_wheel_takes_its_own_gpus_and_not_a_t4(mocks, machine, monkeypatch):
    major, minor = map(int, BUILD["cuda"].split(".")[:2])
    built = [int(name[3:].rstrip("af")) for name in BUILD["architectures"].split()]
    machine(75, *built, order="PCI_BUS_ID", driver=1000 * major + 10 * minor)
    monkeypatch.setattr(native, "build_of", lambda folder: BUILD)
    assert list(PACKAGE.backend.unserved()) == [0]

    done = host.python("-c", DOCTOR, LD_LIBRARY_PATH=str(mocks), CUDA_VISIBLE_DEVICES="0")
    (backend,) = json.loads(done.stdout)["backends"]
    assert not backend["loaded"]
    assert backend["reason"].startswith(f"{WHEEL} has no code for Card 75 (sm_75), only for sm_")
