"""The XPU wheel's GPU code, what it links to, and when it loads. `nox -s build-xpu` runs this."""

import os
import re
from collections import Counter

import pytest

import kernels_xpu
from kernels_common import native

from . import host

LIBRARY = host.library_of(kernels_xpu)
YEAR = native.build_of(LIBRARY.parent)["runtime"]
# What torch 2.12 and 2.13 have: their torch.version.xpu, and their SYCL runtime.
TORCH, RUNTIME = {"2025": ("20250302", "libsycl.so.8"), "2026": ("20260000", "libsycl.so.9")}[YEAR]
TARGETS = (os.environ.get("TORCH_XPU_ARCH_LIST") or "pvc,bmg").split(",")
KERNEL_NAME = r"_ZTSN11llm_kernels6device5Entry\w+"


def family_of(name):
    """The kernel's struct, without its namespaces and template arguments."""
    demangled = host.output_of("c++filt", name)
    return re.search(r"Entry<[^<>]*?(\w+)[<>]", demangled)[1]


def section(target, folder):
    path = folder / target
    name = f"__CLANG_OFFLOAD_BUNDLE__sycl-{target}"
    host.output_of("objcopy", "-Obinary", f"--only-section={name}", LIBRARY, path)
    return path.read_bytes().decode("latin-1")


@pytest.fixture(scope="module")
def machine_code(tmp_path_factory):
    return section("spir64_gen", tmp_path_factory.mktemp("code"))


@pytest.fixture(scope="module")
def kernels(machine_code):
    """The name and the settings of each compiled kernel, which its image lists in YAML."""
    record = rf"^  - name: +({KERNEL_NAME})\n    user_attributes:\n((?: {{4,}}.*\n)+)"
    found = re.findall(record, machine_code, re.MULTILINE)
    assert found
    return [(name, dict(re.findall(r"(\w+): +(\d+|true)\n", text))) for name, text in found]


def test_every_kernel_is_there_for_every_target_and_as_spirv(kernels, tmp_path):
    copies = Counter(name for name, _ in kernels)
    # A family such as bmg may stand for several chips.
    assert len(set(copies.values())) == 1
    assert min(copies.values()) >= len(TARGETS)
    assert set(copies) <= set(re.findall(KERNEL_NAME, section("spir64", tmp_path)))
    assert set(map(family_of, copies)) == host.kernels_in("common/csrc/portable")


def test_only_the_tiled_kernels_use_xmx_and_the_registers_that_halve_a_block(kernels):
    families = {name: family_of(name) for name in dict(kernels)}
    for name, facts in kernels:
        wanted = ("true", "256") if families[name] in host.ON_MATRIX_UNITS else (None, "128")
        assert (facts.get("has_dpas"), facts["grf_count"]) == wanted, name
        assert facts["simd_size"] == "16"


def test_a_gpu_without_xmx_can_compile_the_other_kernels(tmp_path):
    """The driver compiles a whole module of SPIR-V at once."""
    modules = section("spir64", tmp_path).split("\x03\x02\x23\x07")
    with_xmx = "".join(module for module in modules if "matrix_mad" in module)
    names = set(re.findall(KERNEL_NAME, with_xmx))
    assert set(map(family_of, names)) == set(host.ON_MATRIX_UNITS)


def test_no_tiled_kernel_spills(kernels):
    assert [name for name, facts in kernels if {"has_dpas", "spill_size"} <= facts.keys()] == []


def test_no_kernel_copies_its_arguments_to_memory(kernels):
    assert [name for name, facts in kernels if "private_size" in facts] == []


def test_division_is_correctly_rounded(machine_code):
    assert "fp32-correctly-rounded-divide-sqrt" in machine_code


def test_it_needs_only_what_an_xpu_torch_brings():
    assert host.vendor_libraries_of(LIBRARY) == {RUNTIME}
    assert host.wanted_from_a_gpu_torch(LIBRARY) == {"aoti_torch_get_current_xpu_stream"}


def test_the_runtime_has_every_symbol_that_it_needs():
    unresolved = re.findall(r"undefined symbol: (\w+)", host.output_of("ldd", "-r", LIBRARY))
    assert unresolved
    assert [name for name in unresolved if "torch" not in name] == []


def test_the_build_refuses_the_runtime_of_2024(tmp_path):
    (tmp_path / "sycl").mkdir()
    (tmp_path / "sycl/version.hpp").write_text("#define __LIBSYCL_MAJOR_VERSION 7\n")
    variables = {"CXX": os.environ["ICPX"], "CPATH": str(tmp_path)}
    refusal = host.refusal_to_build("kernels-xpu", tmp_path / "build", **variables)
    assert "No supported torch could load this wheel" in refusal
    assert "builds for libsycl.so.7" in refusal


def test_it_loads_and_serves_every_op_on_xpu_tensors():
    # Bound lazily, since this torch lacks the function that gives the queue.
    code = f"""if True:
        import ctypes, os, torch
        from kernels_common import OPS
        assert ctypes.CDLL(None).dlopen({bytes(LIBRARY)!r}, os.RTLD_LAZY)
        served = torch._C._dispatch_has_kernel_for_dispatch_key
        print([name for name in OPS if not served(f"llm_kernels::{{name}}", "XPU")])
    """
    done = host.python("-c", code)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


def test_probe_wants_an_intel_gpu_and_the_same_sycl_runtime(monkeypatch, tmp_path):
    monkeypatch.setattr(kernels_xpu, "_RENDER_NODES", tmp_path)
    monkeypatch.setattr(kernels_xpu, "_WSL_DRIVER", tmp_path / "dxg")
    vendor = tmp_path / "renderD128" / "device" / "vendor"
    vendor.parent.mkdir(parents=True)
    vendor.write_text("0x1002\n")
    host.pretend_torch(monkeypatch, xpu=TORCH)
    assert kernels_xpu.backend.probe().startswith("there is no Intel GPU")
    vendor.write_text("0x8086\n")
    assert kernels_xpu.backend.probe() is None
    later = int(YEAR) + 1
    host.pretend_torch(monkeypatch, xpu=f"{later}0000")
    assert f"setvars.sh of oneAPI {later} and run: nox -s build-xpu" in kernels_xpu.backend.probe()
