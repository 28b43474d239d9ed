"""Seconds per call, by the clock or by replaying a device graph."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice

import torch

Arguments = Sequence[object]
Call = Callable[..., object]

# The best sample counts, since other work on the machine can only add time.
_SAMPLES = 7
_SAMPLE_SECONDS = 0.01
# Enough calls in a graph that the cost of launching it does not count.
_GRAPH_CALLS = 64


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def eager(call: Call, sets: Sequence[Arguments], device: torch.device) -> float:
    """Wall time of back-to-back calls, to the end of the device's work. Host time counts."""
    synchronize = torch.get_device_module(device).synchronize
    rotation = cycle(sets)

    def sample(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for arguments in islice(rotation, calls):
            call(*arguments)
        synchronize()
        return (time.perf_counter() - start) / calls

    sample(1)
    calls = max(1, round(_SAMPLE_SECONDS / sample(1)))
    return min(sample(calls) for _ in range(_SAMPLES))


def in_graph(call: Call, sets: Sequence[Arguments]) -> float:
    """Device time of calls replayed from a CUDA graph, on the current device."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for arguments in islice(cycle(sets), _GRAPH_CALLS):
            call(*arguments)

    def sample() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first replay keeps the device busy while the host queues the timed one.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / _GRAPH_CALLS

    return min(sample() for _ in range(_SAMPLES))
