"""One linear layer. An fp8 weight gets an fp8 input, except in the kind "quantising"."""

import json
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16

import llm_kernels as K

from ..peers import imported
from .case import Case, Contenders
from .weights import GROUP, Weight, spread

# DeepGEMM and CUTLASS read block scales by columns, which must start at multiples of this.
ALIGNED_TOKENS = 4


class Quantised(NamedTuple):
    codes: Tensor
    scales: Tensor


def vllm_quantised(format: str, input: Tensor) -> Quantised:
    if format == "fp8":
        quantise = imported("vllm._custom_ops").scaled_fp8_quant
        return Quantised(*quantise(input, use_per_token_if_dynamic=True))
    utils = imported("vllm.model_executor.layers.quantization.utils.fp8_utils")
    layout = dict(column_major_scales=True, tma_aligned_scales=True, use_ue8m0=False)
    return Quantised(*utils.per_token_group_quant_fp8(input, GROUP, **layout))


def _cublas(input: Tensor, weight: Weight) -> Any:
    return torch.nn.functional.linear(input, weight.codes)


def _cutlass(input: Quantised, weight: Weight) -> Any:
    product = imported("vllm._custom_ops").cutlass_scaled_mm
    return product(input.codes, weight.codes.t(), input.scales, weight.scales.t(), bfloat16)


def _torch(input: Quantised, weight: Weight) -> Any:
    scales = weight.scales.view(1, -1)
    return torch._scaled_mm(input.codes, weight.codes.t(), input.scales, scales, out_dtype=bfloat16)


def _deep_gemm(input: Quantised, weight: Weight) -> Any:
    out = input.codes.new_empty(len(input.codes), weight.rows, dtype=bfloat16)
    product = imported("vllm.utils.deep_gemm").fp8_gemm_nt
    product(tuple(input), (weight.codes, weight.scales), out, is_deep_gemm_e8m0_used=False)
    return out


def _machete(input: Tensor, weight: Any) -> Any:
    return imported("vllm._custom_ops").machete_mm(input, *weight.machete)


@cache
def _humming_tiles(config: Any, tokens: int) -> str:
    """Humming's own choice. Left to make it, it compiles its tiles for every batch size."""
    choices = imported("humming.tune").get_heuristics_config(config)
    return json.dumps(next(tiles for low, high, tiles in choices if low < tokens <= high))


def _humming(input: Tensor, weight: Weight) -> Any:
    layer = weight.humming
    return layer(input, tuning_config=_humming_tiles(layer.humming_config, len(input)))


PEERS: dict[str, dict[str, Callable[[Any, Weight], Tensor]]] = {
    "bf16": {"cublas": _cublas},
    "fp8": {"cutlass": _cutlass, "torch": _torch},
    "fp8_blocks": {"deep_gemm": _deep_gemm, "cutlass": _cutlass},
    "int4": {"humming": _humming, "machete": _machete},
    "mxfp4": {"humming": _humming},
}


class Linear(Case):
    def build(self, tokens: int, *sizes: int) -> None:
        self.matrix = self.weight(*sizes)
        columns = self.matrix.columns
        self.scales: Tensor | None = None
        self.given: Tensor | Quantised  # to the peers
        if not self.is_fp8 or self.key.kind == "quantising":
            self.input = self.given = self.random.normal(tokens, columns)
            return
        if self.key.format == "fp8":
            self.given = Quantised(*self.random.fp8(1, tokens, columns, scales=(tokens, 1)))
        else:
            padded = -(-tokens // ALIGNED_TOKENS) * ALIGNED_TOKENS
            codes, scales = self.random.fp8(1, padded, columns, scales=(columns // GROUP, padded))
            self.given = Quantised(codes, scales.t())
        self.input, self.scales = (tensor[:tokens] for tensor in self.given)

    def contenders(self) -> Contenders:
        peers = PEERS[self.key.format]
        unpadded = self.key.kind == "quantising" and self.key.tokens % ALIGNED_TOKENS
        if unpadded and self.key.format == "fp8_blocks":  # CUTLASS would need padding
            peers = {"deep_gemm": _deep_gemm}
        return {"ours": self.ours} | {name: partial(self.peer, f) for name, f in peers.items()}

    def ours(self) -> Tensor:
        return K.linear(self.input, self.matrix.ours, input_scale=self.scales, out_dtype=bfloat16)

    def peer(self, product: Callable[[Any, Weight], Tensor]) -> Tensor:
        quantising = self.key.kind == "quantising"
        input = vllm_quantised(self.key.format, self.input) if quantising else self.given
        return product(input, self.matrix)[: self.key.tokens]

    def exact(self) -> Tensor:
        input = self.input if self.scales is None else spread(self.scales, self.input)
        return input.double() @ self.matrix.values.double().t()

    def tolerance(self) -> float:
        return super().tolerance() if self.scales is None else 0.02

    def moved(self) -> int:
        return self.matrix.nbytes + self.input.nbytes + 2 * self.key.tokens * self.matrix.rows

    def flops(self) -> int:
        return 2 * self.input.numel() * self.matrix.rows
