"""A bad call raises the same error from the backend, the Python checks and tracing, and writes
nothing. `verdict` asserts the agreement and the untouched memory for every call made here."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import llm_kernels as K
from kernels_common import ALL_OPS
from llm_kernels.compat import vllm

from .bad_calls import BAD
from .cases import FLOATS
from .compare import assert_all_same_bits
from .good_calls import GOOD, TOKENS, t
from .verdicts import arguments, memory_of, outputs_of, parameter_of, refusal, tensor_specs, verdict

DTYPES = [
    getattr(torch, name)
    for name in (
        *("float16", "bfloat16", "float32", "float64", "complex64", "bool"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    )
]

every_op = pytest.mark.parametrize("op", ALL_OPS)


@every_op
def test_the_good_call_runs_and_changes_every_output(op, device):
    values = arguments(op, {}, lambda spec: spec.make(device))
    for position, parameter in enumerate(ALL_OPS[op].parameters):
        value = values[parameter.name]
        if parameter.distinct:
            value.copy_(torch.arange(len(value)))
        elif not parameter.written and getattr(value, "dtype", None) in FLOATS:
            value.add_(position + 1)  # or a mean of the inputs would be what the outputs hold
    before = {name: memory_of(values[name]) for name in outputs_of(op)}
    ALL_OPS[op].check_indices(*values.values())
    ALL_OPS[op].overload(*values.values())
    for name, memory in before.items():
        assert not torch.equal(memory_of(values[name]), memory), name


@pytest.mark.parametrize(("op", "changes", "error"), BAD, ids=[f"{op}-{e}" for op, _, e in BAD])
def test_table(op, changes, error, device):
    assert verdict(op, changes, device) == error


@pytest.mark.large
@every_op
def test_tracing_gives_the_same_errors(op, device):
    def fake(spec):
        strides = spec.strides or torch.empty(spec.shape, device="meta").stride()
        return torch.empty_strided(spec.shape, strides, dtype=spec.dtype, device=device)

    rows = [row[1:] for row in BAD if row[0] == op and "overlap" not in row[2]]
    for changes in ({name: t(torch.float64, 3)} for name in tensor_specs(op)):
        rows.append((changes, verdict(op, changes, device)))
    with FakeTensorMode():
        for changes, error in rows:
            args = arguments(op, changes, fake).values()
            assert refusal(ALL_OPS[op].overload, *args) == f"{ALL_OPS[op].public_name}: {error}"


@pytest.mark.large
@every_op
def test_checks_take_a_token_count_that_depends_on_data(op, device):
    """Any branch on such a size raises, so this shows that no check specialises the count."""
    shapes = ShapeEnv()
    tokens = shapes.create_unbacked_symint()
    torch._check(tokens >= 0)

    def fake(spec):
        shape = [tokens if size == TOKENS else size for size in spec.shape]
        return torch.empty(shape, dtype=spec.dtype, device=device)

    with FakeTensorMode(shape_env=shapes):
        ALL_OPS[op].overload(*arguments(op, {}, fake).values())
    assert not shapes.guards
    assert not tokens.node.expr.is_number


@pytest.mark.large
@every_op
def test_dtypes(op, device):
    allowed = {dtype for p in ALL_OPS[op].parameters if p.tensor for dtype in p.tensor.dtypes}
    for name, spec in tensor_specs(op).items():
        for dtype in DTYPES:
            error = verdict(op, {name: replace(spec, dtype=dtype)}, device)
            if dtype not in allowed:
                assert error.startswith(f"{name} must have"), (name, error)
                assert error.endswith(f"got {str(dtype).removeprefix('torch.')}")


@every_op
def test_too_many_dimensions(op, device):
    for name, spec in tensor_specs(op).items():
        shape = [2] * (7 - len(spec.shape)) + list(spec.shape)
        error = verdict(op, {name: t(spec.dtype, *shape)}, device)
        assert error.startswith(f"{name} must have"), error
        assert error.endswith(f"got shape {shape}")


@every_op
def test_one_tensor_with_another_token_count(op, device):
    for name, spec in tensor_specs(op).items():
        if spec.shape[0] == TOKENS:
            changes = {name: t(spec.dtype, 2 * TOKENS + 1, *spec.shape[1:])}
            assert " must have " in verdict(op, changes, device), name


@every_op
def test_devices(op, device):
    other = torch.device("meta" if device.type == "cpu" else "cpu")
    for name, spec in tensor_specs(op).items():
        error = verdict(op, {name: spec.make(other)}, device)
        assert " must be on the device of " in error
        assert all(word in error for word in (name, str(device), str(other))), error


@every_op
def test_none_for_a_required_tensor(op, device):
    for argument in ALL_OPS[op].parameters:
        if argument.kind == "Tensor":
            error = verdict(op, {argument.name: None}, device)
            assert error == f"{argument.name} must be a tensor, got None"


@every_op
def test_last_strides(op, device):
    for name, spec in tensor_specs(op).items():
        strides = [2 * stride for stride in spec.make("cpu").stride()]
        error = verdict(op, {name: replace(spec, strides=tuple(strides))}, device)
        if parameter_of(op, name).tensor.strides == "any" or spec.shape[-1] == 1:
            assert error is None
        else:
            got = f"shape {list(spec.shape)} with strides {strides}"
            assert error == f"{name} must have a last stride of 1, got {got}"


@every_op
def test_sparse_tensors(op, device):
    """The dispatcher hands these to no backend, so the call is made in the usual way."""
    for name, spec in tensor_specs(op).items():
        sparse = torch.ones(spec.shape).to_sparse()
        args = arguments(op, {name: sparse}, lambda spec: spec.make("cpu")).values()
        error = (
            f"{ALL_OPS[op].public_name}: {name} must have a strided layout, got torch.sparse_coo"
        )
        assert refusal(ALL_OPS[op].overload, *args) == error


def _random_change(value, rng):
    if isinstance(value, (bool, float)):
        return type(value)(not value)
    if isinstance(value, int):
        return rng.choice([-1, 0, 1, value - 1, value + 1, 2 * value])
    shape = list(value.shape)
    place = rng.randrange(len(shape))
    match rng.randrange(5):
        case 0:
            return replace(value, dtype=rng.choice(DTYPES))
        case 1:
            return replace(value, strides=tuple(rng.choice([0, 1, 3, 40]) for _ in shape))
        case 2:
            shape[place] = rng.choice([0, 1, shape[place] - 1, shape[place] + 1])
        case 3:
            shape.insert(place, rng.choice([1, 2]))
        case 4:
            del shape[place]
    return t(value.dtype, *shape)


@pytest.mark.large
@every_op
def test_random_changes_get_the_same_verdict(op, device):
    """With several faults at once, both sides must also name the same one first."""
    rng = random.Random(op)
    values = {name: value for name, value in GOOD[op].items() if not isinstance(value, list)}
    values |= tensor_specs(op)
    verdicts = set()
    for _ in range(150):
        names = rng.sample(sorted(values), rng.randint(1, min(3, len(values))))
        changes = {name: _random_change(values[name], rng) for name in names}
        verdicts.add(verdict(op, changes, device))
    assert None in verdicts
    assert len(verdicts) > 20


@pytest.mark.parametrize(
    ("function", "shape", "args", "options", "error"),
    [
        (K.rms_norm, (), (None, 1e-6), {}, "input must have shape"),
        (K.silu_and_mul, (), (), {}, "input must have shape"),
        (K.silu_and_mul, (2, 5), (), {}, r"input must have shape \[..., 2 \* width\]"),
        (K.gelu_and_mul, (2, 4), (), {"approximate": "erf"}, "approximate must be 'none' or"),
        (K.per_group_fp8_quant, (128,), (), {}, "input must have shape"),
        (K.per_group_fp8_quant, (2, 8), (0,), {}, "group_size must be from 1"),
        (K.per_group_fp8_quant, (2, 8), (-4,), {}, "group_size must be from 1"),
        (K.silu_and_mul_fp8_quant, (2, 128), (), {}, "group_size must divide the 64 columns"),
        (K.fused_add_rms_norm_fp8_quant, (), (None, None, 1e-6), {}, "input must have shape"),
        *(
            (K.fused_add_rms_norm_fp8_quant, (2, 8), (None, None, 1e-6), options, message)
            for options, message in (
                (dict(group_size=3), "group_size must divide the 8 columns"),
                (dict(group_size=4, scale_ub=torch.ones(1)), "scale_ub must be None"),
                (dict(group_size=4, weight_offset=1.0), "weight_offset must be 0 with no weight"),
                (dict(column_major_scales=True), "group_size must be given"),
                (dict(power_of_two_scales=True), "group_size must be given"),
            )
        ),
        (K.topk_sigmoid, (2, 8), (-1,), {}, "k must be from 1 to 8"),
        (K.moe_route, (8,), (2,), {"block_size": 4}, "logits must have shape"),
        (K.moe_route, (2, 8), (2,), {"block_size": 2**30}, "ids must fit 2147483647 slots"),
        (K.moe_align_block_size, (2,), (), dict(num_experts=-1, block_size=4), "num_experts must"),
        (K.moe_align_block_size, (2,), (), dict(num_experts=2, block_size=0), "block_size must"),
        (K.rms_norm, (8,), (None, 0.0), {"weight_offset": 1.0}, "weight must be a tensor"),
        (K.moe_route, (2, 8), (2,), {"block_size": 0}, "block_size must be from 1"),
        (K.moe_route, (2, 8), (2,), {"block_size": 4, "scoring": "relu"}, "scoring must be 'soft"),
    ],
)
def test_functions_that_allocate_name_the_fault(function, shape, args, options, error, device):
    with pytest.raises(RuntimeError, match=f"^{function.__name__}: {error}"):
        function(torch.ones(shape, device=device), *args, **options)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: K.rms_norm(x, None, "0"), "rms_norm: eps must be a number, got str"),
        (lambda x: K.rms_norm([1.0], None, 0.0), "rms_norm: input must be a tensor, got list"),
        (lambda x: K.rms_norm(x, 1.0, 0.0), "weight must be a tensor or None, got float"),
        (lambda x: K.moe_sum(np.ones((1, 2, 3))), "moe_sum: input must be a tensor, got ndarray"),
        (lambda x: K.topk_softmax(x, 2.0), "topk_softmax: k must be an integer, got float"),
        (lambda x: K.topk_softmax(x, 2, out=x[0]), "out must be a tuple of 2 tensors or None"),
        (lambda x: K.add_lora(x, x, [1], [x], x), "a must be a tensor or a list in which each is"),
        (lambda x: vllm.rms_norm(x, x, None, None), "rms_norm: eps must be a number, got None"),
        (lambda x: vllm.moe_sum(x, [x]), "moe_sum: out must be a tensor, got list"),
    ],
)
def test_an_argument_of_the_wrong_python_type(call, error, device):
    with pytest.raises(RuntimeError, match=error) as caught:
        call(torch.ones(2, 8, device=device))
    assert caught.value.__suppress_context__


def test_numpy_scalars(device):
    x, two = torch.arange(16.0, device=device).view(2, 8), np.int64(2)
    for function, args, options in [
        (K.moe_route, (x, two), {"block_size": np.int64(16), "scale": np.float32(2)}),
        (
            K.moe_align_block_size,
            (x.int(),),
            {"num_experts": np.uint8(200), "block_size": np.uint8(16)},
        ),
        (K.per_group_fp8_quant, (x, two), {"power_of_two_scales": np.True_}),
    ]:
        plain = [value.item() if isinstance(value, np.generic) else value for value in args]
        want = function(*plain, **{name: value.item() for name, value in options.items()})
        assert_all_same_bits(function(*args, **options), want)
