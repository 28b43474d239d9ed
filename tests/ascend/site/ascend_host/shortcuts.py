"""Makes the interpreter quick enough for the conformance suite.

Most of its time goes to working out types, again for every operation. Here an operation's first
use with each set of operand types takes that way. If plain numpy gives the same bits, later uses
with those types take numpy.
"""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_BINARY = {
    "__sub__": np.subtract,
    "__mul__": np.multiply,
    "__and__": np.bitwise_and,
    "__or__": np.bitwise_or,
    "__xor__": np.bitwise_xor,
    "__lshift__": np.left_shift,
    "__rshift__": np.right_shift,
    "__lt__": np.less,
    "__le__": np.less_equal,
    "__gt__": np.greater,
    "__ge__": np.greater_equal,
    "__eq__": np.equal,
    "__ne__": np.not_equal,
    "__rmul__": np.multiply,
    "__radd__": np.add,
    "__rsub__": lambda right, left: left - right,
    "__truediv__": np.divide,
    "__floordiv__": lambda left, right: (left - np.fmod(left, right)) // right,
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
    """`choose(result, *operands)` gives a numpy function of the operands' data, or None.

    Both also get the options, of which those that are no tensors count by their value.
    """
    known = {}

    def learn(operands, options):
        result = usual(*operands, **options)
        quick = choose(result, *operands, **options)
        if quick:
            want = result.handle.data
            got = quick(*map(_numbers, operands), *map(_numbers, options.values()))
            if (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes()):
                return result, (quick, dict(vars(result)), result.handle.dtype)
        return result, None

    def call(*operands, **options):
        key, data = [], []
        for each in operands:
            if type(each) is tl.tensor:
                data.append(numbers := each.handle.data)
                key += each.dtype.name, numbers.shape, len(each.shape)
            else:
                data.append(each)
                key.append(_kind(each))
        for name, each in options.items():
            data.append(_numbers(each))
            key += name, _kind(each) if type(each) is tl.tensor else each
        found = known.get(key := tuple(key), False)
        if found is False:
            result, known[key] = learn(operands, options)
            return result
        if found is None:
            return usual(*operands, **options)
        quick, fields, dtype = found
        result = object.__new__(tl.tensor)
        result.__dict__ = {**fields, "handle": TensorHandle(quick(*data), dtype)}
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


def _conversion(result, source, target, bitcast=False):
    dtype = result.handle.data.dtype
    if bitcast:
        return lambda data, target, bitcast: data.view(dtype)
    if source.dtype.is_bf16() or target.is_bf16():
        return (lambda data, target: data) if source.dtype == target else None
    return lambda data, target, *bitcast: data.astype(dtype)


def _extreme(function):
    """The interpreter passes NaN on, whatever `propagate_nan` says."""
    quick = _elementwise(lambda left, right, *propagate_nan: function(left, right))
    return lambda result, left, right, propagate_nan=None: quick(result, left, right)


def _selection(result, *operands):
    dtype = result.handle.data.dtype
    quick = _elementwise(lambda *data: np.where(*data).astype(dtype, copy=False))
    return quick(result, *operands)


def _loading(read):
    """Only for the two forms that the kernels have."""

    def choose(result, pointers, **options):
        dtype = result.handle.data.dtype
        if not options:
            return lambda addresses: read(addresses, np.ones(addresses.shape, bool), dtype)
        if list(options) == ["mask", "other"] and type(options["other"]) is int:
            fits = options["mask"].handle.data.shape == pointers.handle.data.shape
            if fits and options["other"] == 0:
                return lambda addresses, mask, other: read(addresses, mask, dtype)
        return None

    return choose


def _storing(usual, write):
    """A store has nothing to work out if its types and shapes all agree."""

    def store(pointers, values, mask=None):
        if mask is not None and values.dtype == pointers.dtype.element_ty:
            addresses, data, enabled = pointers.handle.data, values.handle.data, mask.handle.data
            if addresses.shape == data.shape == enabled.shape:
                return write(addresses, data, enabled)
        return usual(pointers, values, mask=mask)

    return store


def _new_axis(result, source, index):
    shape = result.handle.data.shape
    return lambda data, index: data.reshape(shape)


def install(read, write):
    """Call this once the interpreter has patched the language. The arguments access memory."""
    choices = {name: _elementwise(function) for name, function in _BINARY.items()}
    choices |= {"__add__": _addition, "to": _conversion, "__getitem__": _new_axis}
    for name, choose in choices.items():
        setattr(tl.tensor, name, _shortcut(getattr(tl.tensor, name), choose))
    tl.minimum = _shortcut(tl.minimum, _extreme(np.minimum))
    tl.maximum = _shortcut(tl.maximum, _extreme(np.maximum))
    tl.where = _shortcut(tl.where, _selection)
    tl.load, tl.store = _shortcut(tl.load, _loading(read)), _storing(tl.store, write)
    tl.arange, tl.zeros = _by_value(tl.arange), _by_value(tl.zeros)


def _by_value(function):
    """Tensors never change, so one serves for all calls with the same constants."""
    known = {}

    def call(*constants):
        key = tuple(map(_constant, constants))
        if key not in known:
            known[key] = function(*constants)
        return known[key]

    return call


def _constant(value):
    if isinstance(value, (tuple, list)):
        return tuple(map(_constant, value))
    return value.name if isinstance(value, tl.dtype) else getattr(value, "value", value)
