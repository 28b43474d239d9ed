"""Check every op against its reference at real model shapes, and time it beside plain PyTorch."""

import argparse
import sys
from dataclasses import dataclass
from statistics import geometric_mean

import torch
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from kernels_common._tiers import tiers_of

from .._backends import SERVING
from .._schema import tensors_in
from . import timing
from .cases import Case, add_op_argument, chosen_ops, model_cases
from .devices import DEVICE_HELP, choose_device, name_of

# Calls take turns among copies of their arguments, so that the caches do not hold large ones.
_ROTATED_BYTES = 128 << 20
_MAX_COPIES = 16


@dataclass(frozen=True)
class _Times:
    ours: float
    reference: float
    graph: float | None
    moved: int
    flops: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help=DEVICE_HELP)
    add_op_argument(parser)


def run(options: argparse.Namespace) -> int:
    try:
        device = choose_device(options.device)
    except RuntimeError as error:
        print(f"llm-kernels bench: {error}", file=sys.stderr)
        return 1
    token_counts = (1, 32, 512) if device.type == "cpu" else (1, 32, 512, 8192)
    served = [op for op in chosen_ops(options) if tiers_of(op, device.type)]
    chosen = [case for op in served for case in model_cases(op, token_counts)]
    if not chosen:
        print("llm-kernels bench: the backend serves none of these ops", file=sys.stderr)
        return 1
    results = _measure_all(chosen, device)
    _print(chosen, results, device)
    return 1 if any(isinstance(result, str) for result in results) else 0


def _measure_all(chosen: list[Case], device: torch.device) -> list[_Times | str]:
    """Returns each case's times, or what is wrong with its result."""
    results: list[_Times | str] = []
    console = Console(stderr=True)
    # A refreshing thread would take turns with the timed one.
    progress = Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    with progress:
        task = progress.add_task("", total=len(chosen))
        for done, case in enumerate(chosen):
            progress.update(task, completed=done, description=case.op.name, refresh=True)
            if not console.is_terminal and (done == 0 or chosen[done - 1].op is not case.op):
                console.print(f"{done + 1}/{len(chosen)} {case.op.name}")
            with torch.inference_mode():
                results.append(_measure(case, device))
    return results


def _measure(case: Case, device: torch.device) -> _Times | str:
    try:
        return case.fault(device, reference_on=device) or _time(case, device)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _time(case: Case, device: torch.device) -> _Times:
    first = case.arguments(device)
    size = sum(tensor.nbytes for tensor in tensors_in(first.values()))
    count = min(_MAX_COPIES, -(-_ROTATED_BYTES // size))
    sets = [
        [*each.values()] for each in (first, *(case.arguments(device) for _ in range(count - 1)))
    ]
    return _Times(
        ours=timing.eager(case.op.overload, sets, device),
        reference=timing.eager(case.op.reference, sets, device),
        graph=timing.in_graph(case.op.overload, sets) if timing.has_graphs(device) else None,
        moved=case.op.bytes_moved(first),
        flops=case.op.flops(first),
    )


def _print(chosen: list[Case], results: list[_Times | str], device: torch.device) -> None:
    graphs = timing.has_graphs(device)
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
    for header in ("op, model", "tokens"):
        table.add_column(header, no_wrap=True)
    for header in ["in graph"] * graphs + ["ours", "PyTorch", "speed-up", "GB/s", "GFLOP/s"]:
        table.add_column(header, justify="right", no_wrap=True)
    speed_ups, failures = [], []
    for i, (case, result) in enumerate(zip(chosen, results, strict=True)):
        place = sum(earlier.op is case.op for earlier in chosen[:i])
        mark = " (composite)" if tiers_of(case.op, device.type) == ["composite"] else ""
        label = {0: case.op.name + mark, 1: f"[dim]  {case.name}"}.get(place, "")
        if isinstance(result, str):
            failures.append(f"{case.op.name} is wrong for {case}: {result}")
            table.add_row(label, str(case.tokens), "[red]WRONG")
            continue
        speed_ups.append(result.reference / result.ours)
        times = (result.graph, result.ours, result.reference)
        cells = (f"{seconds * 1e6:,.1f}" for seconds in times if seconds is not None)
        rates = (
            f"{n / (result.graph or result.ours) / 1e9:,.0f}" for n in (result.moved, result.flops)
        )
        table.add_row(label, str(case.tokens), *cells, f"{speed_ups[-1]:.1f}x", *rates)

    print(f"{SERVING[device.type].name} backend on {name_of(device)}, torch {torch.__version__}")
    print("Microseconds per call, best of several runs.")
    print("ours, PyTorch, speed-up: eager calls by the wall clock, host time included.")
    if graphs:
        print("in graph: our device time alone, from CUDA graph replay. The rates use it.")
    # Wide enough never to cut a cell.
    Console(width=120).print(table)
    if failures:
        print(*failures, sep="\n")
    else:
        print(
            f"All {len(results)} results agree with the reference. "
            f"Geometric mean speed-up: {geometric_mean(speed_ups):.1f}x."
        )
