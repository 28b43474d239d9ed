"""Turns a run's record into Markdown tables and a plot."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from .measure import Result
from .workloads import WORKLOADS

LARGE_BYTES = 100e6

Record = dict[str, Any]


def speed_up(times: dict[str, float]) -> float:
    """The fastest peer's time over ours."""
    return min(time for contender, time in times.items() if contender != "ours") / times["ours"]


def line(result: Result, record: Record) -> str:
    """One case's times with a plain kernel between launches, to show during the run."""
    times = result.separated
    share, tflops = _rates(result, record)
    words = [result.op, ",".join(map(str, result.shape))]
    words += [f"{name}={time:.1f}" for name, time in times.items()]
    words += [f"{speed_up(times):.2f}x"] if len(times) > 1 else []
    words += [f"{share} of bandwidth", *[f"{tflops} TFLOP/s"] * bool(tflops)]
    return " ".join(words) + (f" WRONG: {result.wrong}" if result.wrong else "")


def tables(record: Record) -> str:
    parts = [f"{record['gpu']}, torch {record['torch']}, {record['bandwidth'] / 1e6:.2f} TB/s."]
    by_op = _by_op(record)
    summary = [_summary(op, results, record) for op, results in _contested(by_op)]
    headers = [
        "Op",
        "Speed-up",
        "Standard",
        "Odd",
        "Worst case",
        "Separated",
        "Separated, standard",
        "Separated, worst",
        "Bandwidth",
        "Growth",
    ]
    parts.append(table(headers, summary))
    for op, results in by_op.items():
        parts += [_cases(op, results, record), *_notes(results)]
    if host := record.get("host"):
        rows = [[op, f"{t['ours']:.1f}", f"{t['vllm']:.1f}"] for op, t in host.items()]
        parts.append(table(["Host microseconds per eager call", "ours", "vllm"], rows))
    if parity := record.get("parity"):
        different = {mode: count for mode, count in parity.items() if count}
        parts.append(f"Bytes unlike vLLM's, over {len(parity)} modes: {different or 'none'}.")
    return "\n\n".join(parts) + "\n"


def plot(record: Record, path: Path) -> None:
    """One panel per op: each case's speed-up against its first size."""
    contested = _contested(_by_op(record))
    if not contested:
        return
    from matplotlib.figure import Figure

    columns = min(len(contested), 5)
    rows = -(-len(contested) // columns)
    figure = Figure(figsize=(2.8 * columns, 1.8 * rows + 0.7), layout="constrained")
    figure.suptitle(f"Speed-up over the fastest peer, {record['gpu']}")
    for i, (op, results) in enumerate(contested):
        axes = figure.add_subplot(rows, columns, i + 1, xscale="log")
        for odd, label, marker in ((False, "standard shapes", "o"), (True, "odd shapes", "x")):
            chosen = [result for result in results if result.odd == odd]
            sizes = [result.shape[0] for result in chosen]
            axes.plot(sizes, [speed_up(result.chained) for result in chosen], marker, label=label)
        axes.axhline(1, color="grey", linewidth=0.8)
        top = 1.15 * max(1, *(speed_up(result.chained) for result in results))
        axes.set(title=op, xlabel=WORKLOADS[op].fields.split(",")[0], ylim=(0, top))
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.yaxis.set_major_formatter("{x:g}x")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower right", ncols=2)
    figure.savefig(path, dpi=90)


def _by_op(record: Record) -> dict[str, list[Result]]:
    by_op: dict[str, list[Result]] = {}
    for fields in record["results"]:
        by_op.setdefault(fields["op"], []).append(Result(**fields))
    return by_op


def _contested(by_op: dict[str, list[Result]]) -> list[tuple[str, list[Result]]]:
    """The cases that have a peer."""
    kept = {op: [r for r in results if len(r.chained) > 1] for op, results in by_op.items()}
    return [(op, results) for op, results in kept.items() if results]


def _summary(op: str, results: list[Result], record: Record) -> list[str]:
    def mean(times: Iterable[dict[str, float]]) -> str:
        speed_ups = [speed_up(case) for case in times]
        return f"{geometric_mean(speed_ups):.2f}x" if speed_ups else ""

    bandwidth, growth = record["bandwidth"], record["growth"].get(op)
    shares = [r.moved / r.chained["ours"] / bandwidth for r in results if r.moved > LARGE_BYTES]
    return [
        op,
        mean(r.chained for r in results),
        mean(r.chained for r in results if not r.odd),
        mean(r.chained for r in results if r.odd),
        f"{min(speed_up(r.chained) for r in results):.2f}x",
        mean(r.separated for r in results),
        mean(r.separated for r in results if not r.odd),
        f"{min(speed_up(r.separated) for r in results):.2f}x",
        f"{min(shares):.0%}" if shares else "",
        f"{growth:.1f}x" if growth else "",
    ]


def _rates(result: Result, record: Record) -> tuple[str, str]:
    """Our share of the bandwidth and our TFLOP/s, with a plain kernel between launches."""
    time = result.separated["ours"]
    share = result.moved / time / record["bandwidth"]
    return f"{share:.0%}", f"{result.flops / time / 1e6:.0f}" if result.flops else ""


def _cases(op: str, results: list[Result], record: Record) -> str:
    """A contender's cell has its microseconds back to back, then separated."""
    names = list(dict.fromkeys(name for result in results for name in result.chained))
    rows = [
        [
            " ".join(map(str, r.shape)),
            *(
                f"{r.chained[n]:.2f} / {r.separated[n]:.2f}" if n in r.chained else ""
                for n in names
            ),
            *(f"{speed_up(t):.2f}x" if len(t) > 1 else "" for t in (r.chained, r.separated)),
            *_rates(r, record),
        ]
        for r in results
    ]
    shape = f"{op}: {WORKLOADS[op].fields}"
    return table([shape, *names, "Speed-up", "Separated", "Bandwidth", "TFLOP/s"], rows)


def _notes(results: list[Result]) -> list[str]:
    shapes: dict[str, list[Sequence[Any]]] = {}
    for result in results:
        for peer, why in result.left_out.items():
            shapes.setdefault(f"{peer}, {why}", []).append(result.shape)
    return [f"WRONG at {r.shape}: {r.wrong}" for r in results if r.wrong] + [
        f"Left out of {cases[0] if len(cases) == 1 else f'{len(cases)} cases'}: {why}"
        for why, cases in shapes.items()
    ]


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---", *["--:"] * (len(headers) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
