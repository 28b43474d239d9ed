"""The sources of small third-party backends, working and broken."""

_TEMPLATE = """
import ctypes, torch
from kernels_common import OPS, SPEC_VERSION, Backend

library = torch.library.Library("llm_kernels", "IMPL")

def serve(kernel_of):
    for op in OPS.values():
        library.impl(op.name, kernel_of(op), "CPU")

def mark(value):
    def kernel(first, *others):
        first.fill_(value)
    serve(lambda op: kernel)

backend = Backend(**dict(
    name={name!r}, device_type="cpu", spec_version=SPEC_VERSION, probe=lambda: None,
    load=lambda: serve(lambda op: op.reference),
) | dict({fields}))
"""

_FIELDS = {
    # These two write their mark, not the right result.
    "alpha": "load=lambda: mark(1)",
    "beta": "load=lambda: mark(2)",
    "right": "describe=lambda: 'plain PyTorch', fp8_dtype=lambda device: torch.float8_e4m3fnuz",
    "elsewhere": "device_type='xpu', load=lambda: None",
    "future": "spec_version=SPEC_VERSION + 1",
    "no_device": "probe=lambda: 'there is no such card; plug one in'",
    "bad_probe": "probe=lambda: 1 / 0, describe=lambda: [][0]",
    "bad_load": "load=lambda: ctypes.CDLL('libabsent.so.1')",
}

SOURCES = {name: _TEMPLATE.format(name=name, fields=fields) for name, fields in _FIELDS.items()} | {
    "bad_import": "import absent_runtime",
    "exits": "raise SystemExit('giving up')",
    "no_record": "backend = 'text'",
}
