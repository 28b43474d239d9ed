"""Stands in for `npu_grouped_matmul`: checks its documented limits, and computes its formula.

Both are as torch_npu 2.14 gives them for Atlas A2, with one input, one weight and one result. The
schema has only the options that are checked here, so that passing another fails.
"""

import functools
from itertools import pairwise

import torch

_SCHEMA = """npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor? group_list=None,
    int? split_item=0, int? group_type=None, int? group_list_type=0) -> Tensor[]"""


def _result(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
    """An empty result, after the checks that read no value."""
    (x,), (weight,) = x, weight
    assert split_item in (2, 3) and (group_type, group_list_type) == (0, 0)
    assert x.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    assert (x.dim(), weight.dim()) == (2, 3) and x.shape[1] == weight.shape[1]
    assert x.numel() and weight.numel()
    assert x.is_contiguous(), "x may not be transposed"
    stored = weight if weight.is_contiguous() else weight.mT
    assert stored.is_contiguous(), "the weight would be copied"
    assert max(x.shape[1], stored.shape[2]) < 65_536
    assert group_list.dtype == torch.int64 and group_list.shape == weight.shape[:1]
    assert len(group_list) <= 1024
    return [x.new_empty(len(x), weight.shape[2])]


def _multiply(x, weight, **options):
    (result,), bounds = _result(x, weight, **options), [0, *options["group_list"].tolist()]
    assert bounds == sorted(bounds) and bounds[-1] == len(result)
    for matrix, (start, end) in zip(weight[0], pairwise(bounds), strict=True):
        if end > start:
            result[start:end] = x[0][start:end].float() @ matrix.float()
    return [result]


@functools.cache
def stand_in():
    library = torch.library.Library("npu", "FRAGMENT")
    library.define(_SCHEMA)
    library.impl("npu_grouped_matmul", _multiply, "CPU")
    library.impl("npu_grouped_matmul", _result, "Meta")
    return library
