"""Microseconds per call: on the GPU by replaying a graph, and on the host by the clock."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice, pairwise
from statistics import median

import torch

Call = Callable[[], object]

REPLAYS = 13
FEWEST_LAUNCHES = 24


def on_device(
    calls: Sequence[Call],
    between: Call | None = None,
    fewest_launches: int = FEWEST_LAUNCHES,
    replays: int = REPLAYS,
) -> float:
    """The median time of one call, in a graph that takes `calls` in turn.

    Each call is followed by `between`, whose time is included.
    """
    launches = len(calls) * -(-fewest_launches // len(calls))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            for call in islice(cycle(calls), launches):
                call()
                if between:
                    between()
        finally:
            graph.capture_end()
        # The host queues all replays ahead, so that none waits for it.
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        graph.replay()
        for mark in marks:
            graph.replay()
            mark.record()
    stream.synchronize()
    return float(median(a.elapsed_time(b) for a, b in pairwise(marks))) * 1000 / launches


def on_host(**calls: Call) -> dict[str, float]:
    """The median time that each eager call keeps the host, in bursts too short to fill the queue.

    The calls take turns, since the host's speed drifts.
    """

    def burst(call: Call) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        return (time.perf_counter() - start) / 200 * 1e6

    rounds = [{name: burst(call) for name, call in calls.items()} for _ in range(25)]
    return {name: median(times[name] for times in rounds) for name in calls}


def bandwidth() -> float:
    """Bytes per microsecond that a large elementwise add moves."""
    a, b, out = torch.randn(3, 1 << 27, device="cuda")
    return 3 * float(out.nbytes) / on_device([lambda: torch.add(a, b, out=out)])
