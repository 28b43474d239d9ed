"""A mixture of experts, from each token's routing to the layer's output."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from torch import Tensor, float32, int32, uint8

from .._checks import EXPERT_IDS, INDICES, INT32_MAX, Arg, refuse, refuse_shape
from .._examples import Arguments, Data, Examples
from .._expert_tiles import Adapters, run_slots
from .._op import Run, composed
from .._product import GATES, NO_GATE
from .._signature import In, Must, Out, Scale, Values, entries, limit, within
from .._tolerance import Close
from .._weights import Weight
from . import moe_sum
from .fp8 import FMAX
from .linear import (
    ACTIVATIONS,
    Activation,
    GroupShift,
    blocks_of,
    example_weight,
    groups_of,
    packed_sizes,
    runs_of,
    words_of,
)
from .lora import MAX_RANK
from .moe_align import local_ids
from .packing import PackedWeight

__all__ = ["ExpertLora", "moe_experts"]

MAX_EXPERTS = 1024
_NAME = "moe_experts"
_NO_LORA = Adapters(None, None, None, None, None, None, None, 0, 1.0)

Stacks = Tensor | Sequence[Tensor]


class ExpertLora:
    """The adapters of `moe_experts`. It copies nothing, so it can be made anew for each step.

    A product of an expert gains `scale * b @ (a @ x)`, where `x` is its input before any
    quantisation. `a` is `[adapters, experts, rank, in]`, `b` is `[adapters, experts, out, rank]`,
    and both have the input's dtype. The rank is up to 512. The experts are those of the weights, so
    after `expert_map`. If they all share a matrix, that dimension may be 1.

    Args:
        indices: `[tokens]`: each token's adapter. One outside `[0, adapters)` means none.
        gate_up: `(a, b)`: two tensors for the fused weight, or two lists of the gate's and up's.
        down: `(a, b)`: two tensors, or two lists of one.
        scale: Multiplies every delta.

    >>> a, b = torch.ones(1, 1, 1, 1), torch.full((1, 1, 2, 1), 10.0)
    >>> lora = ExpertLora(torch.tensor([0, -1]), gate_up=(a, b))
    >>> ones, ids = torch.ones(2, 1), torch.zeros(2, 1, dtype=torch.int32)
    >>> moe_experts(ones, torch.zeros(1, 2, 1), torch.ones(1, 1, 1), ones, ids, lora=lora).round()
    tensor([[100.],
            [  0.]])
    """

    def __init__(
        self,
        indices: Tensor,
        *,
        gate_up: tuple[Stacks, Stacks] | None = None,
        down: tuple[Stacks, Stacks] | None = None,
        scale: float = 1.0,
    ) -> None:
        if not isinstance(indices, Tensor):
            refuse("ExpertLora", "indices", "be a tensor", type(indices).__name__)
        first, second = _pairs("gate_up", gate_up, 2), _pairs("down", down, 1)
        if len(first) == 2:
            a, b = first
            half = b.shape[2] // 2
            first = [a, b[:, :, :half], a, b[:, :, half:]]
        adapters = (first or second)[0].shape[0] if first or second else 0
        stacks = *(first or _NO_LORA[1:5]), *(second or _NO_LORA[5:7])
        self._parts = (indices, *stacks, adapters, scale)


def _pairs(name: str, given: Any, most: int) -> list[Tensor]:
    """Each `a` followed by its `b`."""
    if given is None:
        return []
    if not isinstance(given, list | tuple) or len(given) != 2:
        refuse("ExpertLora", name, "be (a, b) or None", type(given).__name__)
    a, b = (side if isinstance(side, list | tuple) else [side] for side in given)
    if not 1 <= len(a) == len(b) <= most:
        counts = "one tensor" if most == 1 else "one tensor, or two,"
        refuse("ExpertLora", name, f"have {counts} in both a and b", f"{len(a)} and {len(b)}")
    stacks = [stack for pair in zip(a, b, strict=True) for stack in pair]
    for stack in stacks:
        if not isinstance(stack, Tensor):
            refuse("ExpertLora", name, "hold tensors", type(stack).__name__)
        if stack.dim() != 4:
            refuse_shape("ExpertLora", name, "[adapters, experts, rows, columns]", stack)
    return stacks


def moe_experts(
    input: Tensor,
    gate_up: Tensor | PackedWeight,
    down: Tensor | PackedWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: Activation = "silu",
    expert_map: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    lora: ExpertLora | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Returns each token's weighted sum over its experts, `[tokens, hidden]`.

    An expert is two calls of `linear`, the first with the activation. A token's slots are summed in
    fp32 and in order. One whose id is out of range, or mapped out of range, adds nothing.

    Args:
        input: `[tokens, hidden]`.
        gate_up: `[experts, 2 * inner, hidden]` for up to 1,024 experts, each with its gate first:
            a tensor in the dtype of `input`, or a `PackedWeight`.
        down: `[experts, hidden, inner]`, in the same format.
        topk_weights: `[tokens, k]` of any float type.
        topk_ids: `[tokens, k]`.
        activation: As for `linear`.
        expert_map: For each id, its expert in the weights or -1.
        gate_up_bias: `[experts, 2 * inner]`, in the dtype of `input`.
        down_bias: `[experts, hidden]`, likewise.
        lora: Adapters on the experts.
        out: Where to write the result.

    >>> gate_up, down = torch.full((2, 2, 1), 20.0), torch.tensor([[[1.0]], [[2.0]]])
    >>> weights, ids = torch.tensor([[0.5, 0.25, 9.0]]), torch.tensor([[0, 1, -1]])
    >>> moe_experts(torch.ones(1, 1), gate_up, down, weights, ids)
    tensor([[400.]])
    """
    gate = GATES.get(activation, NO_GATE)
    if gate == NO_GATE:
        refuse(_NAME, "activation", f"be {ACTIVATIONS}", repr(activation))
    if isinstance(gate_up, PackedWeight) and isinstance(down, PackedWeight):
        _check_packed(input, gate_up, down)
        op, weights = _PACKED_OPS[gate_up._format], (*gate_up._parts, *down._parts)
    elif isinstance(gate_up, PackedWeight) or isinstance(down, PackedWeight):
        refuse(_NAME, "down", f"have the format of gate_up ({_format(gate_up)})", _format(down))
    else:
        op, weights = _moe_experts, (gate_up, down)
    if out is None:
        out = input.new_empty(input.shape)
    op.call(
        *(out, input, *weights, topk_weights, topk_ids, expert_map, gate_up_bias, down_bias, gate),
        *(_NO_LORA if lora is None else lora._parts),
    )
    return out


def _format(weight: Tensor | PackedWeight) -> str:
    return weight._format if isinstance(weight, PackedWeight) else "a plain tensor"


def _check_packed(input: Tensor, gate_up: PackedWeight, down: PackedWeight) -> None:
    """The op sees only whole runs of columns."""
    if down._format != gate_up._format:
        refuse(_NAME, "down", f"have the format of gate_up ({gate_up._format})", down._format)
    if len(gate_up._shape) != 3:
        got = f"shape {list(gate_up._shape)}"
        refuse(_NAME, "gate_up", "have shape [experts, 2 * inner, hidden]", got)
    experts, rows, hidden = gate_up._shape
    if down._shape != (experts, hidden, rows // 2):
        expectation = f"have shape {[experts, hidden, rows // 2]}"
        refuse(_NAME, "down", expectation, f"shape {list(down._shape)}")
    if input.dim() != 2 or input.shape[1] != hidden:
        refuse_shape(_NAME, "input", f"[tokens, {hidden}]", input)


def _builder(format: str) -> Callable[..., Arguments]:
    def example(
        data: Data,
        tokens: int,
        hidden: int = 64,
        inner: int = 32,
        experts: int = 4,
        k: int = 2,
        extras: bool = True,
        by_blocks: bool = False,
    ) -> Arguments:
        """The extras are a map, biases, act-order and LoRA."""
        call: Arguments = dict(activation=0, adapters=2 * extras, lora_scale=0.5)
        kind, shift = "fp8_blocks" if by_blocks else format, 5 if extras else 7
        for name, shape in (("gate_up", (2 * inner, hidden)), ("down", (hidden, inner))):
            weight = example_weight(data, kind, experts, *shape, group_shift=shift, extras=extras)
            call |= {f"{name}_{field}": part for field, part in weight._asdict().items()}
            call[name] = weight.codes
            call[f"{name}_bias"] = data.normal(experts, shape[0], std=0.5) if extras else None
        for name in ("gate", "up", "down"):
            rows, columns = (hidden, inner) if name == "down" else (inner, hidden)
            a = data.normal(2, experts, 8, columns, std=1 / math.sqrt(columns)) if extras else None
            b = data.normal(2, experts, rows, 8, std=0.5) if extras else None
            call |= {f"{name}_a": a, f"{name}_b": b}
        if extras:
            ids = data.integers(-1, experts + 3, tokens, k)
        else:
            scores = data.normal(tokens, max(experts, k), dtype=float32)
            ids = (scores.topk(k).indices % experts).to(data.index_type)
        return call | dict(
            out=data.output(tokens, hidden),
            input=data.normal(tokens, hidden),
            topk_weights=data.integers(32, 160, tokens, k) / (128 * math.sqrt(max(k, 1))),
            topk_ids=ids,
            expert_map=data.permutation(experts + 3) % (experts + 1) - 1 if extras else None,
            lora_indices=data.integers(-1, 2, tokens) if extras else None,
        )

    return example


def _examples(format: str, **variants: Arguments) -> Examples:
    shard = dict(hidden=1024, inner=128, experts=32, k=8, extras=False)
    return Examples(_builder(format), {"Granite-3-1B, TP 4": shard}, variants, max_tokens=512)


def _bytes(call: Arguments) -> int:
    """Each chosen expert's weights count once."""
    experts = len(call["gate_up"])
    chosen = local_ids(call["topk_ids"], call["expert_map"]).unique()
    share = int(((chosen >= 0) & (chosen < experts)).sum()) / experts
    tensors = {name: value for name, value in call.items() if isinstance(value, Tensor)}
    by_expert = ("gate", "up", "down")
    return int(
        sum(t.nbytes * (share if n.startswith(by_expert) else 1) for n, t in tensors.items())
    )


def _check_ids(ids: Arg, sizes: dict[str, Any]) -> None:
    ids.expect_entries(-1, sizes["mapped" if sizes["expert_map"] else "experts"] - 1)


_experts = partial(
    composed,
    args="ExpertsArgs",
    flops="6 * tokens * k * hidden * inner",
    bytes=_bytes,
    tolerance={"out": Close(ulps=4, atol_ulps=8, atol=3e-5)},  # that of `linear`, twice
    public_name=_NAME,
)

_SIZES = (
    limit("experts", 1, MAX_EXPERTS),
    Must(within(1, INT32_MAX // 2, "inner").condition, f"have from 2 to {INT32_MAX} rows"),
)
_PACKED = (*_SIZES, packed_sizes("inner", "hidden", "inner and hidden"))
Result = Annotated[Tensor, Out("tokens, hidden", "input")]
Input = Annotated[Tensor, In("tokens, hidden"), limit("hidden", 0, INT32_MAX)]
GateUpRuns = Annotated[Tensor, In(f"experts, 2 * inner, {words_of('hidden')}", int32), _PACKED]
DownRuns = Annotated[Tensor, In(f"experts, hidden, {words_of('inner')}", int32)]
TopkWeights = Annotated[
    Tensor,
    In("tokens, k", strides="any"),
    Must(f"k <= {MAX_EXPERTS}", f"have from 0 to {MAX_EXPERTS} slots"),
    Must(f"tokens <= {INT32_MAX} // max(k, 1)", f"have at most {INT32_MAX} elements"),
]
TopkIds = Annotated[Tensor, In("tokens, k", EXPERT_IDS, "any"), Values(_check_ids)]
Map = Annotated[Tensor, In("mapped", INDICES, "any"), entries(-1, "experts")]
GateUpBias = Annotated[Tensor, In("experts, 2 * inner", "input")]
DownBias = Annotated[Tensor, In("experts, hidden", "input")]
Gate = Annotated[int, within(0, NO_GATE - 1)]


def _stack(name: str, shape: str, *partners: str) -> tuple[Any, ...]:
    """The rules of one matrix of the adapters, which comes only with its partners."""
    shared = Must("(it.size(1) == experts) | (it.size(1) == 1)", "have {experts} experts, or 1")
    return (
        In(f"adapters, {name}_experts, {shape}", "input"),
        shared,
        *(Must(partner, f"come with {partner}", got=f"{partner}=None") for partner in partners),
    )


def _rank(name: str) -> Must:
    return Must(within(1, MAX_RANK, name).condition, f"have a rank from 1 to {MAX_RANK}")


_GATE_A = *_stack("gate_a", "gate_rank, hidden", "gate_b", "lora_indices"), _rank("gate_rank")
_UP_A = *_stack("up_a", "up_rank, hidden", "up_b"), _rank("up_rank")
_DOWN_A = *_stack("down_a", "down_rank, inner", "down_b", "lora_indices"), _rank("down_rank")
LoraIndices = Annotated[Tensor, In("tokens", INDICES, "any"), entries(-1, "adapters")]
GateA = Annotated[Tensor, _GATE_A]
GateB = Annotated[Tensor, _stack("gate_b", "inner, gate_rank", "up_a")]
UpA = Annotated[Tensor, _UP_A]
UpB = Annotated[Tensor, _stack("up_b", "inner, up_rank", "gate_a")]
DownA = Annotated[Tensor, _DOWN_A]
DownB = Annotated[Tensor, _stack("down_b", "hidden, down_rank", "down_a")]
AdapterCount = Annotated[int, within(0, INT32_MAX)]


def _write(
    run: Run,
    out: Tensor,
    input: Tensor,
    weights: tuple[Weight, Weight],
    routing: tuple[Tensor, Tensor, Tensor | None],
    biases: tuple[Tensor | None, Tensor | None],
    gate: int,
    lora: Adapters,
) -> None:
    if out.numel() == 0:
        return
    (topk_weights, topk_ids, expert_map), experts = routing, len(weights[0].codes)
    ids = local_ids(topk_ids, expert_map)
    unrouted = (ids < 0) | (ids >= experts)
    slots = run_slots(run, input, ids.masked_fill(unrouted, experts), weights, biases, gate, lora)
    run(moe_sum._moe_weighted_sum, out, slots, 1.0, -unrouted.int(), None, topk_weights)


@_experts(examples=_examples("plain", bare=dict(extras=False)))
def _moe_experts(
    run: Run,
    out: Result,
    input: Input,
    gate_up: Annotated[Tensor, In("experts, 2 * inner, hidden", "input"), _SIZES],
    down: Annotated[Tensor, In("experts, hidden, inner", "input")],
    topk_weights: TopkWeights,
    topk_ids: TopkIds,
    expert_map: Map | None,
    gate_up_bias: GateUpBias | None,
    down_bias: DownBias | None,
    activation: Gate,
    lora_indices: LoraIndices | None,
    gate_a: GateA | None,
    gate_b: GateB | None,
    up_a: UpA | None,
    up_b: UpB | None,
    down_a: DownA | None,
    down_b: DownB | None,
    adapters: AdapterCount,
    lora_scale: Scale,
) -> None:
    weights = Weight(gate_up), Weight(down)
    routing, biases = (topk_weights, topk_ids, expert_map), (gate_up_bias, down_bias)
    lora = Adapters(lora_indices, gate_a, gate_b, up_a, up_b, down_a, down_b, adapters, lora_scale)
    _write(run, out, input, weights, routing, biases, activation, lora)


class _Requantised(Close):
    """A last bit of a gated value can change its fp8 code, and so its token's result by a tenth.
    That is rare, so the errors of many tokens together are bounded more tightly."""

    def outliers(self, got: Tensor, want: Tensor, call: Arguments) -> Tensor:
        bound = 0.02 + 0.16 / math.sqrt(max(len(want), 1))
        if (got.float() - want.float()).norm() > bound * want.float().norm():
            return got != want
        return super().outliers(got, want, call)


def _fp8_scales(rows: str, columns: str) -> In:
    return In(f"experts, {rows} | experts, {blocks_of(rows)}, {blocks_of(columns)}", float32, "any")


@_experts(
    examples=_examples("fp8", blocks=dict(by_blocks=True, extras=False, hidden=144)),
    tolerance={"out": _Requantised(ulps=16, atol=0.25)},
)
def _fp8_experts(
    run: Run,
    out: Result,
    input: Input,
    gate_up: Annotated[Tensor, In("experts, 2 * inner, hidden", tuple(FMAX)), _PACKED],
    gate_up_scales: Annotated[Tensor, _fp8_scales("2 * inner", "hidden")],
    down: Annotated[Tensor, In("experts, hidden, inner", "gate_up")],
    down_scales: Annotated[
        Tensor,
        _fp8_scales("hidden", "inner"),
        Must("it.dim() == gate_up_scales.dim()", "have blocks if and only if gate_up has"),
    ],
    topk_weights: TopkWeights,
    topk_ids: TopkIds,
    expert_map: Map | None,
    gate_up_bias: GateUpBias | None,
    down_bias: DownBias | None,
    activation: Gate,
    lora_indices: LoraIndices | None,
    gate_a: GateA | None,
    gate_b: GateB | None,
    up_a: UpA | None,
    up_b: UpB | None,
    down_a: DownA | None,
    down_b: DownB | None,
    adapters: AdapterCount,
    lora_scale: Scale,
) -> None:
    weights = Weight(gate_up, gate_up_scales), Weight(down, down_scales)
    routing, biases = (topk_weights, topk_ids, expert_map), (gate_up_bias, down_bias)
    lora = Adapters(lora_indices, gate_a, gate_b, up_a, up_b, down_a, down_b, adapters, lora_scale)
    _write(run, out, input, weights, routing, biases, activation, lora)


_GATE_UP_GROUPS = f"experts, {groups_of('hidden', 'gate_up_group_shift')}"
_DOWN_GROUPS = f"experts, {groups_of('inner', 'down_group_shift')}"


@_experts(examples=_examples("int4"))
def _int4_experts(
    run: Run,
    out: Result,
    input: Input,
    gate_up: GateUpRuns,
    gate_up_scales: Annotated[Tensor, In(f"{_GATE_UP_GROUPS}, 2 * inner")],
    gate_up_zeros: Annotated[Tensor, In(f"{_GATE_UP_GROUPS}, inner // 4", int32)] | None,
    gate_up_order: Annotated[Tensor, In("experts, hidden", int32), entries(0, "hidden")] | None,
    gate_up_group_shift: GroupShift,
    down: DownRuns,
    down_scales: Annotated[Tensor, In(f"{_DOWN_GROUPS}, hidden")],
    down_zeros: Annotated[Tensor, In(f"{_DOWN_GROUPS}, hidden // 8", int32)] | None,
    down_order: Annotated[Tensor, In("experts, inner", int32), entries(0, "inner")] | None,
    down_group_shift: GroupShift,
    topk_weights: TopkWeights,
    topk_ids: TopkIds,
    expert_map: Map | None,
    gate_up_bias: GateUpBias | None,
    down_bias: DownBias | None,
    activation: Gate,
    lora_indices: LoraIndices | None,
    gate_a: GateA | None,
    gate_b: GateB | None,
    up_a: UpA | None,
    up_b: UpB | None,
    down_a: DownA | None,
    down_b: DownB | None,
    adapters: AdapterCount,
    lora_scale: Scale,
) -> None:
    weights = (
        Weight(gate_up, gate_up_scales, gate_up_zeros, gate_up_order, gate_up_group_shift),
        Weight(down, down_scales, down_zeros, down_order, down_group_shift),
    )
    routing, biases = (topk_weights, topk_ids, expert_map), (gate_up_bias, down_bias)
    lora = Adapters(lora_indices, gate_a, gate_b, up_a, up_b, down_a, down_b, adapters, lora_scale)
    _write(run, out, input, weights, routing, biases, activation, lora)


@_experts(examples=_examples("mxfp4"))
def _mxfp4_experts(
    run: Run,
    out: Result,
    input: Input,
    gate_up: GateUpRuns,
    gate_up_scales: Annotated[Tensor, In(f"experts, {runs_of('hidden')}, 2 * inner", uint8)],
    down: DownRuns,
    down_scales: Annotated[Tensor, In(f"experts, {runs_of('inner')}, hidden", uint8)],
    topk_weights: TopkWeights,
    topk_ids: TopkIds,
    expert_map: Map | None,
    gate_up_bias: GateUpBias | None,
    down_bias: DownBias | None,
    activation: Gate,
    lora_indices: LoraIndices | None,
    gate_a: GateA | None,
    gate_b: GateB | None,
    up_a: UpA | None,
    up_b: UpB | None,
    down_a: DownA | None,
    down_b: DownB | None,
    adapters: AdapterCount,
    lora_scale: Scale,
) -> None:
    weights = Weight(gate_up, gate_up_scales), Weight(down, down_scales)
    routing, biases = (topk_weights, topk_ids, expert_map), (gate_up_bias, down_bias)
    lora = Adapters(lora_indices, gate_a, gate_b, up_a, up_b, down_a, down_b, adapters, lora_scale)
    _write(run, out, input, weights, routing, biases, activation, lora)


_PACKED_OPS = {"fp8": _fp8_experts, "int4": _int4_experts, "mxfp4": _mxfp4_experts}
