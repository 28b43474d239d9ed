"""vLLM's compiler fuses some of its own ops, and would not know ours. There we step aside."""

from importlib import import_module
from typing import Any

from torch.compiler import is_compiling

# The ops that each pass of the compiler looks for.
_QUANTISING = {
    "fuse_norm_quant": ("norm", "fp8"),
    "fuse_act_quant": ("activation", "fp8"),
    "fuse_attn_quant": ("fp8",),
}
_OTHERS = {
    "fuse_allreduce_rms": ("norm", "fp8"),
    "fuse_act_padding": ("norm",),
    "fuse_mla_dual_rms_norm": ("norm",),
    "enable_qk_norm_rope_fusion": ("norm", "rotary"),
    "fuse_qk_norm_rope_kvcache": ("norm", "rotary"),
    "fuse_rope_kvcache": ("rotary",),
    "fuse_rope_kvcache_cat_mla": ("rotary",),
}

FUSED = dict.fromkeys(("norm", "activation", "fp8", "rotary"), False)


def note(config: Any) -> None:
    compilation, model = config.compilation_config, config.model_config
    passes = _OTHERS | (_QUANTISING if getattr(config, "quant_config", None) else {})
    if not getattr(model, "use_mla", False):
        del passes["fuse_rope_kvcache_cat_mla"]
    on = [ops for name, ops in passes.items() if getattr(compilation.pass_config, name, False)]
    for op in FUSED:
        FUSED[op] = bool(compilation.mode) and any(op in ops for ops in on)


def reduces_in_norms(passes: Any) -> bool:
    """Whether a pass joins the sum over ranks with the norm and quantisation after it."""
    return any(getattr(passes, name, False) for name in ("fuse_allreduce_rms", "enable_sp"))


def is_fused(op: str) -> bool:
    return is_compiling() and FUSED[op]


def share_producers(theirs: type, ours: type) -> None:
    """vLLM finds the kernel that both activates and quantises by the activation's exact class."""
    try:
        module = import_module("vllm.model_executor.layers.fusion.fused_act_quant")
    except ImportError:
        return  # an older vLLM
    for name in ("_FUSED_ACT_QUANT", "_FUSED_ACT_QUANT_SUPPORT"):
        table = getattr(module, name, {})
        table |= {(ours, key): value for (kind, key), value in table.items() if kind is theirs}
