"""Layers that an engine would build from our ops, against their PyTorch versions."""

from functools import partial

import pytest
import torch

import llm_kernels as K

from .tiny import assert_same, base_model, logits

BLOCK = 4


def experts_from_our_ops(layer, k, hidden_states):
    x, experts = hidden_states.flatten(0, 1), layer.experts
    weights, ids = K.topk_softmax(x @ layer.gate.weight.T, k, renormalize=True)
    slots, block_experts, count = K.moe_align_block_size(
        ids, num_experts=len(layer.gate.weight), block_size=BLOCK
    )
    outputs = x.new_full((ids.numel(), x.shape[1]), torch.nan)
    for block, expert in zip(slots[: count.item()].view(-1, BLOCK), block_experts, strict=False):
        real = block[block < ids.numel()].long()
        inner = K.silu_and_mul(x[real // k] @ experts.gate_up_proj[expert].T)
        outputs[real] = inner @ experts.down_proj[expert].T * weights.view(-1, 1)[real]
    return K.moe_sum(outputs.view(len(x), k, -1)).view_as(hidden_states)


def test_a_moe_model(device):
    options = {"num_local_experts": 6, "num_experts_per_tok": 2, "experts_implementation": "eager"}
    model = base_model(device, "Mixtral", **options)
    want, ran = logits(model), []
    for layer in model.model.layers:
        layer.mlp.forward = partial(experts_from_our_ops, layer.mlp, 2)
        layer.mlp.gate.register_forward_hook(lambda *call: ran.append(call))
    assert_same(logits(model), want)
    assert not ran


def packed(nibbles):
    """AWQ's layout: eight columns to a word, the even ones first."""
    columns = nibbles.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
    return (columns << torch.arange(0, 32, 4)).sum(-1).int()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_awq_layer(device, dtype):
    torch.manual_seed(0)
    groups = torch.randn(2, 128, 96)
    low, high = groups.aminmax(dim=1, keepdim=True)
    scales = ((high - low) / 15).to(dtype).float()
    zeros = (-low / scales).round()
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    in_pytorch = ((codes - zeros) * scales).flatten(0, 1).to(device, dtype)

    qweight, qzeros = (packed(values.flatten(0, 1).long()).to(device) for values in (codes, zeros))
    weight = K.awq_dequantize(qweight, scales[:, 0].to(device, dtype), qzeros)
    x = torch.randn(5, 256).to(device, dtype)
    assert torch.equal(x @ weight, x @ in_pytorch)
    unquantised = x.cpu().float() @ groups.flatten(0, 1)
    assert ((x @ weight).cpu() - unquantised).norm() < 0.15 * unquantised.norm()
