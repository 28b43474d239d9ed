"""Mends the interpreter of triton-ascend 3.2.0, so that passing in it means something.

As shipped it checks no address, truncates to bf16 and multiplies bf16's bits as integers, ignores
the declared types of a kernel's scalars, and patches the language again at every call.
"""

import dataclasses
import functools
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import mangle_type
from triton.triton_patch.language import semantic

from . import record, shortcuts

_builder = interpreter.interpreter_builder
_REDUCTIONS = {
    "_elementwise_max_default": np.maximum,
    "_elementwise_min": np.minimum,
    "_sum_combine": np.add,
}


class _Memory:
    """The addresses that the running kernel may touch: each tensor's first to its last."""

    def __init__(self):
        self.spans = []

    def admit(self, tensors):
        self.spans = []
        for tensor in tensors:
            if tensor.numel():
                last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
                end = tensor.data_ptr() + (last + 1) * tensor.element_size()
                self.spans.append((tensor.data_ptr(), end))

    def touch(self, addresses, mask):
        """The enabled addresses, which must all lie in one tensor."""
        addresses = addresses[mask]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            if not any(start <= low and high < end for start, end in self.spans):
                raise IndexError(f"{low:#x} to {high:#x} lies in none of the kernel's tensors")
        return addresses


_memory = _Memory()
_plain_type = functools.cache(interpreter._get_np_dtype)


def _numpy_type(kind):
    return _plain_type(tl.uint64 if kind.scalar.is_ptr() else kind.scalar)


def _read(addresses, mask, dtype, other=None):
    values = np.zeros(addresses.shape, dtype) if other is None else other.data.copy()
    addresses = _memory.touch(addresses, mask)
    enabled = np.ones(addresses.shape, bool)
    found = interpreter._interpreter.load(addresses, enabled, np.empty(len(enabled), dtype), dtype)
    values[mask] = found
    return values


def _write(addresses, values, mask):
    addresses = _memory.touch(addresses, mask)
    interpreter._interpreter.store(addresses, values[mask], np.ones(addresses.shape, bool))


def _load(self, pointers, mask, other, *hints):
    kind = pointers.get_element_ty()
    return TensorHandle(_read(pointers.data, mask.data, _numpy_type(kind), other), kind)


def _store(self, pointers, values, mask, *hints):
    _write(pointers.data, values.data, mask.data)


def _numbers(handle):
    """numpy has no bf16, so the interpreter holds its bits as uint16."""
    if handle.dtype.scalar.is_bf16():
        return np.left_shift(handle.data, 16, dtype=np.uint32).view(np.float32)
    return handle.data


def _cast(self, source, target):
    target, numbers = target.scalar, _numbers(source)
    if target.is_bf16():
        data = torch.tensor(numbers).bfloat16().view(torch.uint16).numpy()
    else:
        data = numbers.astype(_numpy_type(target))
    return TensorHandle(data, target)


def _dot(self, left, right, sums, *options):
    left, right = (_numbers(side).astype(np.float32, copy=False) for side in (left, right))
    return TensorHandle(sums.data + left @ right, sums.dtype.scalar)


def _binary(self, left, right, operation):
    if left.dtype.scalar.is_bf16():
        raise TypeError("the vector unit has no bf16 arithmetic: widen to fp32 first")
    return TensorHandle(operation(left.data, right.data), left.dtype.scalar)


def _reduce(self, inputs):
    """The interpreter does not recognise Ascend's max and min, and takes them a lane at a time."""
    reduction = _REDUCTIONS[self.combine_fn.__name__]
    (values,) = inputs
    data = values.handle.data
    result = reduction.reduce(data, self.axis, data.dtype, keepdims=self.keep_dims)
    return self.to_tensor(result, values.dtype)


@functools.cache
def _patch_language(patch=interpreter._patch_lang):
    patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    tl.tensor.__index__ = lambda self: self.handle.data.item()  # numpy deprecates int(vector)
    shortcuts.install(_read, _write)


def _argument(kind, value):
    """`value` as the compiled kernel would get it."""
    if kind is tl.constexpr:
        return value
    if kind is tl.tensor:
        kind, value = tl.str_to_ty(mangle_type(value)), value.data_ptr()
    elif kind is float:
        assert type(value) is float, "Triton would compile this argument as an integer"
        kind = tl.float32
    return tl.tensor(TensorHandle(np.array([value], _numpy_type(kind)), kind), kind)


def _launch(self, *values, **options):
    arguments = dict(zip(self.arg_names, values, strict=True))
    record.note(self.fn, arguments, options)
    _memory.admit(filter(torch.is_tensor, values))
    _patch_language()
    (programs,) = self.grid
    assert programs > 0
    _builder.set_grid_dim(programs, 1, 1)
    with np.errstate(all="ignore"):
        typed = [_argument(self.fn.__annotations__[name], v) for name, v in arguments.items()]
        # Last first: a result must not depend on the order, and this is the less obvious one.
        for program in reversed(range(programs)):
            _builder.set_grid_idx(program, 0, 0)
            self.fn(*typed)


def mend():
    InterpreterBuilder.create_masked_load = _load
    InterpreterBuilder.create_masked_store = _store
    InterpreterBuilder.cast_impl = _cast
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.binary_op = _binary
    semantic.compile_hint = lambda *hint: None
    interpreter.ReduceOps.apply_impl = _reduce
    interpreter.GridExecutor.__call__ = _launch
    interpreter._patch_lang = lambda function: None
    interpreter._get_np_dtype = _numpy_type
    # Its overflow checks take most of the time, and are dropped unless debugging anyway.
    _builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
