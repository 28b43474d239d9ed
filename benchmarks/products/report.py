"""Turns the results into Markdown tables."""

from collections.abc import Callable, Collection, Iterable, Sequence
from statistics import geometric_mean

from ..report import table
from .measure import Result, is_ours

# The headline speed-ups of experts are given with and without these.
_FURTHER_PEERS = ("triton_tuned", "humming_fp8")
_DECODE_TOKENS = 256  # up to here, a product's time is mostly that of reading its weight


def _library(contender: str) -> str:
    return contender.partition("/")[0]


def _ours(result: Result) -> str | None:
    return min(filter(is_ours, result.times), key=result.times.__getitem__, default=None)


def _peer(result: Result, without: Collection[str] = ()) -> str | None:
    """The fastest."""
    peers = (name for name in result.times if _library(name) not in ("ours", *without))
    return min(peers, key=result.times.__getitem__, default=None)


def _time(result: Result) -> float:
    return result.times[str(_ours(result))]


def _speed_up(result: Result, without: Collection[str] = ()) -> float | None:
    peer = _peer(result, without)
    return result.times[peer] / _time(result) if peer else None


def _error_ratios(result: Result) -> tuple[float, float]:
    """Our error over the fastest peer's, and over the most accurate peer's."""
    ours = result.errors[str(_ours(result))]
    least = min(error for name, error in result.errors.items() if not is_ours(name))
    return ours / result.errors[str(_peer(result))], ours / least


def _mean(ratios: Iterable[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio]
    return f"{geometric_mean(known):.2f}x" if known else ""


def _worst(results: Sequence[Result], without: Collection[str] = ()) -> str:
    ratios = [(ratio, r.key) for r in results if (ratio := _speed_up(r, without))]
    if not ratios:
        return ""
    ratio, key = min(ratios)
    return f"{ratio:.2f}x at {key.tokens} x {' x '.join(map(str, key.sizes[-2:]))}"


def _grouped(
    results: Iterable[Result], by: Callable[[Result], tuple[str, ...]]
) -> dict[tuple[str, ...], list[Result]]:
    groups: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        groups.setdefault(by(result), []).append(result)
    return groups


def _by_format(results: Iterable[Result]) -> dict[tuple[str, ...], list[Result]]:
    return _grouped(results, lambda result: (result.key.op, result.key.format))


def line(result: Result, bandwidth: float) -> str:
    """One case, to show during the run."""
    words = [f"{result.key}:", *(f"{name}={time:.1f}" for name, time in result.times.items())]
    if ours := _ours(result):
        time = _time(result)
        words += [f"{result.moved / time / bandwidth:.0%}", f"{result.flops / time / 1e6:.0f}TF"]
        words += [f"error={result.errors[ours]:.2g}"]
        if ratio := _speed_up(result):
            words += ["({:.2f} {:.2f})".format(*_error_ratios(result)), f"{ratio:.2f}x"]
    for name, why in result.left_out.items():
        words.append(f"{'WRONG' if is_ours(name) else 'left out'} {name}: {why}")
    return " ".join(words)


def _standard(results: Sequence[Result]) -> str:
    rows = [
        [
            ", ".join(group),
            str(sum(_peer(r, _FURTHER_PEERS) is not None for r in cases)),
            _mean(_speed_up(r, _FURTHER_PEERS) for r in cases),
            _mean(_speed_up(r, _FURTHER_PEERS) for r in cases if r.key.tokens <= _DECODE_TOKENS),
            _mean(_speed_up(r, _FURTHER_PEERS) for r in cases if r.key.tokens > _DECODE_TOKENS),
            _worst(cases, _FURTHER_PEERS),
            *([_mean(map(_speed_up, cases)), _worst(cases)] if group[0] == "experts" else ["", ""]),
        ]
        for group, cases in _by_format(results).items()
    ]
    headers = ["Standard cases", "Count", "Speed-up", f"Up to {_DECODE_TOKENS} tokens", "Above"]
    return table([*headers, "Worst", "With further peers", "Worst with them"], rows)


def _extras(results: Sequence[Result]) -> str:
    groups = _grouped(results, lambda r: (r.key.op, r.key.kind, r.key.format))
    rows = [
        [
            ", ".join(group),
            str(sum(map(bool, map(_peer, cases)))),
            _mean(map(_speed_up, cases)),
            _worst(cases),
        ]
        for group, cases in groups.items()
    ]
    return table(["Other cases", "Count", "Speed-up", "Worst"], rows)


def _by_tokens(
    title: str,
    groups: dict[tuple[str, ...], list[Result]],
    cell: Callable[[Result], str],
) -> str:
    counts = sorted({result.key.tokens for cases in groups.values() for result in cases})
    rows = []
    for group, cases in groups.items():
        cells = {result.key.tokens: cell(result) for result in cases}
        rows.append([", ".join(group), *(cells.get(tokens, "") for tokens in counts)])
    return table([title, *map(str, counts)], rows)


def _pair(result: Result, show: Callable[[float], str], without: Collection[str] = ()) -> str:
    names = _ours(result), _peer(result, without)
    return " / ".join(show(result.times[name]) for name in names if name)


def _microseconds(time: float) -> str:
    return f"{time:.1f}" if time < 100 else f"{time:.0f}"


def _times(results: Sequence[Result]) -> str:
    groups = _grouped(results, lambda r: (r.key.format, " x ".join(map(str, r.key.sizes))))
    title = f"{results[0].key.op}, us by tokens: ours / fastest peer"
    return _by_tokens(title, groups, lambda result: _pair(result, _microseconds))


def _layers(results: Sequence[Result], bandwidth: float) -> str:
    def cell(result: Result) -> str:
        return _pair(result, lambda time: f"{result.moved / time / bandwidth:.0%}")

    title = "Share of the bandwidth by tokens: ours / peers"
    return _by_tokens(title, _grouped(results, lambda result: (result.key.format,)), cell)


def _adapters(results: Sequence[Result], standard: Sequence[Result]) -> str:
    bare = {result.key._replace(kind="lora"): _time(result) for result in standard}

    def cell(result: Result) -> str:
        kept = f" ({bare[result.key] / _time(result):.0%})" if result.key in bare else ""
        return _pair(result, _microseconds) + kept

    title = "With adapters, us by tokens: ours / vLLM (our share of the speed without)"
    return _by_tokens(title, _grouped(results, lambda result: (result.key.format,)), cell)


def _errors(results: Sequence[Result]) -> str:
    rows = []
    for group, cases in _by_format(filter(_peer, results)).items():
        ratios = zip(*map(_error_ratios, cases), strict=True)
        largest = max(result.errors[str(_ours(result))] for result in cases)
        rows.append([", ".join(group), f"{largest:.2%}", *(f"{max(each):.2f}x" for each in ratios)])
    return table(["Largest error", "Ours", "Over the fastest peer's", "Over the best peer's"], rows)


def _invariance(results: Sequence[Result], invariant: Sequence[Result]) -> str:
    usual = {result.key: _time(result) for result in results}
    groups = _by_format(result for result in invariant if result.key in usual)
    rows = []
    for group, cases in groups.items():
        costs = {result.key: _time(result) / usual[result.key] for result in cases}
        few = (cost for key, cost in costs.items() if key.tokens <= _DECODE_TOKENS)
        many = (cost for key, cost in costs.items() if key.tokens > _DECODE_TOKENS)
        rows.append([", ".join(group), _mean(few), _mean(many), f"{max(costs.values()):.2f}x"])
    headers = ["Time with batch invariance", f"Up to {_DECODE_TOKENS} tokens", "Above", "Worst"]
    return table(headers, rows)


def _notes(results: Sequence[Result]) -> list[str]:
    keys: dict[str, list[str]] = {}
    for result in results:
        for name, why in result.left_out.items():
            verdict = "WRONG" if is_ours(name) else "Left out"
            keys.setdefault(f"{verdict}: {name}, {why}", []).append(str(result.key))
    return [f"{note} ({len(cases)} from {cases[0]})" for note, cases in keys.items()]


def tables(results: Sequence[Result], invariant: Sequence[Result], bandwidth: float) -> str:
    timed = list(filter(_ours, results))
    standard = [r for r in timed if r.key.kind == "standard"]
    layers = [r for r in timed if r.key.op == "layer"]
    parts = [
        _standard(standard),
        *(_times(cases) for cases in _grouped(standard, lambda r: (r.key.op,)).values()),
        _extras([r for r in timed if r.key.kind != "standard" and _peer(r)]),
        _layers(layers, bandwidth),
        _adapters([r for r in timed if r.key.kind == "lora"], standard),
        _errors(timed),
        _invariance(timed, list(filter(_ours, invariant))),
    ]
    with_rows = [part for part in parts if part.count("\n") > 1]
    return "\n\n".join([*with_rows, *_notes([*results, *invariant])]) + "\n"
