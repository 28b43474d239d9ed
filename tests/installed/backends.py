"""The sources of small third-party backends, working and broken."""

from pathlib import Path

_TEMPLATE = """
import ctypes, torch
from kernels_common import ALL_OPS, OPS, SPEC_VERSION, Backend, Fusion, register_kernel

library = torch.library.Library("llm_kernels", "IMPL")
CALLS, KNOWN = [], {{}}

def serve(kernel_of):
    for op in ALL_OPS.values():
        library.impl(op.name, kernel_of(op), "CPU")

def serve_as_released():
    # As the first release documented it: a kernel by name for each op of OPS.
    for schema in open({schemas!r}).read().splitlines():
        KNOWN[schema.partition("(")[0]] = schema
    for op in OPS.values():
        assert op.schema == KNOWN[op.name]
        if not isinstance(op, Fusion):
            def kernel(*args, op=op):
                op.check(*args)
                CALLS.append(op.name)
                op.reference(*args)
            library.impl(op.name, kernel, "CPU")

def serve_in_tiers():
    # Each kernel takes one number of tokens.
    def kernel(op, tier, tokens):
        def run(*args):
            CALLS.append(tier)
            return ALL_OPS[op].reference(*args) if len(args[0]) == tokens else NotImplemented
        register_kernel(op, "cpu", run, tier=tier)
    kernel("moe_sum", "composite", 3)
    kernel("moe_sum", "native", 2)
    kernel("moe_sum", "tuned", 1)
    kernel("bgmv_shrink", "tuned", 1)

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
    "released": "spec_version=1, load=serve_as_released",
    "tiered": "load=serve_in_tiers",
    "half_loaded": "load=lambda: (mark(1), serve_in_tiers(), 1 / 0)",
    "old_card": "load=lambda: mark(1), unserved=lambda: {0: 'there is no code for this card'}",
    "other_card": "load=lambda: mark(1), unserved=lambda: {1: 'there is no code for that card'}",
    "raising": "load=lambda: serve(lambda op: lambda *args: 1 / 0)",
    "elsewhere": "device_type='xpu', load=lambda: None",
    "future": "spec_version=SPEC_VERSION + 1",
    "no_device": "probe=lambda: 'there is no such card; plug one in'",
    "bad_probe": "probe=lambda: 1 / 0, describe=lambda: [][0]",
    "bad_load": "load=lambda: ctypes.CDLL('libabsent.so.1')",
}

_SCHEMAS = str(Path(__file__).parents[1] / "data" / "released-schemas.txt")
SOURCES = {
    name: _TEMPLATE.format(name=name, fields=fields, schemas=_SCHEMAS)
    for name, fields in _FIELDS.items()
} | {
    "bad_import": "import absent_runtime",
    "exits": "raise SystemExit('giving up')",
    "no_record": "backend = 'text'",
}
