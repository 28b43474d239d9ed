"""The dtypes, sizes and index values that the tests sweep."""

import pytest
import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
HALVES = FLOATS[:2]
INDEX_TYPES = (torch.int32, torch.int64)
INF, NAN = float("inf"), float("nan")


def each(name, values):
    """Parametrises a test over dtypes, with short ids."""
    return pytest.mark.parametrize(name, values, ids=lambda value: str(value).split(".")[-1])


each_float = each("dtype", FLOATS)
each_index_type = each("index_type", INDEX_TYPES)


def ladder(top, steps=(1,)):
    """Sizes from 1 to `top` on both sides of wherever a backend may have put a threshold.

    These are the powers of two, their neighbours at each of `steps`, and the points halfway. A step
    of 8 keeps rows a multiple of 16 bytes, which gives a vectorised path a ragged last tile.
    """
    sizes = {top}
    for power in (2**exponent for exponent in range(top.bit_length())):
        sizes |= {power, power + power // 2}
        sizes |= {power + sign * step for step in steps for sign in (-1, 1)}
    return sorted(size for size in sizes if 1 <= size <= top)


def sweep(name, sizes, *, large_above):
    """Parametrises a test over two lists of sizes, the second marked `large`."""
    small = [size for size in sizes if size <= large_above]
    large = [size for size in sizes if size > large_above]
    return pytest.mark.parametrize(
        name,
        [pytest.param(small, id="small"), pytest.param(large, id="large", marks=pytest.mark.large)],
    )


def hostile_indices(limit, index_type):
    """Values outside [0, limit), among them those that look valid once truncated or scaled."""
    values = [-1, limit, -2, limit + 1, -limit - 1, 2**16, 2**24, 2**30, 2**31 - 1, -(2**31)]
    if index_type == torch.int64:
        values += [2**31, 2**32, 2**32 + 1, -(2**32), 1 - 2**32, 2**62, 2**63 - 1, -(2**63)]
    return [value for value in values if not 0 <= value < limit]


def every_bit_pattern(dtype):
    """All 65,536 values of a 16-bit type."""
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
