"""Loads plugins as vLLM does, and counts the calls that reach our registered ops."""

from collections import Counter
from contextlib import contextmanager

import torch
from vllm import plugins

FLOATS = [torch.float32, torch.bfloat16]


def load_plugins():
    plugins.plugins_loaded = False
    plugins.load_general_plugins()


@contextmanager
def calls(**expected):
    """The block calls exactly these ops of ours, this often."""
    with torch.autograd.profiler.profile() as profile:
        yield
    names = (event.name.partition("::") for event in profile.function_events)
    assert Counter(op for namespace, _, op in names if namespace == "llm_kernels") == expected


def assert_rounds_to(got, exact):
    """`got` is the fp32 result `exact`, to the precision of its own dtype."""
    torch.testing.assert_close(got, exact.to(got.dtype))
