"""Huawei's compiler takes every kernel that the conformance suite launched or a model would."""

import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import triton.language as tl
from ascend_host import compiler, record

from kernels_ascend import _lora
from kernels_ascend._launch import Kernel, Tile
from kernels_common import OPS, Fusion

from .. import models

# Only these must go through memory one element at a time: an expert map, and the sorted ids.
SCATTERED = {"_classify", "_place"}


def selected_by(launch):
    with compiler.collecting() as found:
        launch()
    return found


def hazards(name, ttir, linalg):
    """What compiles, and passes in the interpreter, but would be wrong or slow on the chip."""
    found = []
    masked = re.findall(r"tt\.load %\S+, %|tt\.store %\S+, %\S+, %", ttir)
    shortened = re.findall(r"(?:memref\.copy|in writable) %subview", linalg)
    if len(shortened) != len(masked):
        found.append("a mask is served by accessing all lanes")
    if re.search(r"iter_args\(.*\) -> \(.*\bindex\b", linalg):
        found.append("a loop carries a vector into an address, and its updates may be dropped")
    if "ExtractedLoadOrStore" in linalg and name not in SCATTERED:
        found.append("memory is accessed one element at a time")
    return found


def faults(specialisation):
    try:
        ttir, linalg = compiler.lower(specialisation)
        planned = compiler.plan(specialisation, linalg)
    except compiler.CompileError as error:
        return [str(error)]
    found = hazards(specialisation.name, ttir, linalg)
    if ("mma_tile" in planned) != (specialisation.name in models.ON_THE_CUBE):
        found.append("sgmv and attention, and nothing else, must use the cube unit")
    return [f"{specialisation}: {fault}" for fault in found]


def gate(specialisations):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return [fault for found in pool.map(faults, specialisations.values()) for fault in found]


def names(specialisations):
    return {each.name for each in specialisations.values()}


def test_every_specialisation_compiles():
    launched = selected_by(record.replay)
    calls = list(models.gated_calls())
    real = selected_by(functools.partial(models.launch, calls))
    unfused = {name for name, op in OPS.items() if not isinstance(op, Fusion)}
    assert {call[0] for call in calls} >= unfused
    assert names(launched) == names(real) == models.kernel_names()
    print(f"{len(launched | real)} specialisations, {len(real)} of them for real models")
    assert not (found := gate(launched | real)), "\n".join(found)


def test_an_oversized_tile_fails(monkeypatch):
    monkeypatch.setattr(_lora, "_BGMV_TILES", (Tile(16, 4096),))
    call = next(models.calls(1, models.FP32, ["bgmv_shrink"]))
    (fault,) = gate(selected_by(lambda: models.launch([call])))
    assert "ub overflow" in fault


@Kernel
def masked_by_data(x: tl.tensor, out: tl.tensor):
    lane = tl.arange(0, 64)
    values = tl.load(x + lane)
    tl.store(out + lane, values, mask=values > 0)


@Kernel
def carried_into_an_address(x: tl.tensor, out: tl.tensor, steps: tl.int64):
    lane = tl.arange(0, 64)
    places = tl.zeros((64,), tl.int32)
    for _ in range(steps):
        values = tl.load(x + lane)
        tl.store(out + places + lane, values)
        places += 64


@Kernel
def gathered(x: tl.tensor, out: tl.tensor):
    lane = tl.arange(0, 64)
    tl.store(out + lane, tl.load(x + tl.load(x + lane)))


@pytest.mark.parametrize(
    ("kernel", "numbers", "hazard"),
    [
        (masked_by_data, (), "accessing all lanes"),
        (carried_into_an_address, (2,), "updates may be dropped"),
        (gathered, (), "one element at a time"),
    ],
)
def test_a_hazard_fails(kernel, numbers, hazard):
    words = models.empty(models.INT32, 64)
    assert hazard in "".join(gate(selected_by(lambda: kernel[1](words, words, *numbers))))
