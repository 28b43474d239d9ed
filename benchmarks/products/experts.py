"""A layer of experts, from the router's choices to the weighted sum.

In the kind "skewed" every other token chooses the first expert. In "lora" each token has one of
eight adapters, on all three matrices. mxfp4 comes with gpt-oss's biases and activation.
"""

import json
import math
import re
from collections.abc import Sequence
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, int32

import llm_kernels as K

from ..peers import imported
from .case import Case, Contenders
from .weights import FP8, GROUP, Options, Random

_MOE = "vllm.model_executor.layers.fused_moe"
_ADAPTERS, _RANK = 8, 16
_OAI_ALPHA, _OAI_LIMIT = 1.702, 7.0
_WEIGHT_SETS = 4
_NEAREST_TABLES = 3
_TABLE = r"E=(\d+),N=(\d+),device_name=NVIDIA_H[12]00[^,]*"
_TABLE_ENDINGS = {"bf16": ".json", "fp8_blocks": ",dtype=fp8_w8a8,block_shape=[128,128].json"}


@cache
def _nearest_tiles(format: str, experts: int, inner: int, tokens: int) -> list[Options]:
    """What vLLM's tables for the H100 and H200 choose, in those for the most similar shapes."""
    if not (vllm := find_spec("vllm")):
        return []
    pattern, tables = _TABLE + re.escape(_TABLE_ENDINGS[format]), []
    for path in Path(str(vllm.origin)).parent.glob("model_executor/layers/fused_moe/configs/*"):
        if match := re.fullmatch(pattern, path.name):
            ratios = int(match[1]) / experts, int(match[2]) / inner
            tables.append((sum(abs(math.log(ratio)) for ratio in ratios), path))
    chosen: list[Options] = []
    for _, path in sorted(tables)[:_NEAREST_TABLES]:
        table = json.loads(path.read_text())
        tiles = table[min(filter(str.isdigit, table), key=lambda size: abs(int(size) - tokens))]
        chosen += [tiles] * (tiles not in chosen)
    return chosen


@cache
def _adapters(
    device: torch.device, seed: int, experts: int, hidden: int, inner: int
) -> tuple[tuple[Tensor, ...], ...]:
    """The `a` of gate and up, their `b`, and then the `a` and the `b` of down."""
    random = Random(device, seed)

    def stack(count: int, rows: int, columns: int) -> tuple[Tensor, ...]:
        shape = _ADAPTERS, experts, rows, columns
        return tuple(random.normal(*shape, std=0.7 * columns**-0.5) for _ in range(count))

    shapes = (2, _RANK, hidden), (2, inner, _RANK), (1, _RANK, inner), (1, hidden, _RANK)
    return tuple(stack(*shape) for shape in shapes)


class Experts(Case):
    def weight_seed(self) -> int:
        """Sets that share the weights choose other experts."""
        return self.seed % _WEIGHT_SETS

    def build(self, tokens: int, *sizes: int) -> None:
        self.experts, self.k, self.hidden, self.inner = experts, k, hidden, inner = sizes
        self.gate_up = self.weight(experts, 2 * inner, hidden)
        self.down = self.weight(experts, hidden, inner)
        self.is_oai = self.key.format == "mxfp4"
        self.input, scores = (
            self.random.normal(tokens, hidden),
            self.random.around(1, tokens, experts),
        )
        if self.key.kind == "skewed":
            scores[::2, 0], scores[1::2, 0] = 2, 0
        weights, ids = scores.topk(k)
        self.weights, self.ids = weights / weights.sum(1, keepdim=True), ids.to(int32)
        self.lora: Sequence[tuple[Tensor, ...]] = ()
        if self.key.kind == "lora":
            self.lora = _adapters(self.device, self.weight_seed(), experts, hidden, inner)
            self.adapter = self.random.integers(0, _ADAPTERS, tokens)

    def contenders(self) -> Contenders:
        format, contenders = self.key.format, Contenders(ours=self.ours)
        if self.lora:
            return contenders | ({"fused_moe_lora": self.vllm_lora} if format == "bf16" else {})
        if format in _TABLE_ENDINGS:
            contenders["triton"] = partial(self.triton, None)
            nearest = _nearest_tiles(format, self.experts, self.inner, self.key.tokens)
            for number, tiles in enumerate(nearest):
                contenders[f"triton_tuned/{number}"] = partial(self.triton, tiles)
        if format != "bf16":
            contenders["humming_fp8" if self.is_fp8 else "humming"] = self.humming
        return contenders

    def ours(self) -> Tensor:
        lora = None
        if self.lora:
            a, b, down_a, down_b = self.lora
            lora = K.ExpertLora(self.adapter, gate_up=(a, b), down=(down_a, down_b))
        return K.moe_experts(
            *(self.input, self.gate_up.ours, self.down.ours),
            *(self.weights, self.ids),
            activation="swigluoai" if self.is_oai else "silu",
            gate_up_bias=self.gate_up.bias,
            down_bias=self.down.bias,
            lora=lora,
        )

    def triton(self, tiles: Options | None) -> Any:
        quant_config = None
        if self.is_fp8:
            quant_config = imported(f"{_MOE}.config").fp8_w8a8_moe_quant_config(
                self.gate_up.scales, self.down.scales, block_shape=[GROUP, GROUP]
            )
        with imported(_MOE).override_config(tiles):
            return imported(f"{_MOE}.fused_moe").fused_experts(
                *(self.input, self.gate_up.codes, self.down.codes, self.weights, self.ids),
                quant_config=quant_config,
            )

    def humming(self) -> Tensor:
        """When it is timed, its sum leaves out the router's weights, which flatters it a little."""
        ops, places = imported("vllm._custom_ops"), self.ids.numel()
        align = cache(
            partial(imported(f"{_MOE}.moe_align_block_size").moe_align_block_size, self.ids)
        )

        def product(layer: Any, k: int, rows: Tensor, scales: Tensor | None = None) -> Any:
            choose = imported("humming.tune").get_heuristics_config
            tiles = choose(layer.humming_config, places, gemm_type="indexed")
            sorted_ids, expert_ids, padded = align(tiles["block_shape"][0], self.experts)
            return layer(
                rows,
                input_scale=scales,
                sorted_ids=sorted_ids,
                expert_ids=expert_ids,
                num_tokens_padded=padded,
                top_k=k,
                valid_shape_m=places,
                compute_config=dict(gemm_type="indexed"),
                tuning_config=tiles,
            )

        halves = product(self.gate_up.humming, self.k, self.input)
        gated, scales = self.input.new_empty(places, self.inner), None
        if self.is_fp8:
            gated, scales = ops.silu_and_mul_per_block_quant(halves, GROUP, FP8)
        elif self.is_oai:
            torch.ops._C.silu_and_mul_with_clamp(gated, halves, _OAI_LIMIT, _OAI_ALPHA, 1.0)
        else:
            torch.ops._C.silu_and_mul(gated, halves)
        slots = product(self.down.humming, 1, gated, scales).view(-1, self.k, self.hidden)
        out = torch.empty_like(self.input)
        if not self.timed:
            return out.copy_((slots * self.weights[..., None]).sum(1))
        ops.moe_sum(slots, out)
        return out

    @cached_property
    def vllm_layer(self) -> Any:
        """vLLM's Triton experts with adapters. Its tokens are grouped by adapter for free."""
        tokens, options = self.key.tokens, imported(f"{_MOE}.config")
        settings = SimpleNamespace(max_loras=_ADAPTERS, specialize_active_lora=False)
        wrapper = imported("vllm.lora.punica_wrapper.punica_gpu").PunicaWrapperGPU
        punica = wrapper(tokens, tokens, self.device, lora_config=settings)
        punica.token_mapping_meta.prepare_tensors(self.adapter)
        config = options.FusedMoEConfig(
            num_experts=self.experts,
            num_local_experts=self.experts,
            num_logical_experts=self.experts,
            experts_per_token=self.k,
            hidden_dim=self.hidden,
            intermediate_size=self.inner,
            activation=imported(f"{_MOE}.activation").MoEActivation.SILU,
            device=self.device,
            routing_method=options.RoutingMethodType.TopK,
            moe_parallel_config=options.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=self.input.dtype,
            is_lora_enabled=True,
        )
        experts = imported(f"{_MOE}.experts.triton_moe").TritonExperts
        layer = experts(config, options.FUSED_MOE_UNQUANTIZED_CONFIG)
        context = imported(f"{_MOE}.experts.lora_context").MoELoRAContext(
            *self.lora,
            adapter_enabled=self.ids.new_ones(_ADAPTERS + 1),
            max_loras=_ADAPTERS,
            top_k=self.k,
            w13_num_slices=2,
            fully_sharded=False,
            tp_rank=0,
            tp_size=1,
            local_num_experts=self.experts,
            punica_wrapper=punica,
            use_tuned_config=False,
        )
        layer.set_lora_context(context)
        return layer

    def vllm_lora(self) -> Tensor:
        layer, out = self.vllm_layer, torch.empty_like(self.input)
        scratch = self.input.new_empty(2, self.ids.numel() * max(2 * self.inner, self.hidden))
        with imported(_MOE).override_config(None):
            layer.apply(
                *(out, self.input, self.gate_up.codes, self.down.codes, self.weights, self.ids),
                activation=layer.moe_config.activation,
                global_num_experts=self.experts,
                expert_map=None,
                a1q_scale=None,
                a2_scale=None,
                workspace13=scratch[0],
                workspace2=scratch[1],
                expert_tokens_meta=None,
                apply_router_weight_on_input=False,
            )
        return out

    def exact(self) -> Tensor:
        places = self.ids.flatten().argsort()
        experts, counts = self.ids.unique(return_counts=True)
        slots = self.input.new_empty(len(places), self.hidden, dtype=torch.float64)
        for expert, own in zip(experts.tolist(), places.split(counts.tolist()), strict=True):
            tokens = own // self.k
            gate, up = self.exact_product(0, expert, tokens, self.input[tokens].double()).chunk(
                2, 1
            )
            if self.is_oai:
                gate, up = gate.clamp(max=_OAI_LIMIT), up.clamp(-_OAI_LIMIT, _OAI_LIMIT) + 1
            gated = gate * (gate * (_OAI_ALPHA if self.is_oai else 1)).sigmoid() * up
            slots[own] = self.exact_product(1, expert, tokens, gated)
        return (slots.view(-1, self.k, self.hidden) * self.weights[..., None]).sum(1)

    def exact_product(self, step: int, expert: int, tokens: Tensor, rows: Tensor) -> Tensor:
        matrix = (self.gate_up, self.down)[step]
        out = rows @ matrix.values[expert].double().t()
        if matrix.bias is not None:
            out += matrix.bias[expert]
        if self.lora:
            mine = self.adapter[tokens], torch.arange(len(rows), device=self.device)
            pairs = zip(*self.lora[2 * step : 2 * step + 2], strict=True)
            deltas = (rows @ a[:, expert].double().mT @ b[:, expert].double().mT for a, b in pairs)
            out += torch.cat([delta[mine] for delta in deltas], 1)
        return out

    def moved(self) -> int:
        moved = len(self.ids.unique()) * (self.gate_up.nbytes + self.down.nbytes)
        if self.lora:
            pairs = len((self.ids * _ADAPTERS + self.adapter[:, None]).unique())
            moved += pairs * sum(matrix[0, 0].nbytes for stacks in self.lora for matrix in stacks)
        return moved + 2 * self.input.nbytes

    def flops(self) -> int:
        return 6 * self.ids.numel() * self.hidden * self.inner
