"""No function asks torch to cast to, fill or copy fp8: CANN has no such kernel on A2 or A3."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llm_kernels.compat import sglang, vllm

from .compare import assert_all_same_bits
from .samples import each_sample, sample

FP8 = torch.float8_e4m3fn, torch.float8_e4m3fnuz


class OnlyOurOpsWriteFp8(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace != "llm_kernels" and not func.is_view and "empty" not in func.name():
            written = [leaf.dtype for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
            assert not set(written) & set(FP8), f"{func} writes fp8"
        return result


@each_sample
def test_every_op(rig, name):
    call = sample(rig, name, 3)
    tensors = call.tensors(rig.device)
    with OnlyOurOpsWriteFp8():
        call(tensors)


DROP_INS = {
    "padded": lambda x: vllm.scaled_fp8_quant(x, num_token_padding=17),
    "padded, static": lambda x: vllm.scaled_fp8_quant(x, x.new_ones(1), 17),
    "padded, per token": lambda x: vllm.scaled_fp8_quant(x, None, 17, None, True),
    "padded by SGLang": lambda x: sglang.scaled_fp8_quant(x, None, 17),
    "groups": lambda x: vllm.per_token_group_quant_fp8(
        x.view(2, -1, 128), 64, column_major_scales=True
    ),
    "norm": lambda x: vllm.rms_norm_dynamic_per_token_quant(x, x[0], 1e-6, FP8[0]),
}


@pytest.mark.parametrize("name", DROP_INS)
def test_drop_ins_that_allocate(rig, name):
    x = rig.normal(4, 128).to(rig.device)
    with OnlyOurOpsWriteFp8():
        codes, *_ = DROP_INS[name](x)
    assert codes.dtype in FP8


@pytest.mark.compile
def test_padding_with_bytes_compiles(rig):
    function = DROP_INS["padded, per token"]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 5):
        x = rig.normal(tokens, 128).to(rig.device)
        assert_all_same_bits(compiled(x), function(x))


@pytest.mark.parametrize(
    "write",
    [
        lambda: torch.ones(2).to(FP8[0]),
        lambda: torch.zeros(2, dtype=FP8[1]),
        lambda: torch.empty(2, dtype=FP8[0]).fill_(1),
        lambda: torch.empty(2, dtype=FP8[0]).copy_(torch.ones(2)),
    ],
)
def test_a_write_is_caught(write):
    with OnlyOurOpsWriteFp8(), pytest.raises(AssertionError, match="writes fp8"):
        write()
