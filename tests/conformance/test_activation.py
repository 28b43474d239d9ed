"""silu_and_mul and gelu_and_mul, against float64."""

import math

import pytest
import torch

import llm_kernels as K

from .calls import Call
from .cases import FLOATS, INF, NAN, each, each_float, every_bit_pattern, ladder, sweep
from .compare import FP32_EPS, assert_all, assert_same_values
from .layouts import outer_views

FUNCTIONS = {
    "silu": (K.silu_and_mul, {}),
    "gelu": (K.gelu_and_mul, {}),
    "gelu_tanh": (K.gelu_and_mul, {"approximate": "tanh"}),
}
TINY = torch.finfo(torch.float32).tiny

each_activation = pytest.mark.parametrize("name", FUNCTIONS)


def activation(name, gate):
    """The float64 activation, and a bound on the error of an fp32 one. Each is x times a share."""
    x = gate.double()
    if name == "gelu":
        share = torch.erfc(-x / math.sqrt(2)) / 2
    else:
        share = (x if name == "silu" else math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid()
    # An exponential turns the absolute error of its argument into a relative one.
    roundings = (64 if name == "gelu" else 16) - 4 * share.clamp(min=TINY).log()
    error = share * roundings * FP32_EPS + 2.0**-120  # below which the share may flush to 0
    if name == "gelu" and gate.dtype == torch.float32:
        error += 2 * FP32_EPS  # as 1 + erf gives
    return x * share, x.abs() * error + TINY


def assert_gated(name, got, x):
    """`got` is the rounded product of `up` and a rounded activation that is within its bound."""
    gate, up = x.tensor_split(2, -1)
    exact, error = activation(name, gate)
    top = torch.finfo(x.dtype).max  # an activation is never larger than its argument
    ends = [(exact + sign * error).clamp(-top, top).float().to(x.dtype) * up for sign in (-1, 1)]
    low, high = torch.minimum(*ends), torch.maximum(*ends)
    assert (got.dtype, got.shape) == (x.dtype, gate.shape)
    assert_all(
        (low <= got) & (got <= high), "out of bounds", got=got, gate=gate, low=low, high=high
    )


def run(rig, name, x):
    function, options = FUNCTIONS[name]
    out = rig.output(*x.shape[:-1], x.shape[-1] // 2, dtype=x.dtype)
    return rig.run(Call(function, x, **options, out=out))[0]


def check_random(rig, name, *shape):
    x = rig.normal(*shape[:-1], 2 * shape[-1], dtype=rig.random.choice(FLOATS), std=2.0)
    assert_gated(name, run(rig, name, x), x)


@pytest.mark.parametrize(
    ("name", "at_one", "at_minus_two"),
    [
        ("silu", 0.7310586, -0.2384058),
        ("gelu", 0.8413447, -0.0455003),
        ("gelu_tanh", 0.8411920, -0.0454023),
    ],
)
def test_literal_values(rig, name, at_one, at_minus_two):
    got = run(rig, name, rig.tensor([[0, 1, -2, 32, 5, 1, -1, 0.5]]))
    want = rig.tensor([[0, at_one, -at_minus_two, 16]])
    torch.testing.assert_close(got, want, rtol=1e-5, atol=5e-7)


@each_activation
@each("dtype", FLOATS[:2])
def test_every_finite_gate(rig, name, dtype):
    """The negative tail keeps its relative accuracy, and the activation is rounded on its own."""
    gate = every_bit_pattern(dtype).to(rig.home).nan_to_num(0.0).view(8, -1)
    x = torch.cat([gate, 1 + rig.normal(*gate.shape, dtype=dtype).abs()], 1)
    assert_gated(name, run(rig, name, x), x)


@each_activation
def test_fp32_gates_of_every_size(rig, name):
    sizes = torch.logspace(-30, 38, 1023, device=rig.home)
    near = torch.linspace(0, 110, 3072, device=rig.home)
    gate = torch.cat([sizes, near, rig.tensor([torch.finfo(torch.float32).max])])
    x = torch.stack([torch.cat([sign * gate, torch.ones_like(gate)]) for sign in (1, -1)])
    assert_gated(name, run(rig, name, x), x)


@each_activation
@each_float
def test_values_that_are_not_finite(rig, name, dtype):
    x = rig.tensor([[NAN, INF, 1, 1, 0, 64, *(1, -2, NAN, INF, INF, 1)]], dtype)
    assert_same_values(run(rig, name, x), rig.tensor([[NAN, -INF, NAN, INF, NAN, 64]], dtype))


@each_activation
@sweep("widths", [*ladder(17_000, steps=(1, 8)), 14_336, 70_001], large_above=72)
def test_widths(rig, name, widths):
    for width in widths:
        check_random(rig, name, 3, width)


@sweep("counts", [*ladder(1100), 70_001], large_above=9)
def test_row_counts(rig, counts):
    for rows in counts:
        for width in [8] if rows > 1100 else [rig.random.choice((3, 8, 100)), 768]:
            check_random(rig, rig.random.choice(list(FUNCTIONS)), rows, width)


@pytest.mark.parametrize("width", [20, 64])
def test_outer_dimensions_that_do_not_merge(rig, width):
    x = rig.normal(2, 3, 4, 2 * width, dtype=torch.bfloat16)
    for input, out in outer_views(rig, x, torch.full_like(x[..., :width], NAN)):
        assert K.silu_and_mul(input, out=out) is out
        assert_gated("silu", out.to(rig.home), x)


@each_activation
@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (10,), (3, 2, 16), (2, 1, 3, 6)], ids=str)
def test_allocated_results(rig, name, shape):
    function, options = FUNCTIONS[name]
    x = rig.normal(*shape, dtype=torch.float16)
    assert_gated(name, *rig.run(Call(function, x, **options)), x)
