"""A decoder layer's four products with their norms and activation, launched back to back.

A fixed tensor stands in for attention's result. The peers use vLLM's norm, activation and
quantisation, and for fp8 also its fusions of them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import llm_kernels as K

from ..peers import imported
from .case import Case, Contenders
from .linear import ALIGNED_TOKENS, PEERS, Quantised, vllm_quantised
from .weights import FP8, GROUP, Weight

_EPS = 1e-6


class Layer(Case):
    separated = False

    def build(self, tokens: int, *sizes: int) -> None:
        hidden, qkv, inner = sizes
        shapes = (qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)
        self.matrices = [self.weight(*shape) for shape in shapes]
        self.input, self.residual, self.attended = self.random.normal(3, tokens, hidden)
        self.gains = 1 + self.random.normal(2, hidden, std=0.1)

    def contenders(self) -> Contenders:
        name, product = next(iter(PEERS[self.key.format].items()))
        contenders: Contenders = {"ours": self.ours, name: partial(self.peer, product, False)}
        if self.is_fp8:
            contenders["ours/fused"] = partial(self.ours, fused=True)
            contenders[f"{name}/fused"] = partial(self.peer, product, True)
        return contenders

    def joined(self, qkv: Tensor, out: Tensor) -> Tensor:
        return out if self.timed else torch.cat([qkv, out], 1)

    def ours(self, fused: bool = False) -> Tensor:
        def normed_product(input: Tensor, gain: Tensor, weight: Any, **options: Any) -> Tensor:
            if not fused:
                K.fused_add_rms_norm(input, self.residual, gain, _EPS)
                return K.linear(input, weight, **options)
            blocks = self.key.format == "fp8_blocks"
            codes, scales = K.fused_add_rms_norm_fp8_quant(
                input,
                self.residual,
                gain,
                _EPS,
                group_size=GROUP if blocks else None,
                column_major_scales=blocks,
            )
            return K.linear(codes, weight, input_scale=scales, out_dtype=input.dtype, **options)

        to_qkv, project, gate_up, down = (matrix.ours for matrix in self.matrices)
        qkv = normed_product(self.input, self.gains[0], to_qkv)
        projected = K.linear(self.attended, project)
        gated = normed_product(projected, self.gains[1], gate_up, activation="silu")
        return self.joined(qkv, K.linear(gated, down))

    def peer(self, product: Callable[[Any, Weight], Tensor], fused: bool) -> Tensor:
        ops, format = imported("vllm._custom_ops"), self.key.format

        def staged(input: Tensor) -> Tensor | Quantised:
            return vllm_quantised(format, input) if self.is_fp8 else input

        def normed(input: Tensor, gain: Tensor) -> Tensor | Quantised:
            if not fused:
                ops.fused_add_rms_norm(input, self.residual, gain, _EPS)
                return staged(input)
            norm = ops.rms_norm_dynamic_per_token_quant
            if format == "fp8_blocks":
                layout = dict(is_scale_transposed=True, tma_alignment=ALIGNED_TOKENS)
                norm = partial(ops.rms_norm_per_block_quant, group_size=[1, GROUP], **layout)
            return Quantised(*norm(input, gain, _EPS, FP8, residual=self.residual))

        def gated(input: Tensor) -> Tensor | Quantised:
            if fused and format == "fp8_blocks" and len(input) % ALIGNED_TOKENS == 0:
                return Quantised(*ops.silu_and_mul_per_block_quant(input, GROUP, FP8, None, True))
            out = input.new_empty(len(input), input.size(1) // 2)
            torch.ops._C.silu_and_mul(out, input)
            return staged(out)

        to_qkv, project, gate_up, down = self.matrices
        qkv = product(normed(self.input, self.gains[0]), to_qkv)
        projected = product(staged(self.attended), project)
        return self.joined(
            qkv, product(gated(product(normed(projected, self.gains[1]), gate_up)), down)
        )

    def exact(self) -> Tensor:
        def normed(rows: Tensor, gain: Tensor) -> Tensor:
            return torch.nn.functional.rms_norm(rows, gain.shape, gain.double(), _EPS)

        to_qkv, project, gate_up, down = (matrix.values.double().t() for matrix in self.matrices)
        residual = self.input.double() + self.residual
        qkv = normed(residual, self.gains[0]) @ to_qkv
        residual += self.attended.double() @ project
        gate, up = (normed(residual, self.gains[1]) @ gate_up).chunk(2, 1)
        return self.joined(qkv, (gate * gate.sigmoid() * up) @ down)

    def moved(self) -> int:
        """The weights alone."""
        return sum(matrix.nbytes for matrix in self.matrices)

    def flops(self) -> int:
        return 2 * self.key.tokens * sum(matrix.rows * matrix.columns for matrix in self.matrices)
