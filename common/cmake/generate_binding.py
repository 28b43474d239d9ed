"""Writes the C++ that unpacks, checks and registers every op of kernels_common.

python generate_binding.py OUTPUT.cpp
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

COMMON = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(COMMON / "src"))
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # a build needs no vendor's plugin

from kernels_common import ALL_OPS, Op  # noqa: E402
from kernels_common._codegen import CPP, Checks  # noqa: E402

# By a parameter's kind and whether it is written: its type, and how Call takes it from the stack.
_MEMBERS = {
    ("Tensor", False): ("const Tensor&", 'input("{}")'),
    ("Tensor", True): ("Tensor&", 'output("{}")'),
    ("Tensor?", False): ("const Tensor&", 'optional_input("{}")'),
    ("Tensor?", True): ("Tensor&", 'optional_output("{}")'),
    ("Tensor[]", False): ("const TensorList", 'inputs("{}")'),
    ("int", False): ("const int64_t", "integer()"),
    ("float", False): ("const double", "number()"),
    ("bool", False): ("const bool", "flag()"),
}
_WEAK = '[[gnu::weak, gnu::visibility("hidden")]]'


def _struct_name(op: Op) -> str:
    return f"{op.name.title().replace('_', '')}Call"


def _struct(op: Op) -> Iterator[str]:
    name, checks = _struct_name(op), Checks(op.parameters, CPP)
    yield f"struct {name} final : TieredCall<{op.args}> {{"
    yield f'  explicit {name}(const uint64_t* stack) : TieredCall(stack, "{op.public_name}") {{}}'
    for parameter in op.parameters:
        kind, take = _MEMBERS[parameter.kind, parameter.written]
        yield f"  {kind} {parameter.name} = Call::{take.format(parameter.name)};"
    yield from (f"  int64_t {size} = 0;" for size in sorted(checks.sizes))
    yield from ("  Numbers outer{};", "  void check() {")
    yield from (f"    {line}" for line in checks.lines)
    yield from ("  }", "};")


def lines() -> Iterator[str]:
    yield from ("// Generated from the ops of kernels_common.", '#include "launch/types.h"')
    yield "namespace llm_kernels {"
    for args in dict.fromkeys(op.args for op in ALL_OPS.values()):
        yield f"struct {args};"
        yield f"{_WEAK} bool launch_tuned(const {args}&, Context&);"
        yield f"{_WEAK} void launch(const {args}&, Context&);"
    yield from ("}", '#include "binding/rows.h"', '#include "binding/tiers.h"')
    yield "namespace llm_kernels::binding {"
    for op in ALL_OPS.values():
        yield from _struct(op)
    yield from ("}", "#define LLM_KERNELS_BINDING")
    yield from (f'#include "launch/{path.name}"' for path in sorted(COMMON.glob("csrc/launch/*.h")))
    yield "namespace llm_kernels::binding {"
    for op in ALL_OPS.values():
        yield f'const Registration<{_struct_name(op)}> {op.name}_registration("{op.name}");'
    yield "}"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("\n".join(lines()) + "\n")
