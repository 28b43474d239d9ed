"""Serves CPU tensors with the GPU kernels, on the SYCL CPU device."""

import os
from pathlib import Path

from kernels_common import SPEC_VERSION, Backend, native


def _load():
    # The CPU runtime compiles each kernel at its first launch, which takes longer than all of its
    # small cases. Vectorising without optimising again takes a third of the time.
    os.environ.setdefault("SYCL_PROGRAM_APPEND_COMPILE_OPTIONS", "-cl-opt-disable")
    os.environ.setdefault("CL_CONFIG_CPU_O0_VECTORIZATION", "true")
    native.load_library(Path(__file__).with_name("libkernels_portable.so"))


backend = Backend(
    name="portable",
    device_type="cpu",
    spec_version=SPEC_VERSION,
    probe=native.torch_problem,
    load=_load,
)
