"""The examples in docstrings and in the docs run, and print what they show."""

import doctest
from pathlib import Path

import pytest
import torch

import llm_kernels
from llm_kernels.compat import sglang, vllm

PUBLIC = [getattr(llm_kernels, name) for name in llm_kernels.__all__ if name.islower()]
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(text, name, names):
    example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    return doctest.DocTestRunner(verbose=False).run(example)


@pytest.mark.parametrize("item", [*PUBLIC, vllm, sglang], ids=lambda item: item.__name__)
def test_docstring(item):
    failed, attempted = run(item.__doc__, item.__name__, {"torch": torch, **vars(llm_kernels)})
    assert attempted > 0
    assert failed == 0


def test_docs():
    results = [run(page.read_text().replace("```", ""), page.name, {}) for page in PAGES]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
