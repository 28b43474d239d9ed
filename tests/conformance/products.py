"""Linear layers in float64, with and without the roundings that the ops may make.

A result is judged by its distance from the exact answer, against that of the rounded one.
"""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import gelu, pad, silu

import llm_kernels as K
from kernels_common._ops.packing import _packed

from .calls import Arg, Call, use_reference
from .layouts import DENSE, PADDED

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swigluoai")
# The most by which an op's error may pass that of a computation that rounds where it may.
ERROR_RATIO = 1.25
# The error of a run of sums on fp8 tensor cores, which keep about 14 bits.
_FP8_SUMS = 2.0**-12


@dataclass
class Arithmetic:
    """Exact, or with the roundings of `dtype` and noise in place of those of fp32 sums."""

    rig: object
    dtype: torch.dtype
    rounds: bool
    noise: float = 0  # the largest so far, relative to a result

    def round(self, values):
        return values.to(self.dtype).double() if self.rounds else values

    def product(self, x, weight, bias=None, expert=...):
        values = weight.values(self.dtype, expert)
        sums = x @ (self.round(values) if weight.format == "int4" else values).T
        if self.rounds and sums.numel():
            noise = 2.0**-24 * math.sqrt(x.shape[-1])
            if "fp8" in weight.format and self.rig.device.type != "cpu":
                noise = _FP8_SUMS
            self.noise = max(self.noise, noise)
            sums += self.rig.normal(*sums.shape) * sums.square().mean(-1, True).sqrt() * noise
        return self.round(sums if bias is None else sums + bias[expert])

    def gate(self, halves, activation):
        if activation is None:
            return halves
        g, u = halves.chunk(2, -1)
        if activation == "swigluoai":
            g = g.clamp(max=7)
            return self.round(g * torch.sigmoid(1.702 * g) * (u.clamp(-7, 7) + 1))
        form = "tanh" if activation == "gelu_tanh" else "none"
        return self.round(
            self.round(silu(g) if activation == "silu" else gelu(g, approximate=form)) * u
        )


def assert_accurate(rig, got, compute, ratio=ERROR_RATIO):
    """`compute` takes an Arithmetic."""
    faithful = Arithmetic(rig, got.dtype, True)
    exact = compute(Arithmetic(rig, got.dtype, False))
    allowed = (compute(faithful) - exact).flatten()
    assert got.shape == exact.shape
    if got.numel() == 0:
        return
    error = (got.double() - exact).flatten().abs().nan_to_num(nan=math.inf)
    # Among few results, one or two that round the other way count for much.
    outlier = 2 * max(torch.finfo(got.dtype).eps, 4 * faithful.noise) * exact.abs().max()
    worst = divmod(int(error.argmax()), got.shape[1])
    shown = f"worst at {worst}: {got[worst].item()} for {exact[worst].item()}"
    assert error.max() <= 2 * allowed.abs().max() + outlier, shown
    times = float(error.norm() / allowed.norm())
    # In experts, one gated value that rounds the other way moves all of its token's results.
    bound = (ratio * allowed.norm()).hypot(outlier) + outlier / len(got)
    assert error.norm() <= bound, f"{times:.2f} times; {shown}"


def quantised(x, weight, scale=None):
    """The codes and scales that `weight` multiplies in place of `x`."""
    out = torch.empty_like(x, dtype=weight.tensors[0].dtype)
    with use_reference():
        if scale is not None:
            return K.scaled_fp8_quant(x, scale, out=out)
        if weight.format == "fp8":
            return K.scaled_fp8_quant(x, per_token=True, out=out)
        whole = pad(x, (0, -x.shape[1] % 128))
        codes, scales = K.per_group_fp8_quant(whole, out=torch.empty_like(whole, dtype=out.dtype))
    return codes[:, : x.shape[1]], scales


def as_multiplied(x, weight, scale=None):
    """The input's values in float64, once it is quantised for `weight`."""
    if "fp8" not in weight.format or x.numel() == 0:
        return x.double()
    if x.itemsize > 1:
        x, scale = quantised(x, weight, scale)
    if scale.dim() == 2 and scale.shape[1] > 1:
        return x.double() * scale.repeat_interleave(128, 1)[:, : x.shape[1]]
    return x.double() * scale.reshape(-1, 1)


def opened(weight):
    """A weight's tensors for a Call to place and guard, and what puts them together again."""
    packed = weight.pack()
    if weight.format == "plain":
        return [packed], lambda parts: parts[0]
    return list(packed._parts), lambda parts: _packed(packed._format, packed._shape, *parts)


def aligned_layouts(rig, call):
    """One of the layouts that tiled kernels take. Packing pads the rows of fp8 codes."""
    layout = rig.random.choice((DENSE, PADDED))
    return [PADDED if arg.values.itemsize == 1 else layout for arg in call.args]


def linear_call(rig, x, weight, bias=None, activation=None, input_scale=None, dtype=None):
    parts, closed = opened(weight)

    def linear(out, x, bias, input_scale, parts, activation):
        options = dict(input_scale=input_scale, activation=activation, out=out)
        return K.linear(x, closed(parts), bias, **options)

    width = weight.steps.shape[0] // (2 if activation else 1)
    out = rig.output(len(x), width, dtype=dtype or x.dtype)
    scale = None if input_scale is None else Arg(input_scale, strides="any")
    return Call(linear, out, x, bias, scale, parts, activation)


def assert_linear(rig, got, x, weight, bias=None, activation=None, input_scale=None):
    values = as_multiplied(x, weight, input_scale)
    assert_accurate(rig, got, lambda a: a.gate(a.product(values, weight, bias), activation))


def check_linear(rig, x, weight, bias=None, activation=None, input_scale=None, dtype=None):
    call = linear_call(rig, x, weight, bias, activation, input_scale, dtype)
    (got,) = rig.run(call, aligned_layouts(rig, call))
    assert_linear(rig, got, x, weight, bias, activation, input_scale)
    return got
