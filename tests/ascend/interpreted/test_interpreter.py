"""The mended interpreter, and what only it can show. Runs with the conformance suite."""

from dataclasses import replace

import pytest
import torch
import triton.language as tl
from ascend_host import driver, record
from conformance import attention
from conformance.compare import assert_all_same_bits
from conformance.rig import Rig
from conformance.samples import each_sample, sample
from triton.runtime.interpreter import interpreter_builder

import llm_kernels as K
from kernels_ascend._launch import Kernel


@Kernel
def copy(source: tl.tensor, target: tl.tensor, first: tl.int64):
    lane = first + tl.arange(0, 8)
    tl.store(target + lane, tl.load(source + lane))


@pytest.mark.parametrize(("sizes", "first"), [((7, 8), 0), ((8, 7), 0), ((8, 8), -1)])
def test_an_access_out_of_bounds_fails(monkeypatch, sizes, first):
    monkeypatch.delenv(record.VARIABLE, raising=False)
    source, target = (torch.zeros(64)[16 : 16 + size] for size in sizes)
    with pytest.raises(IndexError, match="none of the kernel's tensors"):
        copy[1](source, target, first)


@each_sample
def test_with_the_cores_of_a_real_chip(device, name):
    rig = Rig(device, seed=name)
    call = sample(rig, name, 70)
    call.assert_agree(call(call.tensors(device)), rig.reference(call))


@pytest.mark.parametrize("lengths", [[1280], [1, 1215, 0, 33], [32] * 40])
def test_sgmv_shares_its_tiles_evenly(device, monkeypatch, lengths):
    driver.stand_in(cube_cores=8, vector_cores=16)
    dot, tiles = interpreter_builder.create_dot, [0] * 8

    def counted(*operands):
        tiles[interpreter_builder.grid_idx[0]] += 1
        return dot(*operands)

    monkeypatch.setattr(interpreter_builder, "create_dot", counted)
    x, a, out = torch.ones(sum(lengths), 8), torch.ones(1, 4, 8), torch.empty(sum(lengths), 4)
    K.sgmv_shrink(x, a, out, torch.tensor(lengths), torch.zeros(len(lengths), dtype=torch.int32))
    assert (out == 8).all()
    assert 5 <= min(tiles) <= max(tiles) <= min(tiles) + 1


@pytest.mark.parametrize("window", [None, 45])
def test_attention_has_the_same_bits_in_any_batch(device, window):
    """A chunk among others, whose tiles hold queries, and decodes, whose tiles hold heads."""
    rig = Rig(device, seed=window or 0)
    batch = attention.draw(rig, [(3, 20), (34, 100)], torch.float32, heads=2, kv_heads=1)

    def attend(batch):
        return K.paged_attention(**vars(batch.paged(rig, 48)), window=window, return_lse=True)

    whole = attend(batch)
    for query in (0, 13, 33):
        alone = batch.select(1).with_keys(slice(67 + query))
        alone = replace(alone, queries=[batch.queries[1][query, None]])
        assert_all_same_bits(attend(alone), [each[3 + query, None] for each in whole])
