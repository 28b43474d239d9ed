"""Times a step of vLLM with and without the plugin, on random weights, and compares their answers.

A RUN is a workload (lora, awq, fp8 or moe), with any of `+plugin`, `+invariant` for its batch
invariance, `+eager`, `+8` for that many layers, and `+no-PART` to leave a part of the plugin to
vLLM. Each is compared with the first run of its model. All start side by side, with empty caches,
so they must fit the GPU together. They are timed one at a time.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .log import plugin_lines
from .workloads import WORKLOADS, Json

COMMAND = [sys.executable, "-m", f"{__package__}.run"]
VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that a run can step and profile its engine
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
}


class Run:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.workload, *options = name.split("+")
        whole = WORKLOADS[self.workload].config["num_hidden_layers"]
        self.layers = next((int(each) for each in options if each.isdecimal()), whole)
        settings = dict(
            workload=self.workload,
            layers=self.layers,
            eager="eager" in options,
            parts=[each.removeprefix("no-") for each in options if each.startswith("no-")],
        )
        folder.mkdir()
        (folder / "run.json").write_text(json.dumps(settings))
        own = dict(
            VLLM_PLUGINS="llm_kernels" if "plugin" in options else "",
            LLM_KERNELS_BATCH_INVARIANT=str(int("invariant" in options)),
            VLLM_CACHE_ROOT=str(folder / "cache"),
            TRITON_CACHE_DIR=str(folder / "triton"),
            TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"),
        )
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, folder],
                env=os.environ | VARIABLES | own,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    def is_starting(self) -> bool:
        return self.process.poll() is None and not (self.folder / "result.json").exists()

    def time(self, deadline: float) -> None:
        try:
            self.process.communicate(b"\n", timeout=max(deadline - time.monotonic(), 0.01))
        except subprocess.TimeoutExpired:
            self.process.kill()

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def result(self) -> Json:
        path = self.folder / "result.json"
        result: Json = json.loads(path.read_text()) if path.exists() else {}
        log = self.log()
        result["plugin"] = plugin_lines(log)
        if "cases" not in result:
            result["error"] = "\n".join(log.splitlines()[-12:])
        return result


def agreement(ours: Json, theirs: Json) -> str:
    """Two answers have the same inputs up to their first different token."""
    gaps = []
    for mine, other in zip(ours["greedy"], theirs["greedy"], strict=True):
        for (token, logprob), (expected, reference) in zip(mine, other, strict=True):
            if token != expected:
                break
            gaps.append(abs(logprob - reference))
    total = sum(map(len, ours["greedy"]))
    mean, worst = statistics.fmean(gaps or [0]), max(gaps, default=0)
    apart = f"log-probabilities {mean:.4f} apart, at most {worst:.3f}"
    return f"{len(gaps)} of {total} greedy tokens agree; {apart}"


def report(name: str, result: Json, first: Json) -> None:
    print(f"\n{name}, on {result.get('device')}, started in {result.get('start_s', 0):.0f} s")
    for line in result["plugin"]:
        print(f"  {line}")
    if result is not first and "greedy" in result and "greedy" in first:
        print(f"  {agreement(result, first)}")
    if result.get("drawn_logprob"):
        print(f"  drawn tokens have a mean log-probability of {result['drawn_logprob']:.3f}")
    for case, times in result.get("cases", {}).items():
        line = f"  {case:21} GPU {times['gpu_us']:9.0f} us, clock {times['clock_us']:9.0f} us"
        if result is not first and "cases" in first:
            line += f", GPU {first['cases'][case]['gpu_us'] / times['gpu_us']:.2f}x"
        print(line)
    if "error" in result:
        print(f"  It failed, or ran out of time:\n{result['error']}")


def run_name(name: str) -> str:
    workload, *options = name.split("+")
    known = re.compile(r"plugin|invariant|eager|[1-9]\d*|no-\w+")
    if workload not in WORKLOADS or not all(map(known.fullmatch, options)):
        raise argparse.ArgumentTypeError(f"{name} has an unknown workload or option")
    return name


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=run_name, metavar="RUN")
    parser.add_argument("--out", type=Path, default=Path("build"), help="for engine.{json,log}")
    parser.add_argument("--start-limit", type=float, default=900, help="seconds for all to start")
    parser.add_argument("--limit", type=float, default=1800, help="seconds in all")
    options, began = parser.parse_args(), time.monotonic()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        runs = [Run(name, Path(work, str(i))) for i, name in enumerate(options.runs)]
        while any(map(Run.is_starting, runs)) and time.monotonic() < began + options.start_limit:
            time.sleep(0.2)
        for run in filter(Run.is_starting, runs):
            run.process.kill()
        for run in runs:
            run.time(began + options.limit)
        results = {run.name: run.result() for run in runs}
        logs = "".join(f"===== {run.name}\n{run.log()}" for run in runs)
    (options.out / "engine.log").write_text(logs)
    (options.out / "engine.json").write_text(json.dumps(results))
    firsts: dict[tuple[str, int], Json] = {}
    for run in runs:
        result = results[run.name]
        report(run.name, result, firsts.setdefault((run.workload, run.layers), result))
    return any("error" in result for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
