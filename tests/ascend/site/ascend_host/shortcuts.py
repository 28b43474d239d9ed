"""Makes the interpreter quick enough for the conformance suite.

Most of its time goes to working out types, again for every operation. Here an operation's first
use with each set of operand types takes that way. If plain numpy gives the same bits, later uses
with those types take numpy.
"""

import functools

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_BINARY = {
    "__sub__": np.subtract,
    "__mul__": np.multiply,
    "__and__": np.bitwise_and,
    "__or__": np.bitwise_or,
    "__lshift__": np.left_shift,
    "__rshift__": np.right_shift,
    "__lt__": np.less,
    "__le__": np.less_equal,
    "__gt__": np.greater,
    "__ge__": np.greater_equal,
    "__eq__": np.equal,
    "__rmul__": np.multiply,
}


def _kind(value):
    if type(value) is tl.tensor:
        return value.dtype.name, value.handle.data.shape, len(value.shape)
    if type(value) is tuple:
        return repr(value)
    return type(value), (value.name if isinstance(value, tl.dtype) else None)


def _numbers(value):
    return value.handle.data if type(value) is tl.tensor else value


def _shortcut(usual, choose):
    """`choose(result, *operands)` gives a numpy function of the operands' data, or None."""
    known = {}

    def learn(operands):
        result = usual(*operands)
        quick = choose(result, *operands)
        if quick:
            want, got = result.handle.data, quick(*map(_numbers, operands))
            if (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes()):
                return result, (quick, dict(vars(result)), result.handle.dtype)
        return result, None

    def call(*operands, **options):
        if options:
            return usual(*operands, **options)
        key = tuple(map(_kind, operands))
        if key not in known:
            result, known[key] = learn(operands)
            return result
        if known[key] is None:
            return usual(*operands)
        quick, fields, dtype = known[key]
        result = object.__new__(tl.tensor)
        result.__dict__.update(fields, handle=TensorHandle(quick(*map(_numbers, operands)), dtype))
        return result

    return call


def _is_plain(operand):
    """Whether numpy takes its data for the numbers that Triton does, and promotes them alike."""
    if type(operand) is tl.tensor:
        return operand.dtype.name in ("int1", "int32", "int64", "fp32")
    return type(operand) in (int, float)


def _elementwise(function):
    return lambda result, *operands: function if all(map(_is_plain, operands)) else None


def _addition(result, left, right):
    if left.dtype.is_ptr() and _is_plain(right):
        size = left.dtype.element_ty.primitive_bitwidth // 8
        return lambda start, steps: start + np.multiply(steps, size, dtype=np.int64).view(np.uint64)
    return _elementwise(np.add)(result, left, right)


def _conversion(result, source, target):
    dtype = result.handle.data.dtype
    if source.dtype.is_bf16() or target.is_bf16():
        return None
    return lambda data, target: data.astype(dtype)


def _new_axis(result, source, index):
    shape = result.handle.data.shape
    return lambda data, index: data.reshape(shape)


def install():
    """Call this once the interpreter has patched the language."""
    choices = {name: _elementwise(function) for name, function in _BINARY.items()}
    choices |= {"__add__": _addition, "to": _conversion, "__getitem__": _new_axis}
    for name, choose in choices.items():
        setattr(tl.tensor, name, _shortcut(getattr(tl.tensor, name), choose))
    tl.minimum = _shortcut(tl.minimum, _elementwise(np.minimum))
    tl.where = _shortcut(tl.where, _elementwise(np.where))
    tl.arange = _by_value(tl.arange)


def _by_value(function):
    """Tensors never change, so one serves for all calls with the same constants."""
    cached = functools.cache(function)
    return lambda *constants: cached(*(getattr(each, "value", each) for each in constants))
