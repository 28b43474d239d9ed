"""SGLang's norms and activations, and its per-group quantisation."""

from torch import Tensor, float32

from kernels_common._ops import activation, norm
from kernels_common._ops.fp8 import FMAX

from .. import _ops
from ._shared import expect_fp8, quantise_groups


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    """As `llm_kernels.rms_norm`. `enable_pdl` only shapes SGLang's own launch."""
    return norm.rms_norm(input, weight, eps, out=out)


def fused_add_rmsnorm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """As `llm_kernels.fused_add_rms_norm`. `enable_pdl` only shapes SGLang's own launch."""
    _ops.fused_add_rms_norm(input, residual, weight, eps)


def silu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """As `llm_kernels.silu_and_mul`."""
    return activation.silu_and_mul(input, out=out)


def gelu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """As `llm_kernels.gelu_and_mul`."""
    return activation.gelu_and_mul(input, out=out)


def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """As `llm_kernels.gelu_and_mul` with `approximate="tanh"`."""
    return activation.gelu_and_mul(input, approximate="tanh", out=out)


def sgl_per_token_group_quant_8bit(
    input: Tensor,
    output_q: Tensor,
    output_s: Tensor,
    group_size: int,
    eps: float,
    fp8_min: float,
    fp8_max: float,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Tensor | None = None,
    enable_v2: bool | None = None,
) -> None:
    """As `llm_kernels.per_group_fp8_quant` or `silu_and_mul_fp8_quant`, into the two outputs.

    The scales are fp32, with any strides. `enable_v2` only chooses among SGLang's own kernels.
    """
    name = "sgl_per_token_group_quant_8bit"
    expect_fp8(name, "output_q", output_q.dtype)
    top = FMAX[output_q.dtype]
    if fp8_min != -top or fp8_max != top:
        raise NotImplementedError(f"{name}: fp8_min and fp8_max must be {-top} and {top}")
    if masked_m is not None:
        raise NotImplementedError(f"{name}: masked_m is not implemented")
    if scale_ue8m0 and output_s.dtype != float32:
        raise NotImplementedError(f"{name}: scale_ue8m0 with packed scales is not implemented")
    op = _ops.silu_and_mul_fp8_quant if fuse_silu_and_mul else _ops.per_group_fp8_quant
    quantise_groups(name, op, output_q, output_s, input, group_size, eps, scale_ue8m0)


sgl_per_token_group_quant_fp8 = sgl_per_token_group_quant_8bit
