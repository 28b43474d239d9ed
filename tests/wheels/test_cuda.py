"""The CUDA wheel's code, its size, and the drivers that it takes. `nox -s build-cuda` runs this."""

import json
import re
import subprocess
import zipfile

import pytest

import kernels_cuda
from devtools.audit import audit, cuda_code
from kernels_common import native
from tests.cuda import program

from . import host

LIBRARY = host.library_of(kernels_cuda)
BUILD = native.build_of(LIBRARY.parent)
(WHEEL,) = host.DIST.glob("kernels_cuda-*.whl")


def test_it_needs_only_what_a_cuda_torch_brings():
    assert host.vendor_libraries_of(LIBRARY) == set()
    assert host.wanted_from_a_gpu_torch(LIBRARY) <= {"aoti_torch_get_current_cuda_stream"}


def faults_with(folder, name, content):
    """The audit's faults for the built wheel with this file put in."""
    with zipfile.ZipFile(WHEEL) as built, zipfile.ZipFile(folder / WHEEL.name, "w") as changed:
        files = {each: built.read(each) for each in built.namelist()}
        for each, data in (files | {f"kernels_cuda/{name}": content}).items():
            changed.writestr(each, data)
    return audit(folder / WHEEL.name)[1]


def test_the_audit_finds_a_missing_architecture(tmp_path):
    asked = json.dumps({"architectures": f"sm_70 {BUILD['architectures']}"})
    assert faults_with(tmp_path, "build.json", asked) == ["lacks machine code for: sm_70"]


def test_the_audit_finds_missing_ptx(tmp_path):
    # An image's header starts with its kind, 1 for PTX, and the version of its format.
    without = LIBRARY.read_bytes().replace(b"\1\0\1\1", b"\2\0\1\1")
    (fault,) = faults_with(tmp_path, LIBRARY.name, without)
    assert fault.startswith("lacks PTX for later GPUs: compute_")


def test_the_audit_finds_a_large_wheel(tmp_path):
    assert faults_with(tmp_path, "padding", bytes(40_000_000)) == ["is not under 40 MB"]


@pytest.fixture(scope="module")
def gemm(tmp_path_factory):
    """The folder of the program in tests/cuda."""
    return program.build(tmp_path_factory.mktemp("gemm"))


def test_the_audit_excuses_only_sources_with_sm_90a_alone(gemm):
    # Two sources have sm_80 and sm_90, main.cu has sm_80, and gemm_sm90.cu has sm_90a.
    assert cuda_code(gemm / "with_sm90") == {"sm_80", "compute_80", "sm_90a"}
    assert cuda_code(gemm / "without_sm90") == {"sm_80", "compute_80"}
    assert cuda_code(gemm / "gemm_sm90.o") == {"sm_90a"}


def test_the_sm90_headers_give_their_instructions(gemm):
    ptx = (gemm / "gemm_sm90.ptx").read_text()
    products = re.findall(r"wgmma\.mma_async\S+m64n(\d+)k\d+\.f32\.(\w+)\S+ \{.*?\}, (.)", ptx)
    assert {int(n) for n, _, _ in products} == {8, 16, 32, 64, 96, 128, 192, 256}
    forms = {(element, "registers" if a == "{" else "shared") for _, element, a in products}
    assert forms == {(e, a) for e in ("f16", "bf16", "e4m3") for a in ("registers", "shared")}
    copies = (
        "tensor.{}d.shared::cluster.global",
        "tensor.{}d.global.shared",
        "prefetch.tensor.{}d",
    )
    wanted = [f"cp.async.bulk.{copy.format(rank)}" for copy in copies for rank in (2, 3, 4, 5)]
    wanted += ["mbarrier.arrive.shared::cluster", "setmaxnreg", ".shared .align 1024"]
    assert [text for text in wanted if text not in ptx] == []


def test_the_pipeline_keeps_its_sums_in_registers_and_its_products_in_flight(gemm):
    log = (gemm / "gemm_sm90.log").read_text()
    assert re.findall(r"(\d+) bytes stack frame", log) == ["0"] * len(program.CONFIGS)
    assert not re.search(r"serialized|injected|ignored", log), log


# The probe must not call cuInit, which would spoil a fork.
DRIVER = """
#include <stdlib.h>
int cuInit(unsigned flags) {{ abort(); }}
int cuDriverGetVersion(int* version) {{ *version = {version}; return {status}; }}
"""

# The real probe, with a torch that seems to be a CUDA build with one GPU.
PROBE = """
import torch, kernels_cuda
torch.version.cuda, torch.cuda.device_count = "13.0", lambda: 1
kernels_cuda.native.build_of = lambda folder: {"cuda": "13.1.80"}
print(kernels_cuda.backend.probe())
"""

TOO_OLD = (
    "the NVIDIA driver is too old: it runs CUDA {}, but kernels-cuda was built with CUDA 13; "
    "upgrade the driver to 580 or later"
)


def mock_driver(folder, version, status=0):
    """The variables of a process that finds this driver."""
    command = ["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", "-xc", "-"]
    source = DRIVER.format(version=version, status=status)
    subprocess.run(command, input=source, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize(
    ("version", "status", "answer"),
    [
        (12080, 0, f"{TOO_OLD.format(12.8)}, or rebuild kernels-cuda with CUDA 12\n"),
        (13000, 0, "None\n"),
        (0, 34, "libcuda.so.1 is no working NVIDIA driver (CUDA error 34)"),
    ],
    ids=["older major", "older minor", "stub"],
)
def test_probe_judges_the_driver(tmp_path, version, status, answer):
    done = host.python("-c", PROBE, **mock_driver(tmp_path, version, status))
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(answer)


def test_check_explains_an_old_driver(tmp_path):
    done = host.python("-m", "llm_kernels", "check", **mock_driver(tmp_path, 11040))
    assert done.returncode == 1
    major = BUILD["cuda"].partition(".")[0]
    assert (
        f"too old: it runs CUDA 11.4, but kernels-cuda was built with CUDA {major}" in done.stdout
    )
    assert "rebuild" not in done.stdout
