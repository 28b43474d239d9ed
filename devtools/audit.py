"""Checks that a native wheel can serve every Python, and every torch from the oldest on.

    python -m devtools.audit WHEEL...

It needs binutils, a C++ compiler and torch's headers. It loads neither torch nor the library.
"""

import argparse
import functools
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from . import elf

_MAX_CUDA_BYTES = 40_000_000
_CMAKE = Path(__file__).resolve().parents[1] / "common" / "cmake" / "LlmKernels.cmake"
_STABLE_HEADERS = ("stable/c/shim.h", "inductor/aoti_torch/generated/c_shim_aten.h")
# It is in shim_xpu.h, which cannot be included with a target version.
_XPU_STREAM = "aoti_torch_get_current_xpu_stream"

COMMON_LIBRARIES = r"lib(torch|torch_cpu|c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so[.\d]*|ld-linux.*"
_SYSTEM_VERSIONS = ("GLIBC_", "GLIBCXX_", "CXXABI_", "GCC_")
# The runtime that a vendor's build of torch brings: its library, and its symbols.
_RUNTIMES = {
    "kernels_rocm": (r"libamdhip64\.so\.\d+", r"(__)?hip[A-Z]\w+"),
    "kernels_xpu": (r"libsycl\.so\.\d+", r"__sycl_\w+|_Z(NK?|T[ISV]N)4sycl\w+"),
}
_NO_RUNTIME = ("", "")


def audit(wheel: Path) -> tuple[str, list[str]]:
    """Returns a line that describes the wheel, and its faults."""
    package = wheel.name.partition("-")[0]
    summary = f"{wheel.stat().st_size / 1e6:.2f} MB"
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        own = f"{package}/lib{package}.so"
        binaries = {name for name in archive.namelist() if _is_binary(archive, name)}
        if own not in binaries:
            return summary, [f"has no library {own}"]
        library = Path(archive.extract(own, folder))
        faults = [*_fault("bundles", binaries - {own}), *_linking_faults(library, package)]
        if "-py3-none-" not in wheel.name:
            faults.append("is not tagged py3-none")
        if not wheel.stem.endswith(f"_{(machine := elf.machine(library))}"):
            faults.append(f"is not tagged for {machine}, which its library needs")
        if package.startswith("kernels_cuda"):
            asked = json.loads(archive.read(f"{package}/build.json"))["architectures"].split()
            built = cuda_code(library)
            faults += _cuda_faults(wheel, set(asked), built)
            summary += f", code for {' '.join(sorted(built, key=lambda t: (len(t), t)))}"
    return summary, faults


def cuda_code(library: Path) -> set[str]:
    """What every source has code for. Those with sm_90a alone are extras, which add that name."""
    targets = elf.cuda_targets(library)
    general = [each for each in targets if each != {"sm_90a"}]
    everywhere = set.intersection(*general) if general else set()
    return everywhere | ({"sm_90a"} if len(general) < len(targets) else set())


def _is_binary(archive: zipfile.ZipFile, name: str) -> bool:
    with archive.open(name) as file:
        return file.read(8).startswith((b"\x7fELF", b"!<arch>"))


def _fault(text: str, culprits: Iterable[str]) -> list[str]:
    names = sorted(culprits)
    return [f"{text}: {', '.join(names)}"] if names else []


def _linking_faults(library: Path, package: str) -> Iterator[str]:
    runtime, runtime_symbol = _RUNTIMES.get(package, _NO_RUNTIME)
    allowed = f"{COMMON_LIBRARIES}|{runtime}"
    strangers = (name for name in elf.needed(library) if not re.fullmatch(allowed, name))
    yield from _fault("needs libraries that torch does not bring", strangers)
    # Even a relative one could lead to a runtime other than the one that torch has loaded.
    yield from _fault("has an rpath", elf.search_paths(library))

    wanted = {
        name
        for name, version in elf.symbols(library, "undefined").items()
        if not version.startswith(_SYSTEM_VERSIONS) and not re.fullmatch(runtime_symbol, name)
    }
    python = {name for name in wanted if re.match(r"_?Py", name)}
    yield from _fault("uses Python's C API", python)
    yield from _fault("uses symbols outside torch's stable ABI", wanted - python - _stable_abi())
    yield from _fault("exports symbols", elf.symbols(library, "defined"))


def _cuda_faults(wheel: Path, asked: set[str], built: set[str]) -> Iterator[str]:
    yield from _fault("lacks machine code for", asked - built)
    newest = max(int(name.removeprefix("sm_")) for name in asked)
    yield from _fault("lacks PTX for later GPUs", {f"compute_{newest}"} - built)
    if wheel.stat().st_size >= _MAX_CUDA_BYTES:
        yield f"is not under {_MAX_CUDA_BYTES / 1e6:.0f} MB"


@functools.cache
def _stable_abi() -> set[str]:
    """The functions that torch's C headers declare for the version that our build targets."""
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        raise OSError(f"{sys.executable} has no torch, whose headers define the stable ABI")
    (target,) = re.findall(r"TORCH_TARGET_VERSION=\w+", _CMAKE.read_text())
    headers = Path(torch.origin).with_name("include")
    flags = ("-E", "-xc++", "-std=c++20", f"-I{headers}", f"-D{target}", "-DUSE_CUDA")
    source = "".join(f"#include <torch/csrc/{header}>\n" for header in _STABLE_HEADERS)
    declared = subprocess.check_output(["c++", *flags, "-"], input=source, text=True)
    return {_XPU_STREAM, *re.findall(r"\b((?:aoti_)?torch_\w+)\s*\(", declared)}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m devtools.audit", description="Check the libraries in native wheels."
    )
    parser.add_argument("wheels", nargs="+", type=Path, metavar="WHEEL")
    failed = False
    for wheel in parser.parse_args().wheels:
        try:
            summary, faults = audit(wheel)
        except (OSError, KeyError, zipfile.BadZipFile, subprocess.CalledProcessError) as error:
            summary, faults = "not checked", [str(error)]
        verdict = f"{wheel.name}: {'FAILED' if faults else 'ok'}, {summary}"
        print(verdict, *(f"  {fault}" for fault in faults), sep="\n")
        failed |= bool(faults)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
