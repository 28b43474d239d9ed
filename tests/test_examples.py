"""The examples in docstrings and in the docs run, and print what they show."""

import doctest
import re

import pytest
import torch
from pages import PAGES, ROOT, python_samples, scripts

import llm_kernels
from llm_kernels.compat import flash_attn, sglang, vllm

PUBLIC = [getattr(llm_kernels, name) for name in llm_kernels.__all__ if name != "NoBackendError"]
# tests/models/test_smollm2.py runs the first, tests/vllm_plugin/test_layers.py the second, and
# test_extending.py the third. The last are excerpts.
SCRIPTS = {"transformers.md": 1, "vllm.md": 1, "extending.md": 2, "engines.md": 5}


def run(text, name, names):
    example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    return doctest.DocTestRunner(verbose=False).run(example)


@pytest.mark.parametrize(
    "item", [*PUBLIC, vllm, sglang, flash_attn], ids=lambda item: item.__name__
)
def test_docstring(item):
    failed, attempted = run(item.__doc__, item.__name__, {"torch": torch, **vars(llm_kernels)})
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize("page", [page for page in PAGES if python_samples(page)])
def test_docs(page):
    """A page's doctests share their names. Any other sample needs a test of its own."""
    assert len(scripts(page)) <= SCRIPTS.get(page, 0)
    doctests = [sample for sample in python_samples(page) if sample not in scripts(page)]
    failed, attempted = run("\n".join(doctests), page, {})
    assert attempted >= len(doctests)
    assert failed == 0


@pytest.mark.parametrize("excerpt", scripts("engines.md"), ids=lambda text: text.split()[1])
def test_an_excerpt_is_in_the_file_that_it_names(excerpt):
    path, code = re.fullmatch(r"# (\S+)\n(.+)", excerpt, re.S).groups()
    assert " ".join(code.split()) in " ".join((ROOT / path).read_text().split())
