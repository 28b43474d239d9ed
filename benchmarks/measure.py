"""One case: check every contender's result, then time them all on the same inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import timing
from .peers import reason
from .workloads import Workload

MAX_SETS = 64
# Input sets take turns until they fill the cache this many times over, or there are MAX_SETS.
CACHE_FILLS = 6
# A call that takes more microseconds than this, as a composite may, is timed on one set alone.
SLOW = 2000


@dataclass
class Result:
    op: str
    shape: Sequence[Any]
    odd: bool
    moved: int  # the fewest bytes, on average over the input sets
    chained: dict[str, float]  # microseconds by contender, launches back to back
    separated: dict[str, float]  # the same with a plain kernel between, less that kernel's time
    left_out: dict[str, str]  # why, by peer
    flops: int = 0
    wrong: str | None = None  # how our result differs from the reference's


def check(
    workload: type[Workload], shape: Sequence[Any], contenders: Sequence[str]
) -> tuple[str | None, dict[str, str]]:
    """Says what is wrong with our result, and why each peer that fails the case is left out."""

    def answer(contender: str) -> Workload:
        inputs = workload(shape, timed=False)
        getattr(inputs, contender)()
        return inputs

    expected, left_out = answer("reference"), {}
    wrong = answer("ours").problem(expected)
    for peer in (name for name in contenders if name != "ours"):
        try:
            if problem := answer(peer).peer_problem(expected):
                left_out[peer] = problem
        except Exception as failure:
            left_out[peer] = reason(failure)
    return wrong, left_out


def input_sets(workload: type[Workload], shape: Sequence[Any]) -> tuple[list[Workload], int]:
    """Returns the sets, and the mean of the bytes that a call must move."""
    room = CACHE_FILLS * torch.cuda.get_device_properties().L2_cache_size
    sets: list[Workload] = []
    moved = 0
    while len(sets) < 2 or (moved < room and len(sets) < MAX_SETS):
        sets.append(workload(shape, seed=len(sets)))
        moved += sets[-1].moved()
    return sets, moved // len(sets)


def _times(calls: Sequence[timing.Call], between: timing.Call) -> tuple[float, float]:
    """Back to back, and with `between` after each call."""
    calls[0]()
    launches = timing.FEWEST_LAUNCHES
    if timing.on_device(calls[:1], fewest_launches=1, replays=1) > SLOW:
        calls, launches = calls[:1], 1
    for call in calls:
        call()
    return timing.on_device(calls, None, launches), timing.on_device(calls, between, launches)


def measure(workload: type[Workload], shape: Sequence[Any], contenders: Sequence[str]) -> Result:
    present = [contender for contender in contenders if hasattr(workload, contender)]
    wrong, left_out = check(workload, shape, present)
    sets, moved = input_sets(workload, shape)
    plain = torch.zeros(32, device="cuda").neg_
    plain_time = timing.on_device([plain] * MAX_SETS)
    result = Result(workload.name, shape, shape in workload.odd_shapes, moved, {}, {}, left_out)
    result.flops, result.wrong = sets[0].flops(), wrong
    for contender in (name for name in present if name not in left_out):
        try:
            chained, separated = _times([getattr(inputs, contender) for inputs in sets], plain)
        except Exception as failure:
            if contender == "ours":
                raise
            left_out[contender] = reason(failure)
        else:
            result.chained[contender] = chained
            result.separated[contender] = separated - plain_time
    torch.cuda.empty_cache()
    return result


def growth(workload: type[Workload]) -> float:
    """Our time for 10,000 tokens over that for 1,000, in the worst of the workload's shapes."""

    def time(shape: Sequence[Any]) -> float:
        return timing.on_device([inputs.ours for inputs in input_sets(workload, shape)[0]])

    pairs = zip(workload.resized(1_000), workload.resized(10_000), strict=True)
    return max(time(large) / time(small) for small, large in pairs)
