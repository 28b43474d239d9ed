"""`llm-kernels check` passes a right backend, and catches faults planted in each op."""

import json

import pytest
import torch
from conformance.calls import Intercept
from torch import Tensor
from torch.nn.functional import gelu, silu
from torch.overrides import TorchFunctionMode

from kernels_common import ALL_OPS
from llm_kernels._cli import check, main


@pytest.fixture
def status(monkeypatch, capsys):
    """What `check` says of an op whose kernel is `kernel(op, arguments by name)`."""
    monkeypatch.setattr(check, "_TOKEN_COUNTS", ())
    monkeypatch.setattr(check.doctor, "findings", dict)
    monkeypatch.setattr(check.doctor, "as_text", str)

    def status(name, kernel):
        def handler(op, args):
            call = dict(zip((p.name for p in op.parameters), op.completed(args), strict=True))
            kernel(op, call) if op.name == name else right(op, call)

        with Intercept(handler):
            code = main(["check", "--json", "--device=cpu", f"--op={name}"])
        (found,) = (op for op in json.loads(capsys.readouterr().out)["ops"] if op["name"] == name)
        assert code == (found["status"] == "failed")
        assert not any("Error" in fault for fault in found["faults"]), found
        return found["status"]

    return status


def right(op, call):
    op.reference(*call.values())


def misread(value):
    if isinstance(value, list):
        return [*value[:-1], misread(value[-1])]
    if isinstance(value, Tensor) and (not value.is_floating_point() or value.itemsize == 1):
        return value.flatten().roll(1).view(value.shape)
    return not value if isinstance(value, bool) else value if value is None else value * 1.25


@pytest.mark.parametrize("name", ALL_OPS)
def test_every_argument_and_every_output_counts(name, status):
    assert status(name, right) == "ok"
    for parameter in (p for p in ALL_OPS[name].parameters if p.kind != "int"):

        def kernel(op, call, key=parameter.name, written=parameter.written):
            lost = written and call[key] is not None
            right(op, call | {key: call[key].clone() if lost else misread(call[key])})

        assert status(name, kernel) == "failed", parameter.name


class Swap(TorchFunctionMode):
    def __init__(self, old, new):
        super().__init__()
        self.old, self.new = old, new

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (self.new if function is self.old else function)(*args, **(kwargs or {}))


def sort_ties_backwards(x, **options):
    values, order = x.flip(-1).sort(**options)
    return torch.return_types.sort((values, x.shape[-1] - 1 - order))


NORMS = " ".join(name for name in ALL_OPS if "norm" in name)
LINEAR = "linear fp8_linear int4_linear mxfp4_linear"
EXPERTS = "moe_experts fp8_experts int4_experts mxfp4_experts"
AMAX = "fp8_quant_per_tensor fp8_quant_per_token per_group_fp8_quant silu_and_mul_fp8_quant"
# Ops, a function in their reference, and what a wrong kernel might compute in its place.
FORMULAS = [
    ("silu_and_mul silu_and_mul_fp8_quant", silu, lambda x, inplace: x),
    ("silu_and_mul silu_and_mul_fp8_quant", silu, lambda x, inplace: gelu(x)),
    ("gelu_and_mul", torch.erfc, lambda x: 2 * torch.sigmoid(-2.407 * x)),
    (NORMS, Tensor.square_, Tensor.abs),
    (AMAX, Tensor.abs, Tensor.clone),
    ("fp8_quant_blocks", Tensor.__floordiv__, lambda x, size: (x - 1).clamp(min=0) // size),
    ("fp8_quant_static", Tensor.clamp_, lambda x, low, high: x.clamp(low, high).trunc()),
    ("awq_dequantize", torch.arange, lambda *a, **k: torch.arange(*a, **k).flip(0)),
    ("rotary_embedding mrope", Tensor.chunk, lambda *a, **k: Tensor.chunk(*a, **k)[::-1]),
    ("topk_softmax", Tensor.softmax, lambda x, dim: (x * 1.01).softmax(dim)),
    ("topk_sigmoid grouped_topk moe_route", Tensor.exp_, Tensor.exp2_),
    ("grouped_topk moe_route", Tensor.topk, lambda x, k: x.topk(1)),
    ("moe_align_block_size moe_route", Tensor.sort, sort_ties_backwards),
    ("paged_attention", Tensor.tanh_, lambda x: x.clamp_(-1, 1)),
    ("paged_attention", Tensor.exp_, Tensor.exp2_),
    ("merge_attention", Tensor.softmax, lambda x, dim: (x * 1.05).softmax(dim)),
    ("write_kv_cache norm_rotary_cache", Tensor.__and__, lambda low, high: high),
    ("moe_sum moe_weighted_sum", Tensor.unbind, lambda x, dim: x.unbind(dim)[:-1]),
    (f"{LINEAR} {EXPERTS}", silu, lambda x, inplace: gelu(x)),
    (LINEAR, torch.addmm, lambda bias, x, y: bias + x[:, 1:] @ y[1:]),
    (EXPERTS, torch.baddbmm, lambda bias, x, y: bias + x[..., 1:] @ y[:, 1:]),
    ("int4_linear mxfp4_linear int4_experts mxfp4_experts", torch.stack,
     lambda pair, dim: torch.stack(pair[::-1], dim)),
    ("fp8_linear fp8_experts", Tensor.__floordiv__, lambda x, size: x // (2 * size)),
    ("bgmv_shrink sgmv_shrink bgmv_expand sgmv_expand add_lora", Tensor.matmul,
     lambda x, y: x[:, 1:] @ y[1:]),
]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "old", "new"), [(name, *swap) for names, *swap in FORMULAS for name in names.split()]
)
def test_a_wrong_formula(name, old, new, status):
    def kernel(op, call):
        with Swap(old, new):
            right(op, call)

    assert status(name, kernel) == "failed"
