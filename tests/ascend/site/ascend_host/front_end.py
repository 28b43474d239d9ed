"""Takes kernels through upstream Triton's front end, on which triton-ascend builds from 3.2.1 on.

It needs a process whose `triton` is upstream's. Of what triton-ascend adds, only the options and
the one cast that the kernels use are declared here, so any other use of its extensions fails.
"""

import contextlib
import inspect
from dataclasses import dataclass
from unittest import mock

import triton
import triton.language as tl
from triton._C.libtriton import ir, passes
from triton.backends import Backend, backends
from triton.backends.compiler import BaseBackend

from kernels_ascend._launch import Kernel

from .driver import TARGET


@dataclass(frozen=True)
class _Options:
    multibuffer: bool = True
    # The rest are what the front end reads, with triton-ascend's values.
    debug: bool = False
    sanitize_overflow: bool = True
    instrumentation_mode: str = ""
    num_warps: int = 4
    num_ctas: int = 1
    cluster_dims: tuple = (1, 1, 1)
    arch: str = TARGET.arch
    allowed_dot_input_precisions: tuple = ("ieee", "hf32")
    default_dot_input_precision: str = "ieee"
    max_num_imprecise_acc_default: int = 0

    def hash(self):
        return repr(self)


def _simplify(module, metadata):
    """The passes verify the module before and after they run."""
    manager = ir.pass_manager(module.context)
    passes.common.add_inliner(manager)
    passes.common.add_canonicalizer(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, *([] if triton.__version__ == "3.2.0" else ["simplify"]))
    metadata["name"] = "kernel"
    return module


class _Compiler(BaseBackend):
    """Stops at Triton IR."""

    binary_ext = "ttir"

    @staticmethod
    def supports_target(target):
        return target == TARGET

    def parse_options(self, options):
        return _Options(**{name: options[name] for name in options.keys() & vars(_Options())})

    def add_stages(self, stages, *options):
        stages["ttir"] = _simplify

    def get_codegen_implementation(self, *options):
        return {"min_dot_size": lambda *operands: (1, 1, 1)}

    def get_module_map(self):
        return {}

    def load_dialects(self, context):
        pass

    def pack_metadata(self, metadata):
        return ()

    def hash(self):
        return TARGET.arch


def _with_overflow_mode(cast):
    """triton-ascend gives this option to the method `cast`, but not to `tl.cast`."""

    @tl.core.builtin
    def extended(*arguments, overflow_mode=None, _builder=None, _semantic=None):
        assert overflow_mode is None or overflow_mode.value in ("trunc", "saturate")
        given = {"_builder": _builder, "_semantic": _semantic}
        wanted = given.keys() & inspect.signature(cast).parameters
        return cast(*arguments, **{name: given[name] for name in wanted})

    return extended


@contextlib.contextmanager
def compiling():
    """Inside, a launch compiles its kernel and stops. Yields the kernels' names, by hash."""
    found = {}

    def launcher(kernel, programs):
        def launch(*arguments, **options):
            compiled = kernel._jitted.warmup(*arguments, grid=(programs,), **options)
            found[compiled.hash] = kernel._jitted.__name__

        return launch

    with (
        mock.patch.dict(backends, ascend=Backend(_Compiler, None)),
        mock.patch.object(tl.tensor, "cast", _with_overflow_mode(tl.cast)),
        mock.patch.object(Kernel, "__getitem__", launcher),
    ):
        yield found
