"""The ROCm wheel's GPU code, what it links to, and when it loads. `nox -s build-rocm` runs this."""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kernels_rocm
from devtools import elf
from kernels_common import native

from . import host
from .code_objects import kernels_by_target

LIBRARY = host.library_of(kernels_rocm)
HIP = native.build_of(LIBRARY.parent)["hip"]
DEFAULT = "gfx90a gfx942 gfx950 gfx1100 gfx1101 gfx1150 gfx1151 gfx1200 gfx1201"
ASKED = os.environ.get("PYTORCH_ROCM_ARCH") or DEFAULT
TARGETS = re.findall(r"gfx\w+", ASKED)
CONVERTS_FP8 = ("gfx94", "gfx95", "gfx12")

# The forms of the streaming kernels that take 16 bytes of their input at a time.
WIDE = r"(F16, 8|Bf16, 8|float, 4)\b"
STREAMING = {
    **dict.fromkeys(
        ("OneScale", "BlockScales", "PartialAmax", "ScaleByPartials"),
        rf"Fp8Codec<{WIDE}",
    ),
    **dict.fromkeys(("Awq", "MoeSum", "Shrink"), WIDE),
    **dict.fromkeys(host.ON_MATRIX_UNITS, ""),
    "Gated": r"\w+, true",
    "RowPass": rf"(\w+<Fp8Codec<{WIDE}|Normalised<\w+, true,)",
    **dict.fromkeys(("Rotary", "Expand"), r"((F16|Bf16), \w+, 8|float, \w+, 4)\b"),
}

each_target = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return kernels_by_target(LIBRARY, tmp_path_factory.mktemp("code"))


def matching(kernels, pattern):
    found = [kernel for kernel in kernels if re.match(pattern, kernel.name)]
    assert found, f"no kernel matches {pattern}"
    return found


def lacking(kernels, instruction):
    return [kernel.name for kernel in kernels if not re.search(instruction, kernel.code)]


def test_every_target_has_every_kernel(built):
    assert sorted(built) == sorted(TARGETS)
    launched = re.findall(rb"_ZN\w+device5entry\w+", LIBRARY.read_bytes())
    wanted = host.kernels_in("common/csrc/portable", "packages/kernels-rocm/csrc")
    assert {"Awq", "OneScale", "MatrixShrink", "TileProduct"} <= wanted
    for kernels in built.values():
        assert {kernel.name.partition("<")[0] for kernel in kernels} == wanted
        # Two sources may each have a copy of one kernel.
        assert len({kernel.name for kernel in kernels}) == len(set(launched))


@each_target
def test_wave_width(built, target):
    width = 64 if target.startswith("gfx9") else 32
    assert {kernel.facts["wavefront_size"] for kernel in built[target]} == {width}
    # The kernels were told the same: this one's shared memory is a float a wave of 512 threads.
    for kernel in matching(built[target], "PartialAmax<"):
        assert kernel.facts["group_segment_fixed_size"] == 4 * 512 // width


@each_target
def test_nothing_spills_to_scratch(built, target):
    scratch = {kernel.name: kernel.facts["private_segment_fixed_size"] for kernel in built[target]}
    assert {name: size for name, size in scratch.items() if size} == {}


@each_target
def test_shared_memory_fits_every_gpu(built, target):
    assert max(kernel.facts["group_segment_fixed_size"] for kernel in built[target]) <= 64 * 1024


@each_target
@pytest.mark.parametrize("family", STREAMING)
def test_streaming_kernels_load_16_bytes(built, target, family):
    kernels = matching(built[target], f"{family}<{STREAMING[family]}")
    if not target.startswith(CONVERTS_FP8):  # then the forms that need it are never launched
        kernels = matching(kernels, r"(?!.*Fp8Codec<\w+, \d+, true>)")
    assert lacking(kernels, r"global_load_(dwordx4|b128)") == []


@each_target
@pytest.mark.parametrize("family", host.ON_MATRIX_UNITS)
@pytest.mark.parametrize(("element", "suffix"), [("F16", "f16"), ("Bf16", "bf16")])
def test_tiled_kernels_use_the_matrix_unit(built, target, family, element, suffix):
    kernels = matching(built[target], rf"{family}<(\w+<)?{element}")
    if family.endswith("Product") and element == "F16":
        kernels += matching(built[target], f"{family}<Fp8Codes")
    unit = "mfma" if target.startswith("gfx9") else "wmma"
    assert lacking(kernels, f"v_{unit}_f32_16x16x16_?{suffix}") == []


@each_target
def test_fp8_is_converted_by_the_hardware_that_can(built, target):
    kernels = matching(built[target], rf"(?!PartialAmax)\w+<Fp8Codec<{WIDE}, true>")
    if target.startswith(CONVERTS_FP8):
        assert lacking(kernels, "v_cvt_pk_fp8_f32") == []
        top = "0x43600000" if target.startswith("gfx94") else "0x43e00000"  # 224 or 448
        assert lacking(kernels, top) == []
    else:
        assert lacking(kernels, "s_trap") == []


@each_target
def test_division_is_correctly_rounded(built, target):
    assert lacking(matching(built[target], r"OneScale<.*false>"), "v_div_fixup_f32") == []


def test_it_needs_only_what_a_rocm_torch_brings():
    assert host.vendor_libraries_of(LIBRARY) == {"libamdhip64.so.7"}
    assert host.wanted_from_a_gpu_torch(LIBRARY) == {"aoti_torch_get_current_cuda_stream"}

    # The loader lists what it cannot find. That may only be torch's or the HIP runtime's.
    offered = elf.symbols(Path(os.environ["ROCM_PATH"], "lib", "libamdhip64.so"), "defined")
    unresolved = set(re.findall(r"undefined symbol: (\w+)", host.output_of("ldd", "-r", LIBRARY)))
    assert {name for name in unresolved - offered.keys() if "torch" not in name} == set()


def test_it_needs_nothing_that_came_after_hip_7_0():
    versions = {
        version for version in elf.symbols(LIBRARY, "undefined").values() if "hip" in version
    }
    assert max(tuple(map(int, re.findall(r"\d+", version))) for version in versions) <= (7, 0)


def test_the_build_refuses_hip_6(tmp_path):
    real, old = Path(os.environ["ROCM_PATH"]), tmp_path / "rocm"
    shutil.copytree(real / "include/hip", old / "include/hip")
    for entry in real.iterdir():
        if entry.name != "include":
            (old / entry.name).symlink_to(entry)
    header = old / "include/hip/hip_version.h"
    header.write_text(header.read_text().replace("HIP_VERSION_MAJOR 7", "HIP_VERSION_MAJOR 6"))
    variables = {"ROCM_PATH": str(old), "PYTORCH_ROCM_ARCH": "gfx942"}
    refusal = host.refusal_to_build("kernels-rocm", tmp_path / "build", **variables)
    assert f"No supported torch could load this wheel: {old} has HIP 6." in refusal


def test_each_device_has_its_own_fp8_format(monkeypatch):
    names = ["gfx90a:sramecc+:xnack-", "gfx942:sramecc+:xnack-", "gfx950", "gfx1100"]
    gpus = [SimpleNamespace(gcnArchName=name) for name in names]
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    devices = [torch.device("cuda", index) for index in (0, 1, 2, 3, None)]
    fn, fnuz = torch.float8_e4m3fn, torch.float8_e4m3fnuz
    assert list(map(kernels_rocm.backend.fp8_dtype, devices)) == [fn, fnuz, fn, fn, fnuz]


# Both vendors' real probes, on a machine that seems to have both drivers.
DOCTOR = """
import ctypes, pathlib, torch, kernels_cuda, kernels_rocm
from kernels_common import native
torch.version.cuda, torch.version.hip = {cuda!r}, {hip!r}
kernels_cuda._gpus.visible, kernels_rocm._gpus.visible_targets = lambda: [[]], lambda: [None]
kernels_cuda._driver_problem = kernels_rocm._driver_problem = lambda: None
native.load_library = lambda path: None
from llm_kernels._cli import main
main(["doctor", "--json"])
"""


@pytest.mark.parametrize(
    ("cuda", "hip", "loaded", "reason"),
    [(None, HIP, "rocm", "is built for ROCm"), ("13.0", None, "cuda", "is built for CUDA")],
)
def test_with_both_wheels_torchs_build_decides(tmp_path, cuda, hip, loaded, reason):
    record = tmp_path / "kernels_cuda-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: kernels-cuda\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[llm_kernels.backends]\ncuda = kernels_cuda:backend")
    folders = (tmp_path, host.ROOT / "packages/kernels-cuda/src", os.environ["PYTHONPATH"])
    path = os.pathsep.join(map(str, folders))
    done = host.python("-c", DOCTOR.format(cuda=cuda, hip=hip), PYTHONPATH=path)
    found = {backend["name"]: backend for backend in json.loads(done.stdout)["backends"]}
    assert found[loaded]["loaded"]
    other = found["cuda" if loaded == "rocm" else "rocm"]
    assert not other["loaded"]
    assert reason in other["reason"]
