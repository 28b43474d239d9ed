"""Upstream Triton takes every kernel that the conformance suite launched or a model would.

The session runs this once for each release that a current triton-ascend builds on.
"""

import os

import pytest
import triton
import triton.language as tl
from ascend_host import front_end, record

from kernels_ascend._launch import Kernel

from .. import models


@pytest.fixture(autouse=True, scope="module")
def empty_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


def compiled(calls):
    with front_end.compiling() as found:
        models.launch(calls)
    return found


def test_this_is_the_release_that_was_asked_for():
    assert triton.__version__ == os.environ["ASCEND_HOST_TRITON"]
    assert not hasattr(triton, "triton_patch")


def test_every_kernel_that_a_model_selects():
    found = compiled(models.gated_calls())
    assert set(found.values()) == models.kernel_names()


def test_every_kernel_that_the_suite_launched():
    with front_end.compiling() as found:
        record.replay()
    assert set(found.values()) == models.kernel_names()


def test_token_counts_cause_no_recompile():
    models.assert_no_recompiles(compiled)


@Kernel
def saturating(x: tl.tensor, out: tl.tensor):
    tl.store(out, tl.cast(tl.load(x), tl.int8, overflow_mode="saturate"))


def test_what_only_triton_ascend_3_2_0_allows_fails():
    words = models.empty(models.INT32, 1)
    with front_end.compiling(), pytest.raises(triton.CompilationError) as caught:
        saturating[1](words, words)
    assert (
        "unexpected keyword argument 'overflow_mode'" in f"{caught.value}{caught.value.__cause__}"
    )
