"""Microseconds per call: on the GPU by replaying a graph, and on the host by the clock."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import cycle, islice, pairwise
from statistics import median

import torch

Call = Callable[[], object]

REPLAYS = 13
FEWEST_LAUNCHES = 24


class Graph:
    """A CUDA graph that takes `calls` in turn, each followed by `between`."""

    def __init__(
        self,
        calls: Sequence[Call],
        between: Call | None = None,
        fewest_launches: int = FEWEST_LAUNCHES,
        memory_of: "Graph | None" = None,
    ) -> None:
        self.launches = len(calls) * -(-fewest_launches // len(calls))
        self.graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_stream()):
            self.graph.capture_begin(memory_of.graph.pool() if memory_of else None)
            try:
                for call in islice(cycle(calls), self.launches):
                    call()
                    if between:
                        between()
            finally:
                self.graph.capture_end()


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def replayed(graphs: Sequence[Graph], replays: int = REPLAYS) -> list[float]:
    """The median time of one call in each graph. They take turns, since the GPU's clock drifts."""
    turns = [graphs[-1], *[*graphs] * replays]
    marks = [torch.cuda.Event(enable_timing=True) for _ in turns]
    with torch.cuda.stream(_stream()):
        # The host queues all replays ahead, so that none waits for it.
        for each in graphs:
            each.graph.replay()
        for each, mark in zip(turns, marks, strict=True):
            each.graph.replay()
            mark.record()
    _stream().synchronize()
    times = [1000 * float(a.elapsed_time(b)) for a, b in pairwise(marks)]
    return [median(times[i :: len(graphs)]) / each.launches for i, each in enumerate(graphs)]


def on_device(
    calls: Sequence[Call],
    between: Call | None = None,
    fewest_launches: int = FEWEST_LAUNCHES,
    replays: int = REPLAYS,
) -> float:
    """The median time of one call, and of `between` after it."""
    return replayed([Graph(calls, between, fewest_launches)], replays)[0]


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
