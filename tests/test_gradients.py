"""In grad mode a forward call is silent and right, and a backward pass through it raises."""

import pytest
import torch
from conformance.rig import Rig
from conformance.samples import sample

import llm_kernels as K
from kernels_common import ALL_OPS
from llm_kernels.compat import sglang, vllm

pytestmark = pytest.mark.filterwarnings("error:.*requires grad")


def zeros(like, *shape, dtype=None):
    return like.new_zeros(shape, dtype=dtype)


def steps(like):
    return torch.arange(len(like), device=like.device)


def rotate(query, key, cache):
    K.rotary_embedding(steps(query), query, key, 8, cache)


def split_qkv(x, w):
    qkv = torch.nn.functional.linear(x, w.repeat(3, 1))
    q, k, v = qkv.split(8, dim=-1)
    rotate(q, k, x)
    return qkv, q, k, v


def rotary_of_split(x, w):
    _, q, k, v = split_qkv(x, w)
    return q * k + v


def rotary_seen_through_its_base(x, w):
    return split_qkv(x, w)[0] * 2


def expand_into_a_slice(x, w):
    out = zeros(x, 4, 12)
    K.bgmv_expand(x, w[None], out[:, 2:], steps(x) * 0)
    return out


def shrink_then_frozen_expand(x, w):
    low_rank, out = zeros(x, 4, 8), zeros(x, 4, 4)
    K.bgmv_shrink(x, w[None], low_rank, steps(x) * 0)
    K.bgmv_expand(low_rank, x[None], out, steps(x) * 0)
    return out


def vllm_topk(x, w):
    weights, ids = zeros(x, 4, 2), zeros(x, 4, 2, dtype=torch.int32)
    vllm.topk_softmax(weights, ids, ids.clone(), x @ w)
    return weights


def sglang_sum(x, w):
    out = zeros(x, 4, 8)
    sglang.moe_sum(w.view(4, 2, 8), out)
    return out


# Each takes a plain x [4, 8] and a parameter w [8, 8].
CALLS = {
    "fp8 padded": lambda x, w: vllm.scaled_fp8_quant(w, num_token_padding=9)[0].float(),
    "rotary of split": rotary_of_split,
    "rotary base": rotary_seen_through_its_base,
    "expand into a slice": expand_into_a_slice,
    "shrink then expand": shrink_then_frozen_expand,
    "vllm topk": vllm_topk,
    "sglang sum": sglang_sum,
}
NO_GRADIENT = "a backward pass reached a tensor that this op wrote"


@pytest.fixture
def inputs(device):
    generator = torch.Generator().manual_seed(0)
    x, w = torch.randn(12, 8, generator=generator).to(device).split([4, 8])
    return x.clone(), torch.nn.Parameter(w.clone())


def assert_forward_works_and_backward_raises(call, plain, x, w):
    with torch.no_grad():
        expected = plain(x, w)
    result = call(x, w)
    torch.testing.assert_close(result, expected)
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        (result.sum() + w.square().sum()).backward()


@pytest.mark.parametrize("name", CALLS)
def test_eager(name, inputs):
    assert_forward_works_and_backward_raises(CALLS[name], CALLS[name], *inputs)


def compiled(call, backend):
    torch.compiler.reset()
    return torch.compile(call, fullgraph=True, backend=backend)


@pytest.mark.compile
@pytest.mark.parametrize("name", CALLS)
def test_traced(name, inputs):
    call = CALLS[name]
    assert_forward_works_and_backward_raises(compiled(call, "aot_eager"), call, *inputs)


@pytest.mark.compile
def test_inductor(inputs):
    def call(x, w):
        return K.moe_sum(rotary_of_split(x, w).view(2, 2, 8))

    assert_forward_works_and_backward_raises(compiled(call, "inductor"), call, *inputs)


def float_inputs(call):
    return [
        i for i, arg in enumerate(call.args) if not arg.written and arg.values.is_floating_point()
    ]


@pytest.mark.parametrize("name", ALL_OPS)
@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.compile)])
def test_backward_from_each_input_raises(name, traced, device):
    call = sample(Rig(device, name), name, 3)
    if traced:
        call.function = compiled(call.function, "aot_eager")
    for position in float_inputs(call)[-1 if traced else 0 :]:
        tensors = call.tensors(device)
        tensors[position].requires_grad_()
        for result in (each for each in call(tensors) if each.is_floating_point()):
            with pytest.raises(RuntimeError, match=NO_GRADIENT):
                result.float().sum().backward(retain_graph=not traced)
            if traced:
                break


@pytest.mark.parametrize("name", ALL_OPS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_raises_the_version_of_each_output_alone(name, mode, device):
    call = sample(Rig(device, name), name, 3)
    tensors = call.tensors(device)
    before = [tensor._version for tensor in tensors]
    with mode():
        call(tensors)
    changed = [tensor._version > old for tensor, old in zip(tensors, before, strict=True)]
    assert changed == [arg.written for arg in call.args]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("has_history", [False, True])
def test_overwriting_a_saved_tensor_raises(inputs, mode, has_history):
    x, w = inputs
    x = x * w[4:] if has_history else x
    loss = (w[:4] * x).sum()
    with mode():
        K.rms_norm(x, None, 0.0, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, w)


def test_views_from_split_stay_usable_when_their_base_is_written(inputs):
    x, w = inputs
    qkv = x @ w
    query, _ = qkv.split(4, dim=1)
    K.rms_norm(qkv, None, 0.0, out=qkv)
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        (query * 2).sum().backward()


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(None, marks=pytest.mark.compile)])
def test_forward_mode_raises(inputs, wrap):
    x, w = (tensor.detach() for tensor in inputs)

    def tangent(function):
        return lambda x: torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]

    wrap = wrap or (lambda function: compiled(function, "aot_eager"))
    with pytest.raises(RuntimeError, match="rms_norm: an argument has a forward-mode tangent"):
        wrap(tangent(lambda x: K.rms_norm(x, None, 0.0)))(x)
    assert torch.equal(
        tangent(lambda x: x * K.rms_norm(w[0], None, 0.0))(x)[0], K.rms_norm(w[0], None, 0.0)
    )


def test_the_error_names_the_op(inputs):
    with pytest.raises(RuntimeError, match=r"^rotary_embedding: "):
        rotary_of_split(*inputs).sum().backward()


def test_a_detached_result_leaves_other_gradients_alone(inputs):
    _, w = inputs
    total = K.moe_sum(w.view(4, 2, 8)).detach()
    (w[:4] * total).sum().backward()
    torch.testing.assert_close(w.grad, torch.cat([total, torch.zeros_like(total)]))


def test_no_history_without_an_argument_that_requires_grad(inputs):
    x, w = inputs
    assert not K.moe_sum(x.view(2, 2, 8)).requires_grad
    with torch.no_grad():
        assert not K.moe_sum(w.view(4, 2, 8)).requires_grad


def test_a_reused_output_collects_one_hook(inputs):
    x, w = inputs
    for _ in range(5):
        K.moe_sum(w.view(4, 2, 8), out=x)
    assert len(x._backward_hooks) == 1


def test_an_output_that_autograd_cannot_track_warns_at_once(inputs):
    x, w = inputs
    out, _ = zeros(x, 8, 8).split(4)
    with pytest.warns(RuntimeWarning, match="moe_sum: an argument requires grad"):
        K.moe_sum(w.view(4, 2, 8), out=out)
    torch.testing.assert_close(out, w.detach().view(4, 2, 8).sum(1))
