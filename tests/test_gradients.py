"""In grad mode a forward call is silent and right, and a backward pass through it raises."""

import pytest
import torch

import llm_kernels as K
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


def rotary_with_a_learned_cache(x, w):
    query = x.clone()
    rotate(query, None, w)
    return query


def expand_into_a_slice(x, w):
    out = zeros(x, 4, 12)
    K.bgmv_expand(x, w[None], out[:, 2:], steps(x) * 0)
    return out


def shrink_then_frozen_expand(x, w):
    low_rank, out = zeros(x, 4, 8), zeros(x, 4, 4)
    K.bgmv_shrink(x, w[None], low_rank, steps(x) * 0)
    K.bgmv_expand(low_rank, x[None], out, steps(x) * 0)
    return out


def segmented(function):
    def call(x, w):
        out = zeros(x, 4, 8)
        function(x, w[None], out, steps(x)[3:], steps(x)[:1])
        return out

    return call


def add_lora(x, w):
    out = x.clone()
    K.add_lora(out, x, [x[None, :, :4].repeat(1, 2, 2)], [w[None]], steps(x) * 0)
    return out


def awq(x, w):
    words = zeros(x, 8, 1, dtype=torch.int32)
    return K.awq_dequantize(words + 0x1234567, w, words)


def add_norm(x, w):
    out, residual = x.clone(), x.clone()
    K.fused_add_rms_norm(out, residual, w[0], 1e-6)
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
    "fp8 static": lambda x, w: K.scaled_fp8_quant(x, w[0, :1].abs())[0].float(),
    "fp8 per tensor": lambda x, w: K.scaled_fp8_quant(w)[1],
    "fp8 per token": lambda x, w: K.scaled_fp8_quant(x @ w, per_token=True)[0].float(),
    "fp8 padded": lambda x, w: vllm.scaled_fp8_quant(w, num_token_padding=9)[0].float(),
    "fp8 per group": lambda x, w: K.per_group_fp8_quant(w, 4)[1],
    "norm": lambda x, w: K.rms_norm(x, w[0], 1e-6),
    "add and norm": add_norm,
    "norm and fp8": lambda x, w: K.fused_add_rms_norm_fp8_quant(x @ w, x.clone(), w[0], 1e-6)[1],
    "silu": lambda x, w: K.silu_and_mul(x @ w),
    "moe_route": lambda x, w: K.moe_route(x @ w, 2, block_size=4)[0],
    "awq": awq,
    "rotary of split": rotary_of_split,
    "rotary base": rotary_seen_through_its_base,
    "rotary cache": rotary_with_a_learned_cache,
    "topk": lambda x, w: K.topk_softmax(x, 2, bias=w[0])[0],
    "moe_sum": lambda x, w: K.moe_sum(w.view(4, 2, 8)),
    "expand into a slice": expand_into_a_slice,
    "shrink then expand": shrink_then_frozen_expand,
    "sgmv_shrink": segmented(K.sgmv_shrink),
    "sgmv_expand": segmented(K.sgmv_expand),
    "add_lora": add_lora,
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
