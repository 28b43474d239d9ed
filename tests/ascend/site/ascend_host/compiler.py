"""Takes kernels through Huawei's compiler, up to the last step, which comes only with CANN.

That covers the lowering of every operation, the split between cube and vector cores, and the plan
of their buffers. It needs a process without TRITON_INTERPRET.
"""

import contextlib
import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ascendnpuir
import triton
from triton._C.libtriton import ir
from triton.backends.ascend import compiler as stages
from triton.compiler import ASTSource

from .driver import TARGET

_PROGRAM = Path(ascendnpuir.__file__).with_name("bin") / "bishengir-compile"


class CompileError(Exception):
    pass


@dataclass(frozen=True)
class Specialisation:
    """One binary that Triton would build."""

    name: str
    source: ASTSource
    options: stages.NPUOptions

    def __str__(self):
        pointers = [kind for kind in self.source.signature.values() if kind.startswith("*")]
        return f"{self.name}({', '.join(map(str, [*pointers, *self.source.constants.values()]))})"


@contextlib.contextmanager
def collecting():
    """Inside, a launch stops where Triton would compile. Yields what for, by Triton's cache key."""
    found = {}

    def collect(*, key, fn, compile, **details):
        parts = (compile["signature"], compile["constants"], compile["configs"][0])
        options = stages.NPUOptions(**json.loads(compile["specialization_data"])["options"])
        found[fn.name, key] = Specialisation(fn.name, ASTSource(fn.jit_function, *parts), options)
        return True

    triton.JITFunction.cache_hook = collect
    try:
        yield found
    finally:
        triton.JITFunction.cache_hook = None


def lower(specialisation):
    """Triton's half: returns the kernel as Triton IR and as linalg."""
    backend, options = stages.AscendBackend(TARGET), specialisation.options
    context = ir.context()
    context.disable_multithreading()
    ir.load_dialects(context)
    hooks = backend.get_codegen_implementation(), backend.get_module_map()
    module = specialisation.source.make_ir(options, *hooks, context)
    pipeline, metadata = {}, dict(vars(options))
    backend.add_stages(pipeline, options)
    module = pipeline["ttir"](module, metadata)
    try:
        linalg = pipeline["ttadapter"](module, metadata)
    except subprocess.CalledProcessError as error:
        raise CompileError(f"{specialisation}: {error.stderr.decode()}") from None
    return str(module), stages._parse_linalg_metadata(linalg, metadata)[0]


def plan(specialisation, linalg):
    """Huawei's half, with the options that Triton gives it: returns the kernel as HIVM."""
    switches = {
        "auto-multi-buffer": specialisation.options.multibuffer,
        "auto-bind-sub-block": specialisation.options.enable_auto_bind_sub_block,
        "hfusion-compile": True,
        "hivm-compile": True,
        "triton-kernel-compile": True,
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in.mlir").write_text(linalg)
        command = [_PROGRAM, "in.mlir", "-o", "out", f"--target={TARGET.arch}", "--save-temps=kept"]
        command += [f"--enable-{switch}={state}" for switch, state in switches.items()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
        planned = folder / "kept" / "module.hivm.opt.mlir"
        finished = done.returncode == 0 or "External hivmc run fails" in done.stderr
        # After an overflow the compiler tries again without double buffering, which is no pass.
        if finished and planned.exists() and "overflow" not in done.stderr:
            return planned.read_text()
    raise CompileError(f"{specialisation}: {done.stderr}")
