"""The CUDA wheel's code and its size. `nox -s build-cuda` and `build-cuda12` run this."""

import json
import re
import zipfile

import pytest

from devtools.audit import audit, cuda_code
from kernels_common import native
from tests.cuda import program

from . import host

PACKAGE = host.package_of("cuda")
LIBRARY = host.library_of(PACKAGE)
BUILD = native.build_of(LIBRARY.parent)
(WHEEL,) = host.DIST.glob(f"{PACKAGE.__name__}-*.whl")


def test_it_needs_only_what_a_cuda_torch_brings():
    assert host.vendor_libraries_of(LIBRARY) == set()
    assert host.wanted_from_a_gpu_torch(LIBRARY) <= {"aoti_torch_get_current_cuda_stream"}


def faults_with(folder, name, content):
    """The audit's faults for the built wheel with this file put in."""
    with zipfile.ZipFile(WHEEL) as built, zipfile.ZipFile(folder / WHEEL.name, "w") as changed:
        files = {each: built.read(each) for each in built.namelist()}
        for each, data in (files | {f"{PACKAGE.__name__}/{name}": content}).items():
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


@pytest.mark.skipif(BUILD["cuda"].startswith("12."), reason="needs another nvcc")
def test_only_nvcc_12_builds_kernels_cuda12(tmp_path):
    refusal = host.refusal_to_build("kernels-cuda12", tmp_path / "build", CUDAARCHS="80")
    assert f"kernels-cuda12 needs nvcc 12, not {BUILD['cuda']}" in refusal
