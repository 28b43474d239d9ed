"""Check and time linear layers and experts beside their peers, and write JSON and tables."""

import argparse
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from .. import timing
from . import report
from .case import Key
from .cases import chosen
from .measure import Result, is_ours, measure


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.products", description=__doc__)
    parser.add_argument(
        "selections",
        nargs="*",
        metavar="WORD,WORD",
        help="only the cases whose line has these words, such as linear,int4,tokens=16",
    )
    parser.add_argument("--no-peers", action="store_true", help="time only ours")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build", time.strftime("products-%Y%m%d-%H%M%S")),
        help="a new folder for the results (default: one under build/)",
    )
    options = parser.parse_args()
    if not chosen(options.selections):
        parser.error(f"no case matches; they are named like this: {chosen([])[0]}")
    if options.out.exists():
        parser.error(f"{options.out} exists already")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    return options


def with_invariance(keys: Sequence[Key]) -> list[Result]:
    """In a new process, since the setting is read at import."""
    torch.cuda.empty_cache()
    os.environ["LLM_KERNELS_BATCH_INVARIANT"] = "1"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return list(process.map(partial(measure, enters=is_ours), keys))


def main() -> int:
    options = parse()
    # Or vLLM's experts round their inputs' scales to powers of two, and so err more than ours.
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")
    keys, bandwidth = chosen(options.selections), timing.bandwidth()
    gpu = torch.cuda.get_device_name()
    results: list[Result] = []
    invariant: list[Result] = []

    def save() -> None:
        record = dict(gpu=gpu, torch=torch.__version__, bandwidth=bandwidth)
        lists = dict(results=list(map(asdict, results)), invariant=list(map(asdict, invariant)))
        (options.out / "results.json").write_text(json.dumps(record | lists))

    options.out.mkdir(parents=True)
    for key in keys:
        results.append(measure(key, lambda name: is_ours(name) or not options.no_peers))
        print(report.line(results[-1], bandwidth), file=sys.stderr, flush=True)
        save()
    invariant += with_invariance([key for key in keys if key.kind == "standard"])
    save()
    heading = f"{gpu}, torch {torch.__version__}, {bandwidth / 1e6:.2f} TB/s."
    tables = f"{heading}\n\n{report.tables(results, invariant, bandwidth)}"
    (options.out / "results.md").write_text(tables)
    print(f"{tables}\nWritten to {options.out}")
    return int(any(is_ours(name) for result in (*results, *invariant) for name in result.left_out))


if __name__ == "__main__":
    sys.exit(main())
