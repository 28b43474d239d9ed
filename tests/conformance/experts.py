"""Random layers of experts, as calls and in float64."""

from dataclasses import dataclass, replace

import torch

import llm_kernels as K

from . import checkpoints
from .calls import Call, free
from .cases import HALVES, INDEX_TYPES
from .checkpoints import checkpoint, fit
from .products import aligned_layouts, as_multiplied, assert_accurate, opened


@dataclass
class Layer:
    """A call, whose LoRA is the keywords of `ExpertLora`."""

    x: torch.Tensor
    gate_up: checkpoints.Checkpoint
    down: checkpoints.Checkpoint
    weights: torch.Tensor
    ids: torch.Tensor
    activation: str = "silu"
    expert_map: torch.Tensor | None = None
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    lora: dict | None = None

    def call(self, rig):
        (gate_up, close_gate_up), (down, close_down) = opened(self.gate_up), opened(self.down)

        def moe_experts(out, x, gate_up, down, weights, ids, lora, **options):
            packed = close_gate_up(gate_up), close_down(down)
            lora = lora and K.ExpertLora(**lora)
            return K.moe_experts(x, *packed, weights, ids, lora=lora, out=out, **options)

        return Call(
            *(moe_experts, rig.output(*self.x.shape, dtype=self.x.dtype), self.x, gate_up, down),
            *(free(self.weights), free(self.ids), self.lora),
            activation=self.activation,
            expert_map=free(self.expert_map),
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
        )

    def run(self, rig):
        call = self.call(rig)
        return rig.run(call, aligned_layouts(rig, call))[0]

    def check(self, rig):
        assert_accurate(rig, got := self.run(rig), self.compute)
        return got

    def compute(self, arithmetic):
        experts, ids = len(self.down.steps), self.ids.long()
        if self.expert_map is not None:
            table = torch.cat([self.expert_map.long(), ids.new_full((1,), -1)])
            ids = table[torch.where((ids >= 0) & (ids < len(table)), ids, -1)]
        x, total = as_multiplied(self.x, self.gate_up), torch.zeros_like(self.x.double())
        for expert in (e for e in ids.unique().tolist() if 0 <= e < experts):
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            sums = arithmetic.product(x[tokens], self.gate_up, self.gate_up_bias, expert)
            sums = self._adapted(arithmetic, sums, self.x[tokens], "gate_up", tokens, expert)
            gated = inner = arithmetic.gate(sums, self.activation)
            if arithmetic.rounds:
                inner = as_multiplied(gated.to(self.x.dtype), self.down)
            sums = arithmetic.product(inner, self.down, self.down_bias, expert)
            sums = self._adapted(arithmetic, sums, gated, "down", tokens, expert)
            total.index_add_(0, tokens, sums * self.weights[tokens, slots, None])
        return arithmetic.round(total)

    def _adapted(self, arithmetic, sums, x, name, tokens, expert):
        if not (self.lora and self.lora.get(name)):
            return sums
        stacks = ([side] if torch.is_tensor(side) else side for side in self.lora[name])
        indices, deltas = self.lora["indices"][tokens], []
        for a, b in zip(*stacks, strict=True):
            deltas.append(delta := sums.new_zeros(len(x), b.shape[2]))
            for index in range(len(a)):
                first, second = (each[index, expert % each.shape[1]].double() for each in (a, b))
                low_rank = arithmetic.round(x[indices == index].double() @ first.T)
                delta[indices == index] = self.lora.get("scale", 1) * low_rank @ second.T
        return arithmetic.round(sums + arithmetic.round(torch.cat(deltas, 1)))


def routed(rig, layer, tokens, k):
    """The same experts on new tokens, each with `k` different ones."""
    experts, hidden, _ = layer.down.steps.shape
    ids = rig.normal(tokens, experts).topk(k).indices.to(rig.random.choice(INDEX_TYPES))
    x = rig.normal(tokens, hidden, dtype=layer.x.dtype)
    return replace(layer, x=x, ids=ids, weights=rig.normal(tokens, k).softmax(1))


def make(rig, format, tokens, experts=4, k=2, hidden=160, inner=64, dtype=None, biases=False):
    dtype, hidden, inner = (
        dtype or rig.random.choice(HALVES),
        fit(format, hidden),
        fit(format, inner),
    )
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
    weights = (checkpoint(rig, format, shape, dtype) for shape in shapes)
    layer = Layer(rig.normal(0, dtype=dtype), *weights, None, None)
    if biases:
        layer.gate_up_bias, layer.down_bias = (rig.normal(*s[:2], dtype=dtype) / 2 for s in shapes)
    return routed(rig, layer, tokens, k)


def adapters(rig, layer, ranks=(16, 16), count=3, shared=False):
    """`ranks` are those of gate_up and down, or of gate, up and down. 0 leaves a product alone."""
    (experts, hidden, inner), dtype = layer.down.steps.shape, layer.x.dtype

    def pair(rank, rows, columns, a_experts=experts, b_experts=experts):
        a = rig.normal(count, a_experts, rank, columns, std=columns**-0.5, dtype=dtype)
        return a, rig.normal(count, b_experts, rows, rank, std=rank**-0.5, dtype=dtype)

    *first, last = ranks
    sharing = 1 if shared else experts
    pairs = [pair(rank, 2 * inner // len(first), hidden, sharing) for rank in first if rank]
    indices = rig.integers(-1, count, len(layer.x), dtype=rig.random.choice(INDEX_TYPES))
    indices[:1] = count - 1
    return dict(
        indices=indices,
        gate_up=tuple(zip(*pairs, strict=True)) if pairs[1:] else pairs[0] if pairs else None,
        down=pair(last, hidden, inner, experts, sharing) if last else None,
        scale=0.75,
    )
