"""The FlashAttention drop-in takes each keyword of vLLM's and SGLang's builds, at its default."""

import ast
import inspect

import pytest
from test_signatures import tree_of

from llm_kernels.compat import _flash_options, flash_attn

SGLANG = "sgl_kernel/flash_attn.py", "sglang/kernels/ops/attention/flash_attention.py"
SOURCES = [
    ("vllm/vllm_flash_attn/flash_attn_interface.py", "flash_attn_varlen_func"),
    *((path, name) for path in SGLANG for name in flash_attn.__all__),
]


@pytest.mark.parametrize(("path", "name"), SOURCES)
def test_keywords(path, name):
    (args,) = [node.args for node in tree_of(path).body if getattr(node, "name", None) == name]
    assert not (args.posonlyargs or args.vararg or args.kwonlyargs or args.kwarg)
    names = [arg.arg for arg in args.args]
    required = len(names) - len(args.defaults)
    ours = inspect.signature(getattr(flash_attn, name))
    assert not ours.bind(**dict.fromkeys(names[:required])).arguments.get("others")
    for keyword, node in zip(names[required:], args.defaults, strict=True):
        default = node.id if isinstance(node, ast.Name) else ast.literal_eval(node)
        if keyword not in ours.parameters:
            _flash_options.expect_off(name, {keyword: default})
        elif (keyword, default) != ("window_size", None):  # which means (-1, -1)
            assert ours.parameters[keyword].default == default
