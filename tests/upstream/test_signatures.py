"""Each call that fits a signature of vLLM, SGLang or FlashInfer also fits the drop-in.

The packages are read, never imported. They may be installed, or be wheels on the path.
"""

import ast
import inspect
import re
from functools import cache, partial
from importlib import metadata
from inspect import Parameter, Signature

import pytest
import torch

from llm_kernels.compat import flashinfer, sglang, vllm

CUSTOM_OPS = """rotary_embedding rms_norm fused_add_rms_norm rms_norm_dynamic_per_token_quant
rms_norm_per_block_quant silu_and_mul_per_block_quant awq_dequantize scaled_fp8_quant moe_sum
moe_align_block_size topk_softmax topk_sigmoid grouped_topk reshape_and_cache_flash
merge_attn_states cutlass_scaled_mm awq_gemm"""
BGMV = "bgmv_shrink bgmv_expand bgmv_expand_slice"
GATED = "silu_and_mul gelu_and_mul gelu_tanh_and_mul"
NORMS = "rmsnorm fused_add_rmsnorm gemma_rmsnorm gemma_fused_add_rmsnorm"
GROUPS = " ".join(f"sgl_per_token_group_quant_{kind}" for kind in ("8bit", "fp8", "int8"))
QUANT, OPS = "vllm/model_executor/layers/quantization", "sglang/kernels/ops"
MOE = "vllm/model_executor/layers/fused_moe"
SOURCES = {
    "vllm/_custom_ops.py": CUSTOM_OPS,
    "vllm/lora/ops/torch_ops/lora_ops.py": f"{BGMV} {BGMV.replace('bgmv', 'sgmv')}",
    "vllm/lora/ops/xpu_ops/lora_ops.py": BGMV,
    "vllm/lora/ops/triton_ops/lora_shrink_op.py": "_lora_shrink",
    "vllm/lora/ops/triton_ops/lora_expand_op.py": "_lora_expand",
    f"{MOE}/fused_moe.py": "fused_experts",
    f"{QUANT}/awq_triton.py": "awq_dequantize_triton",
    f"{QUANT}/utils/fp8_utils.py": "per_token_group_quant_fp8",
    "sgl_kernel/elementwise.py": f"{NORMS} {GATED} rotary_embedding",
    "sgl_kernel/gemm.py": f"{GROUPS} sgl_per_token_quant_fp8",
    "sgl_kernel/moe.py": "moe_align_block_size topk_softmax topk_sigmoid moe_sum moe_sum_reduce",
    f"{OPS}/activation/activation.py": GATED,
    f"{OPS}/attention/rope.py": "rotary_embedding apply_rope_with_cos_sin_cache_inplace "
    "FusedSetKVBufferArg",
    f"{OPS}/layernorm/norm.py": "fused_add_rmsnorm",
    f"{OPS}/moe/__init__.py": "moe_align_block_size topk_softmax",
    f"{OPS}/moe/moe_align.py": "moe_align_block_size",
    f"{OPS}/moe/moe_fused_gate.py": "moe_fused_gate",
    f"{OPS}/quantization/__init__.py": "sgl_per_token_quant_fp8 sgl_per_token_group_quant_8bit",
    f"{OPS}/quantization/awq_dequantize.py": "awq_dequantize",
    f"{OPS}/quantization/awq_triton.py": "awq_dequantize_triton",
    f"{OPS}/quantization/fp8_kernel.py": "scaled_fp8_quant",
    f"{OPS}/quantization/per_tensor_quant_fp8.py": "per_tensor_quant_fp8",
    f"{OPS}/quantization/per_token_quant_fp8.py": "per_token_quant_fp8",
}
FLASHINFER = {
    "flashinfer/activation.py": flashinfer.activation,
    "flashinfer/norm/__init__.py": flashinfer.norm,
    "flashinfer/rope.py": flashinfer.rope,
    "flashinfer/sampling.py": flashinfer.sampling,
}
DISTRIBUTIONS = {"sgl_kernel": "sglang-kernel", "flashinfer": "flashinfer-python"}
# vLLM has no Python for these. Their schemas are strings in its library.
SCHEMAS = "rms_norm_static_fp8_quant", "fused_add_rms_norm_static_fp8_quant", "silu_and_mul_quant"
# Where upstream has two spellings, the one that holds the position here.
SPELLINGS = {
    ("bgmv_shrink", "lora_b_weights"): "lora_a_weights",
    ("moe_align_block_size", "expert_ids"): "experts_ids",
}


def file_of(path):
    package = path.split("/")[0]
    return metadata.distribution(DISTRIBUTIONS.get(package, package)).locate_file(path)


@cache
def tree_of(path):
    return ast.parse(file_of(path).read_text(encoding="utf-8"))


def signatures(path, name, walk=ast.walk):
    """One for each definition of the name, which may be a dataclass or an alias."""
    for node in walk(tree_of(path)):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            yield signature_of(node.args)
        elif isinstance(node, ast.ClassDef) and node.name == name:
            fields = [field.target.id for field in node.body if isinstance(field, ast.AnnAssign)]
            yield Signature([Parameter(field, Parameter.POSITIONAL_OR_KEYWORD) for field in fields])
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            yield from signatures(path, node.value.id, walk)


def members(path, name):
    (found,) = (node for node in tree_of(path).body if getattr(node, "name", None) == name)
    return found.body


def default_of(node):
    """A member of vLLM's MoEActivation counts as its value."""
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "MoEActivation":
        body = members(f"{MOE}/activation.py", "MoEActivation")
        values = {m.targets[0].id: m.value for m in body if isinstance(m, ast.Assign)}
        node = values[node.attr]
    return ast.literal_eval(node) if node else Parameter.empty


def signature_of(args):
    assert not (args.posonlyargs or args.vararg or args.kwarg)
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults
    return Signature(
        [
            Parameter(arg.arg, kind, default=default_of(value))
            for kind, names, values in (
                (Parameter.POSITIONAL_OR_KEYWORD, args.args, defaults),
                (Parameter.KEYWORD_ONLY, args.kwonlyargs, args.kw_defaults),
            )
            for arg, value in zip(names, values, strict=True)
        ]
    )


def our_signature(function):
    """A function with two signatures passes `*args` and `**kwargs` on to one that names them."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(named) < len(parameters):
        helpers = function.__globals__
        rest = helpers.get("_gate") or partial(helpers["_expand_options"], 0)
        named += inspect.signature(rest).parameters.values()
    return Signature(named)


def assert_fits(function, theirs):
    ours, parameters = our_signature(function), theirs.parameters.values()
    positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
    spelled = {SPELLINGS.get((function.__name__, name), name): name for name in positional}
    assert ours.bind_partial(*positional).arguments == spelled
    keywords = {name: name for name in theirs.parameters}
    assert ours.bind(**keywords).arguments == keywords
    required = ours.bind(**{p.name: p.name for p in parameters if p.default is p.empty})
    required.apply_defaults()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    assert {name: required.arguments[name] for name in defaults} == defaults


@pytest.mark.parametrize(
    ("path", "name"), [(path, name) for path, names in SOURCES.items() for name in names.split()]
)
def test_signature(path, name):
    found = list(signatures(path, name))
    assert found
    for theirs in found:
        assert_fits(getattr(vllm if path.startswith("vllm") else sglang, name.lstrip("_")), theirs)


@pytest.mark.parametrize(
    ("path", "name"), [(path, name) for path, ours in FLASHINFER.items() for name in ours.__all__]
)
def test_flashinfer_signature(path, name):
    # The file also has inner functions of these names.
    (theirs,) = signatures(path, name, lambda tree: tree.body)
    assert_fits(getattr(FLASHINFER[path], name), theirs)


def test_the_sigmoid_of_sglang_0_5():
    """It had two options more than `sgl_kernel`'s, and SGLang 1.0 has none of its own."""
    outputs = "topk_weights, topk_ids, gating_output, renormalize=False, correction_bias=None"
    source = f"lambda {outputs}, routed_scaling_factor=1.0, num_fused_shared_experts=0: None"
    assert_fits(sglang.topk_sigmoid, signature_of(ast.parse(source, mode="eval").body.args))


def test_flashinfer_exports():
    """The package has each function of its modules that FlashInfer's package has."""
    nodes = ast.walk(tree_of("flashinfer/__init__.py"))
    theirs = {node.asname for node in nodes if isinstance(node, ast.alias)}
    ours = {name for module in FLASHINFER.values() for name in module.__all__}
    assert ours & theirs == set(flashinfer.__all__) - {"activation", "norm", "rope", "sampling"}


def test_fused_experts_reads_only_what_a_quant_config_has():
    read = set(re.findall(r"\bconfig\.(\w+)", inspect.getsource(vllm.fused_experts)))
    body = members(f"{MOE}/config.py", "FusedMoEQuantConfig")
    assert read and read <= {node.name for node in body if isinstance(node, ast.FunctionDef)}


def test_schemas():
    library = file_of("vllm/_C_stable_libtorch.abi3.so").read_bytes()
    for name in SCHEMAS:
        (text,) = re.findall(rb"\0(%b\([^\0]*)" % name.encode(), library)
        arguments = torch._C.parse_schema(text.decode()).arguments
        assert not any(argument.has_default_value() for argument in arguments)
        kind = Parameter.POSITIONAL_OR_KEYWORD
        assert_fits(getattr(vllm, name), Signature([Parameter(a.name, kind) for a in arguments]))


@pytest.mark.parametrize(
    ("module", "package", "others"),
    [
        # New vLLM has no wrapper for the activations.
        (vllm, "vllm", [*SCHEMAS, *GATED.split()]),
        (sglang, "sgl", ["sgl_per_tensor_quant_fp8"]),
    ],
)
def test_no_function_is_left_out(module, package, others):
    listed = " ".join(names for path, names in SOURCES.items() if path.startswith(package))
    assert set(module.__all__) == {name.lstrip("_") for name in listed.split()} | set(others)
