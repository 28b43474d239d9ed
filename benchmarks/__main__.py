"""Check and time every op beside its peers, and write JSON, tables and a plot."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch

from . import peers, report, timing
from .host import host_times
from .measure import growth, measure
from .parity import differing_bytes
from .workloads import WORKLOADS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--peers", type=Path, help="packed peers (default: the installed ones)")
    parser.add_argument(
        "--op", action="append", choices=list(WORKLOADS), help="only this op; may be repeated"
    )
    parser.add_argument("--no-peers", action="store_true", help="time only ours")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build", time.strftime("bench-%Y%m%d-%H%M%S")),
        help="a new folder for the results (default: one under build/)",
    )
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists already")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    return options


def main() -> int:
    options = parse()
    contenders = ["ours"]
    if not options.no_peers:
        contenders += [*peers.load(options.peers), *["compiled"] * (not options.no_compile)]
    print("Contenders:", *contenders, file=sys.stderr)
    record: report.Record = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "bandwidth": timing.bandwidth(),
        "results": [],
        "growth": {},
    }

    def save() -> None:
        (options.out / "results.json").write_text(json.dumps(record, indent=1))

    if "vllm" in contenders and not options.op:
        record.update(parity=differing_bytes(), host=host_times())
    options.out.mkdir(parents=True)
    failures = 0
    for name in options.op or WORKLOADS:
        workload = WORKLOADS[name]
        for shape in (*workload.shapes, *workload.odd_shapes):
            try:
                result = measure(workload, shape, contenders)
            except RuntimeError as failure:
                print(name, *shape, "FAILED:", peers.reason(failure), file=sys.stderr, flush=True)
                failures += 1
                continue
            print(report.line(result, record), file=sys.stderr, flush=True)
            failures += result.wrong is not None
            record["results"].append(asdict(result))
            save()
        if workload.fields.startswith("tokens"):
            record["growth"][name] = growth(workload)

    save()
    tables = report.tables(record)
    (options.out / "results.md").write_text(tables)
    report.plot(record, options.out / "speed-up.png")
    print(f"{tables}\nWritten to {options.out}")
    return int(failures > 0 or any(record.get("parity", {}).values()))


if __name__ == "__main__":
    with torch.inference_mode():
        sys.exit(main())
