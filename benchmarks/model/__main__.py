"""Check and time Qwen2.5-7B's shapes with mixed LoRA adapters: PEFT, vLLM's kernels and ours."""

import argparse
import gc
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from llm_kernels.integrations import accelerate

from . import build, decode, vllm_lora
from .report import BASE, BASE_OURS, EAGER, GRAPH, OURS, PEFT, VLLM, Report, Result

# bf16 rounding moves the logits by about 0.03, and a wrong or missing adapter by more than 0.5.
TOLERANCE = 0.15
# cuDNN's attention is left out: it plans anew for each length, which would swamp an eager step.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Contest:
    def __init__(self, report: Report, out: Path) -> None:
        self.report, self.out, self.setup = report, out, report.setup
        self.text = build.text(self.setup)
        self.expected: dict[str, Tensor] = {}
        self.start = time.perf_counter()

    def say(self, line: str) -> None:
        print(f"[{time.perf_counter() - self.start:4.1f} s] {line}", flush=True)

    @contextmanager
    def attempt(self, name: str, mode: str) -> Iterator[None]:
        """Records a failure and goes on, and saves all that is known so far."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.report.failures[name, mode] = repr(error)[:300]
        self.report.write(self.out)

    def check(self, name: str, mode: str, logits: Tensor) -> float:
        expected = self.expected[BASE if name in (BASE, BASE_OURS) else PEFT]
        error = float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
        if not error <= TOLERANCE:
            self.report.failures[name, mode] = f"its logits are off by {error:.2g}"
        return error

    def record(self, name: str, mode: str, first: float, step: float, error: float) -> None:
        rate = self.setup.batch * self.setup.tokens / (first + (self.setup.tokens - 1) * step)
        self.report.results[name, mode] = Result(first * 1e3, step * 1e3, rate, error)
        self.say(self.report.row((name, mode)) + self.report.failures.get((name, mode), ""))

    @torch.inference_mode()
    def enter(self, name: str, model: Any, **adapters: Any) -> None:
        given = (model, self.text, self.setup)
        with self.attempt(name, EAGER):
            logits = decode.eager(*given, decode.CHECKED_TOKENS, **adapters).logits  # warms up too
            self.expected[name] = logits
            error = self.check(name, EAGER, logits)
            run = decode.eager(*given, self.setup.tokens, **adapters)
            self.record(name, EAGER, run.first_token, run.per_token, error)
        if name != PEFT:
            with self.attempt(name, GRAPH):
                run = decode.graphed(*given, **adapters)
                error = self.check(name, GRAPH, run.logits)
                self.record(name, GRAPH, run.first_token, run.per_token, error)


def compete(setup: build.Setup, packed: Path | None, out: Path) -> Report:
    torch.manual_seed(0)
    machine = {"device": torch.cuda.get_device_name() if setup.device == "cuda" else setup.device}
    machine |= {library.__name__: library.__version__ for library in (torch, transformers, peft)}
    out.mkdir(parents=True)
    contest = Contest(Report(setup, machine), out)
    with sdpa_kernel(ATTENTION):
        model = build.base_model(setup)
        contest.say(f"Built the model: {machine}")
        contest.enter(BASE, model)
        acceleration = accelerate(model)
        contest.enter(BASE_OURS, model)
        acceleration.undo()

        model = build.with_adapters(model, setup)
        contest.say("Added the adapters")
        contest.enter(PEFT, model, adapter_names=setup.adapter_names)
        contest.say(str(accelerate(model)))
        contest.enter(OURS, model, adapter_names=setup.adapter_names)
        with contest.attempt(VLLM, "loading"), vllm_lora.swapped_in(packed):
            contest.enter(VLLM, model, adapter_names=setup.adapter_names)
    return contest.report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument("--peers", type=Path, help="packed peers (default: the installed vLLM)")
    parser.add_argument("--tokens", type=int, default=build.Setup.tokens, help="to generate")
    default = Path("build", time.strftime("bench-model-%Y%m%d-%H%M%S"))
    parser.add_argument("--out", type=Path, default=default, help="a new folder for the results")
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists already")
    if options.peers and not (options.peers / "vllm").is_dir():
        parser.error(f"{options.peers} holds no packed peers; see python -m benchmarks.peers")
    if options.tokens <= decode.CHECKED_TOKENS:
        parser.error(f"--tokens must be more than {decode.CHECKED_TOKENS}")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    gc.disable()  # as timeit does: a collection takes as long as several steps
    report = compete(build.Setup(tokens=options.tokens), options.peers, options.out)
    print(f"\n{report.markdown()}\nWritten to {options.out}")
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
