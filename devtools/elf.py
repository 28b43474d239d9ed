"""Reads a shared library's dynamic section and its CUDA code, with binutils."""

import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Literal

_MACHINES = {62: "x86_64", 183: "aarch64"}
_FATBIN_MAGIC = struct.pack("<I", 0xBA55ED50)
_FATBIN_KINDS = {1: "compute", 2: "sm"}  # PTX and machine code
_ARCH_SPECIFIC = 1 << 20  # the flag of code for one architecture alone, such as sm_90a


def machine(library: Path) -> str:
    """The processor that it was compiled for, as the end of a wheel's tag names it."""
    with library.open("rb") as file:
        (number,) = struct.unpack("<18xH", file.read(20))
    return _MACHINES.get(number, f"machine {number}")


def needed(library: Path) -> set[str]:
    return set(_entries(library, "NEEDED"))


def search_paths(library: Path) -> list[str]:
    return _entries(library, "RPATH|RUNPATH")


def symbols(library: Path, which: Literal["defined", "undefined"]) -> dict[str, str]:
    """The dynamic symbols that are not weak references, each with its version or ""."""
    listing = _output("nm", "--dynamic", "--with-symbol-versions", f"--{which}-only", library)
    rows = (row[-1].partition("@") for row in map(str.split, listing) if row[-2] not in "wv")
    return {name: version.lstrip("@") for name, _, version in rows}


def cuda_targets(library: Path) -> list[set[str]]:
    """For each compiled source file, what it has code for: such as sm_90, or compute_90 for PTX."""
    with tempfile.TemporaryDirectory() as folder:
        section = Path(folder, "section")
        _output("objcopy", "-Obinary", "--only-section=.nv_fatbin", library, section)
        data = section.read_bytes()
    found = []
    at = data.find(_FATBIN_MAGIC)
    while at >= 0:
        # A container and each of its images start with the sizes of their header and their body.
        header, body = struct.unpack_from("<6xHQ", data, at)
        at, end = at + header, at + header + body
        targets = set()
        while at < end:
            kind, header, body, architecture, flags = struct.unpack_from("<H2xIQ12xI8xQ", data, at)
            suffix = "a" if architecture == 90 and flags & _ARCH_SPECIFIC else ""
            targets.add(f"{_FATBIN_KINDS.get(kind, 'other')}_{architecture}{suffix}")
            at += header + body
        found.append(targets)
        at = data.find(_FATBIN_MAGIC, end)
    return found


def _entries(library: Path, tags: str) -> list[str]:
    lines = _output("readelf", "--dynamic", "--wide", library)
    return [match[1] for line in lines if (match := re.search(rf"\((?:{tags})\).*\[(.*)\]", line))]


def _output(*command: str | Path) -> list[str]:
    variables = os.environ | {"LC_ALL": "C"}
    return subprocess.check_output(command, env=variables, text=True).splitlines()
