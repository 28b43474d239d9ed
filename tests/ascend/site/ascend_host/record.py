"""Carries the kernels that the interpreter launched over to the process that compiles them."""

import importlib
import json
import os
from pathlib import Path

import torch
import triton.language as tl

VARIABLE = "ASCEND_HOST_LAUNCHES"  # names the file

# These take seconds to compile, and their buffers are as large in fp16 as in bf16.
_SLOW_TO_COMPILE = [f"kernels_ascend._{name}" for name in ("attention", "kv_cache", "sample")]

_noted = set()


def is_spared(module, dtypes):
    """Whether the gates leave out a module's kernels for a launch that has these dtypes' names."""
    every_type = os.environ.get("ASCEND_HOST_EVERY_TYPE") == "1"
    return module in _SLOW_TO_COMPILE and "float16" in dtypes and not every_type


def note(function, arguments, options):
    """Keeps one launch for each set of dtypes, constexpr values and compiler options."""
    kinds = function.__annotations__
    plain = {
        name: str(value.dtype).removeprefix("torch.") if torch.is_tensor(value) else value
        for name, value in arguments.items()
    }
    fixed = (value for name, value in plain.items() if kinds[name] in (tl.tensor, tl.constexpr))
    key = (function.__name__, *fixed, *options.items())
    if key not in _noted and VARIABLE in os.environ:
        _noted.add(key)
        line = [function.__module__, function.__name__, list(plain.values()), options]
        with open(os.environ[VARIABLE], "a") as file:
            file.write(json.dumps(line) + "\n")


def replay():
    """Launches each noted kernel again, on tensors with no memory."""
    for line in Path(os.environ[VARIABLE]).read_text().splitlines():
        module, name, plain, options = json.loads(line)
        if is_spared(module, plain):
            continue
        arguments = [
            torch.empty(1, dtype=getattr(torch, value), device="meta")
            if isinstance(value, str)
            else value
            for value in plain
        ]
        getattr(importlib.import_module(module), name)[1](*arguments, **options)
