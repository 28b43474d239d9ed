"""One case: check every contender's result, then time them all on the same inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import timing
from .workloads import Workload

MAX_SETS = 64
# Input sets take turns until they fill the cache this many times over, or there are MAX_SETS.
CACHE_FILLS = 6


@dataclass
class Result:
    op: str
    shape: Sequence[Any]
    odd: bool
    moved: int  # the fewest bytes, on average over the input sets
    chained: dict[str, float]  # microseconds by contender, launches back to back
    separated: dict[str, float]  # the same with a plain kernel between, less that kernel's time
    left_out: dict[str, str]  # why, by peer


def check(
    workload: type[Workload], shape: Sequence[Any], contenders: Sequence[str]
) -> dict[str, str]:
    """Says why each peer that refuses the case or gets it wrong is left out. Raises if we do."""

    def answer(contender: str) -> Workload:
        inputs = workload(shape)
        getattr(inputs, contender)()
        return inputs

    expected, left_out = answer("reference"), {}
    if problem := expected.op.disagreement(answer("ours").call, expected.call):
        raise RuntimeError(f"{workload.name} {shape}: {problem}")
    for peer in set(contenders) - {"ours"}:
        try:
            for got, wanted in zip(answer(peer).result(), expected.result(), strict=True):
                error = float((got.double() - wanted.double()).norm() / wanted.double().norm())
                if not error <= workload.peer_tolerance:
                    raise RuntimeError(f"its result is off by {error:.2g}")
        except RuntimeError as failure:
            left_out[peer] = str(failure).partition("\n")[0]
    return left_out


def input_sets(workload: type[Workload], shape: Sequence[Any]) -> tuple[list[Workload], int]:
    """Returns the sets, and the mean of the bytes that a call must move."""
    room = CACHE_FILLS * torch.cuda.get_device_properties().L2_cache_size
    sets: list[Workload] = []
    moved = 0
    while len(sets) < 2 or (moved < room and len(sets) < MAX_SETS):
        sets.append(workload(shape, seed=len(sets)))
        moved += sets[-1].moved()
    return sets, moved // len(sets)


def measure(workload: type[Workload], shape: Sequence[Any], contenders: Sequence[str]) -> Result:
    present = [contender for contender in contenders if hasattr(workload, contender)]
    left_out = check(workload, shape, present)
    sets, moved = input_sets(workload, shape)
    plain = torch.zeros(32, device="cuda").neg_
    plain_time = timing.on_device([plain] * MAX_SETS)
    result = Result(workload.name, shape, shape in workload.odd_shapes, moved, {}, {}, left_out)
    for contender in (name for name in present if name not in left_out):
        calls = [getattr(inputs, contender) for inputs in sets]
        for call in calls:
            call()
        result.chained[contender] = timing.on_device(calls)
        result.separated[contender] = timing.on_device(calls, plain) - plain_time
    torch.cuda.empty_cache()
    return result


def growth(workload: type[Workload]) -> float:
    """Our time for 10,000 tokens over that for 1,000, in the worst of the workload's shapes."""

    def time(shape: Sequence[Any]) -> float:
        return timing.on_device([inputs.ours for inputs in input_sets(workload, shape)[0]])

    pairs = zip(workload.resized(1_000), workload.resized(10_000), strict=True)
    return max(time(large) / time(small) for small, large in pairs)
