"""The op of docs/extending.md works from its four files, and the derived files are up to date."""

import json
import re

import pytest
from installed import sites
from pages import PAGES

from devtools import derived

# An op with a tuned kernel alone, and with what elementwise ops lack: 5-D tensors of 8 bits.
SPEC = """
from typing import Annotated
import torch
from .._examples import Examples
from .._op import op
from .._signature import In, Out

__all__ = []

def _example(data, tokens, width=3):
    input = data.integers(0, 100, tokens, 2, 2, 2, width, dtype=torch.uint8)
    return dict(input=input, out=data.output(*input.shape, dtype=torch.uint8))

@op(args="BumpArgs", examples=Examples(_example, {}), flops="0")
def _bump(
    out: Annotated[torch.Tensor, Out("..., width", "input")],
    input: Annotated[torch.Tensor, In("..., width", torch.uint8, dims=(1, 5))],
):
    out.copy_(input + 1)
"""
HEADER = """
#pragma once
#include "launch/types.h"
namespace llm_kernels { struct BumpArgs { uint8_t* out; int64_t size; }; }
#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {
inline void bind(BumpCall& c) { c.run(BumpArgs{c.out.data<uint8_t>(), c.out.numel()}); }
}
#endif
"""
# It leaves its mark in a tensor of one element, and declines the rest.
KERNEL = """
#include "launch/bump.h"
namespace llm_kernels {
bool launch_tuned(const BumpArgs& args, Context&) { return args.size == 1 && (*args.out = 77); }
}
"""


@pytest.mark.parametrize("path", derived.contents(), ids=lambda path: path.name)
def test_a_derived_file_is_up_to_date(path):
    assert path.read_text() == derived.contents()[path], "run: nox -s derive"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs Python in a copy of the tree that has the new ops, and no other CPU kernel."""
    root = tmp_path_factory.mktemp("tree")
    sites.copy_sources(root, "common", "devtools", "docs", "packages", "tests")
    kernels = root / "packages/kernels-cpu/csrc"
    for old in (*kernels.glob("kernels/*.cpp"), kernels / "moe_align.cpp"):
        old.unlink()
    pattern = r"^```\w+\n(?:#|//) (\S+/\S+)\n(.*?)^```"
    files = dict(re.findall(pattern, PAGES["extending.md"].read_text(), re.S | re.M))
    assert len(files) == 4
    files["common/src/kernels_common/_ops/bump.py"] = SPEC
    files |= {"common/csrc/launch/bump.h": HEADER, kernels / "bump.cpp": KERNEL}
    for name, text in files.items():
        (root / name).write_text(text)
    sources = (root / name for name in ("common", "packages/llm-kernels", "packages/kernels-cpu"))
    site = sites.install(root / "site", *sites.build_wheels(root / "dist", *sources).values())
    folders = [root, site, sites.link_dependencies(tmp_path_factory.mktemp("dependencies"))]
    return lambda *arguments: sites.output_of(sites.python(folders, *arguments))


def test_the_new_ops_get_the_whole_suite(run):
    chosen = "-k", "squared_relu or bump", "-m", "not huge and not compile"
    report = run("-m", "pytest", "-q", "-W", "ignore", "tests/conformance", *chosen)
    assert int(re.search(r"(\d+) passed", report)[1]) > 60


def test_a_compiled_backend_may_lack_ops_and_decline_calls(run):
    report = json.loads(run("-m", "llm_kernels", "check", "--json", "--op=squared_relu"))
    tiers = report["doctor"]["backends"][0]["tiers"]
    found = [tiers[name] for name in ("squared_relu", "bump", "rms_norm", "add_lora")]
    assert report["ok"]
    assert found == [["native"], ["tuned", "composite"], ["composite"], []]
    code = """if True:
        import torch, llm_kernels
        for size in (1, 2):
            out = torch.zeros(size, dtype=torch.uint8)
            torch.ops.llm_kernels.bump(out, out + 4)
            print(out.tolist())
    """
    assert run("-c", code) == "[77]\n[5, 5]\n"
