"""One case: each contender's error against fp64, and then its time on the same inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

import torch

from .. import timing
from ..peers import reason
from .case import Case, Key
from .cases import OPS
from .weights import weight

# Sets of weights and inputs take turns until they have moved this many bytes. That is far more than
# L2 holds: a kernel that has its codes evicted first would else find its scales there.
_ROOM, _MAX_SETS = 10**9, 128
_FEWEST_LAUNCHES, _REPLAYS = 8, 7
_LONG_FLOPS = 600e9  # a call that takes a millisecond needs no company in its graph

# Says whether a contender runs. It is asked again before each step that the contender takes.
Entrants = Callable[[str], bool]


@dataclass
class Result:
    key: Key
    moved: int = 0
    flops: int = 0
    times: dict[str, float] = field(default_factory=dict)  # microseconds, by contender
    errors: dict[str, float] = field(default_factory=dict)  # relative, in the 2-norm
    left_out: dict[str, str] = field(default_factory=dict)  # why

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Result":
        op, format, sizes, kind, tokens = fields["key"]
        return replace(cls(**fields), key=Key(op, format, tuple(sizes), kind, tokens))


def is_ours(contender: str) -> bool:
    return contender.partition("/")[0] == "ours"


def check(op: type[Case], key: Key, enters: Entrants) -> Result:
    """Leaves out each contender that fails or is wrong, ours too."""
    first = op(key, timed=False)
    result, exact = Result(key, first.moved(), first.flops()), first.exact()
    for name in filter(enters, first.contenders()):
        try:
            answer = op(key, timed=False).contenders()[name]()
            error = float((answer - exact).norm() / exact.norm())
        except Exception as failure:
            result.left_out[name] = reason(failure)
            continue
        if error <= first.tolerance():
            result.errors[name] = error
        else:
            result.left_out[name] = f"its result is off by {error:.2g}"
    return result


class _Plain:
    """A kernel that keeps one call from overlapping the next. All graphs share its graph's pool."""

    def __init__(self) -> None:
        self.call = torch.zeros(32, device="cuda").neg_
        self.call()
        self.graph = timing.Graph([self.call] * 64)
        (self.time,) = timing.replayed([self.graph])


_plain = cache(_Plain)


@lru_cache(maxsize=1)
def _make_room(op: str, format: str, sizes: tuple[int, ...]) -> None:
    """Drops the weights of other shapes."""
    weight.cache_clear()
    # A capture cannot take memory back from the cache.
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 2:
        torch.cuda.empty_cache()


def measure(key: Key, enters: Entrants) -> Result:
    _make_room(key.op, key.format, key.sizes)
    op = OPS[key.op]
    result = check(op, key, enters)
    count = min(1 + _ROOM // result.moved, _MAX_SETS)
    sets = [op(key, seed).contenders() for seed in range(count)]
    launches = 1 if result.flops > _LONG_FLOPS else _FEWEST_LAUNCHES
    graphs = {}
    for name in filter(enters, result.errors):
        calls, plain = [contenders[name] for contenders in sets], _plain()
        try:
            for call in calls:
                call()
            between = plain.call if op.separated else None
            graphs[name] = timing.Graph(calls, between, launches, plain.graph)
        except Exception as failure:
            result.left_out[name] = reason(failure)
            _plain.cache_clear()  # a failed capture may leave its pool unusable
    if graphs:
        times = timing.replayed(list(graphs.values()), _REPLAYS)
        between_time = _plain().time * op.separated
        result.times = {name: t - between_time for name, t in zip(graphs, times, strict=True)}
    return result
