"""Reads the AMD GPU code in a library."""

import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from .host import output_of

# A bundle is this, a count, and for each entry an offset, a size and a counted name.
BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"


@dataclass(frozen=True)
class Kernel:
    name: str  # such as Awq<F16, 8, 4>
    facts: dict  # the numbers in its metadata
    code: str


def kernels_by_target(library, folder):
    found = {}
    for number, (target, image) in enumerate(_images(library.read_bytes())):
        path = folder / f"{number}.co"
        path.write_bytes(image)
        found.setdefault(target, []).extend(_kernels(path))
    return found


def _images(data):
    for bundle in re.finditer(BUNDLE, data):
        (count,), at = struct.unpack_from("<Q", data, bundle.end()), bundle.end() + 8
        for _ in range(count):
            offset, size, length = struct.unpack_from("<3Q", data, at)
            at += 24 + length
            if target := re.search(r"gfx\w+", data[at - length : at].decode()):
                yield target[0], data[bundle.start() + offset :][:size]


def _kernels(path):
    programs = Path(os.environ["ROCM_PATH"], "llvm", "bin")
    listing = output_of(programs / "llvm-objdump", "--disassemble", "--no-show-raw-insn", path)
    _, *parts = re.split(r"^[0-9a-f]+ <(\w+)>:$", listing, flags=re.MULTILINE)
    code = dict(zip(parts[::2], parts[1::2], strict=True))
    records = output_of(programs / "llvm-readobj", "--notes", path).split("\n  - .")[1:]
    symbols = [re.search(r"^    \.name: +(\w+)", record, re.MULTILINE)[1] for record in records]
    names = output_of("c++filt", *symbols).splitlines() if symbols else []
    for record, symbol, name in zip(records, symbols, names, strict=True):
        facts = re.findall(r"^    \.(\w+): +(\d+)$", record, re.MULTILINE)
        short = re.sub(
            r"(llm_kernels|device|attention|sampling|\(anonymous namespace\))::", "", name
        )
        short = re.match(r"void entry<(.*?) ?>\(", short)[1]
        yield Kernel(short, {key: int(value) for key, value in facts}, code[symbol])
