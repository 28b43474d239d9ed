"""Times contenders in turn, since a machine's load varies."""

import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]
Row = tuple[str, float, float]  # a case, and the seconds of the peer and of ours

_SAMPLE_SECONDS = 0.005


def race(calls: Sequence[Call], rounds: int) -> list[float]:
    """The best seconds per call of each. One thread is timed by CPU time, which varies less."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter

    def sample(call: Call, count: int) -> float:
        start = clock()
        for _ in range(count):
            call()
        return (clock() - start) / count

    counts = [max(1, round(_SAMPLE_SECONDS / sample(call, 1))) for call in calls]
    samples = [list(map(sample, calls, counts)) for _ in range(rounds)]
    return [min(times) for times in zip(*samples, strict=True)]
