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

from kernels_common import OPS

from .._backends import SERVING
from .._cases import Arguments, Case, cases
from .._compare import disagreement
from .._schema import tensors_in
from . import timing
from .devices import DEVICE_HELP, choose_device, name_of

# Calls take turns among copies of their arguments, so that the caches do not hold large ones.
_ROTATED_BYTES = 128 << 20
_MOST_COPIES = 16


@dataclass(frozen=True)
class _Times:
    ours: float
    reference: float
    graph: float | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = list(dict.fromkeys([*OPS, *(op.public_name for op in OPS.values())]))
    parser.add_argument("--device", help=DEVICE_HELP)
    parser.add_argument(
        "--op",
        action="append",
        choices=names,
        metavar="OP",
        help=f"run only this op; may be repeated. One of: {', '.join(names)}",
    )


def run(options: argparse.Namespace) -> int:
    try:
        device = choose_device(options.device)
    except RuntimeError as error:
        print(f"llm-kernels bench: {error}", file=sys.stderr)
        return 1
    token_counts = (1, 32, 512) if device.type == "cpu" else (1, 32, 512, 8192)
    wanted = set(options.op or OPS)
    chosen = [case for case in cases(token_counts) if wanted & {case.op.name, case.op.public_name}]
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
                results.append(disagreement(case, device) or _time(case, device))
    return results


def _time(case: Case, device: torch.device) -> _Times:
    sets = _copies(case, device)
    return _Times(
        ours=timing.eager(case.op.overload, sets, device),
        reference=timing.eager(case.op.reference, sets, device),
        graph=timing.in_graph(case.op.overload, sets) if timing.has_graphs(device) else None,
    )


def _copies(case: Case, device: torch.device) -> list[Arguments]:
    first = case.arguments(device)
    size = sum(tensor.nbytes for tensor in tensors_in(first))
    count = min(_MOST_COPIES, -(-_ROTATED_BYTES // size))
    return [first, *(case.arguments(device) for _ in range(count - 1))]


def _print(chosen: list[Case], results: list[_Times | str], device: torch.device) -> None:
    graphs = timing.has_graphs(device)
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False, show_edge=False)
    for header in ("op, model", "shape"):
        table.add_column(header, no_wrap=True)
    for header in ["in graph"] * graphs + ["ours", "PyTorch", "speed-up"]:
        table.add_column(header, justify="right", no_wrap=True)
    speed_ups, failures = [], []
    for i, (case, result) in enumerate(zip(chosen, results, strict=True)):
        place = sum(earlier.op is case.op for earlier in chosen[:i])
        label = {0: case.op.name, 1: f"[dim]  {case.model}"}.get(place, "")
        if isinstance(result, str):
            failures.append(f"{case.op.name} {case.shape} differs from the reference in {result}")
            table.add_row(label, case.shape, "[red]WRONG")
            continue
        speed_ups.append(result.reference / result.ours)
        times = (result.graph, result.ours, result.reference)
        cells = (f"{seconds * 1e6:,.1f}" for seconds in times if seconds is not None)
        table.add_row(label, case.shape, *cells, f"{speed_ups[-1]:.1f}x")

    print(f"{SERVING[device.type].name} backend on {name_of(device)}, torch {torch.__version__}")
    print("Microseconds per call, best of several runs. Token counts come first in shapes.")
    print("ours, PyTorch, speed-up: eager calls by the wall clock, host time included.")
    if graphs:
        print("in graph: our device time alone, from CUDA graph replay.")
    # Wide enough never to cut a cell.
    Console(width=120).print(table)
    if failures:
        print(*failures, sep="\n")
    else:
        print(
            f"All {len(results)} results agree with the reference. "
            f"Geometric mean speed-up: {geometric_mean(speed_ups):.1f}x."
        )
