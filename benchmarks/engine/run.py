"""One engine, in a process of its own: `python -m benchmarks.engine.run FOLDER`.

It reads FOLDER/run.json, starts and warms up, writes result.json, and is timed once a line arrives
on its input. Timed steps go straight to the engine's core, which a server runs on its own.
"""

import json
import os
import random
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from .workloads import BATCHES, RANK, WORKLOADS, Filler, Json, write_adapter

CONTEXT, NEW_TOKENS, PREFILL_TOKENS = 1024, 128, 8192
TIMED_STEPS, PROFILED_STEPS = 24, 8


class Engine:
    def __init__(self, folder: Path, run: Json) -> None:
        self.vllm = import_module("vllm")
        self.workload, self.random = WORKLOADS[run["workload"]], random.Random(0)
        config = self.workload.config | {"num_hidden_layers": run["layers"]}
        (folder / "config.json").write_text(json.dumps(config))
        self.vocabulary = config["vocab_size"]
        loader: Any = import_module("vllm.model_executor.model_loader.dummy_loader")
        loader.initialize_single_dummy_weight = Filler(self.vocabulary)
        if run["parts"]:
            on = import_module("llm_kernels.integrations._vllm.parts").ON
            for part in run["parts"]:
                on.remove(part.replace("_", " "))
        self.adapters, options = [], {}
        for number in range(1, self.workload.adapters + 1):
            write_adapter(path := folder / f"adapter{number}", config)
            request = import_module("vllm.lora.request").LoRARequest
            self.adapters.append(request(path.name, number, str(path)))
            options = dict(enable_lora=True, max_loras=number, max_lora_rank=RANK)
        token_bytes = 4 * run["layers"] * config["num_key_value_heads"] * config["head_dim"]
        self.llm = self.vllm.LLM(
            str(folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            enforce_eager=run["eager"],
            max_num_seqs=max(BATCHES),
            max_num_batched_tokens=PREFILL_TOKENS,
            kv_cache_memory_bytes=token_bytes * max(BATCHES) * (CONTEXT + NEW_TOKENS + 32),
            gpu_memory_utilization=0.02,  # only checked, since the cache's size is given
            compilation_config=dict(
                decode_cudagraph_capture_request_sizes=list(BATCHES),
                prefill_cudagraph_capture_token_sizes=list(BATCHES),
            ),
            kernel_config=dict(enable_jit_warmup=False),
            **options,
        )
        self.front = self.llm.llm_engine

    def _prompt(self, length: int) -> Json:
        return {"prompt_token_ids": self.random.choices(range(self.vocabulary), k=length)}

    def _settings(self, tokens: int, **options: Any) -> Any:
        own = dict(temperature=self.workload.temperature, top_p=self.workload.top_p) | options
        return self.vllm.SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **own)

    def answers(self, **options: Any) -> list[list[tuple[int, float]]]:
        """Tokens and log-probabilities: of a mixed batch, then of the base model alone."""
        self.random.seed(1)
        models, answers = [None, *self.adapters], []
        for count in (27, 1):
            outputs = self.llm.generate(
                [self._prompt(64) for _ in range(count)],
                self._settings(16, logprobs=1, **options),
                lora_request=(models * count)[:count] if self.adapters else None,
                use_tqdm=False,
            )
            for answer in (output.outputs[0] for output in outputs):
                pairs = zip(answer.token_ids, answer.logprobs, strict=True)
                answers.append([(token, top[token].logprob) for token, top in pairs])
        return answers

    def _step(self) -> int:
        """Returns how many requests got a token."""
        return len(self.front.engine_core.get_output().outputs)

    @contextmanager
    def _submitted(self, count: int, tokens: int, adapters: list[Any]) -> Iterator[None]:
        names = [
            self.front.add_request(
                str(i),
                self._prompt(CONTEXT),
                self._settings(tokens),
                lora_request=adapters[i % len(adapters)] if adapters else None,
            )
            for i in range(count)
        ]
        yield
        self.front.abort_request(names, internal=True)
        core = self.front.engine_core.engine_core
        while core.scheduler.has_requests() or core.batch_queue:
            self._step()

    @contextmanager
    def decoding(self, batch: int, adapters: list[Any]) -> Iterator[Callable[[int], None]]:
        def decode(steps: int) -> None:
            if any(self._step() != batch for _ in range(steps)):
                raise RuntimeError(f"A step did not decode all {batch} requests")

        with self._submitted(batch, NEW_TOKENS, adapters):
            if all(self._step() != batch for _ in range(NEW_TOKENS // 2)):
                raise RuntimeError(f"{batch} requests never decoded together")
            decode(4)
            yield decode

    @contextmanager
    def prefilling(self, steps: int) -> Iterator[Callable[[int], None]]:
        prompts = PREFILL_TOKENS // CONTEXT

        def prefill(steps: int) -> None:
            left = steps * prompts
            while left > 0:
                left -= self._step()

        with self._submitted(steps * prompts, 1, self.adapters):
            yield prefill


def clock(advance: Callable[[int], None], steps: int) -> float:
    start = time.perf_counter()
    advance(steps)
    return (time.perf_counter() - start) * 1e6 / steps


def profile(advance: Callable[[int], None], steps: int, trace: Path) -> Json:
    """Microseconds a step. While two kernels overlap, the time goes to the one that began first."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        advance(steps)
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(trace))
    spans = sorted(
        (event["ts"], event["ts"] + event["dur"], event["name"])
        for event in json.loads(trace.read_text())["traceEvents"]
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
    )
    times: dict[str, float] = {}
    calls: Counter[str] = Counter()
    order, busy_until = [], 0.0
    for start, end, name in spans:
        name = re.sub(r"void |\(anonymous namespace\)::|llm_kernels::(?=.*llm_kernels)", "", name)[
            :150
        ]
        own, busy_until = max(0, end - max(start, busy_until)), max(busy_until, end)
        times[name] = times.get(name, 0) + own / steps
        calls[name] += 1
        order.append((round(own, 1), name))
    kernels = sorted(((round(us, 2), calls[n] / steps, n) for n, us in times.items()), reverse=True)
    return dict(
        gpu_us=sum(times.values()), kernels=kernels, last_step=order[-len(order) // steps :]
    )


def measure(engine: Engine, trace: Path) -> Json:
    decodes = {f"batch {batch}": (batch, engine.adapters) for batch in BATCHES}
    if engine.adapters:
        decodes["batch 32, no adapter"] = 32, []
    cases: Json = {}
    for name, arguments in decodes.items():
        with engine.decoding(*arguments) as decode:
            cases[name] = {
                "clock_us": statistics.median(clock(decode, TIMED_STEPS) for _ in range(3))
            }
    with engine.prefilling(4) as prefill:
        cases["prefill"] = {"clock_us": clock(prefill, 4)}
    # The profiler slows the host for good, so the clock comes first.
    for name, arguments in decodes.items():
        with engine.decoding(*arguments) as decode:
            cases[name] |= profile(decode, PROFILED_STEPS, trace)
    with engine.prefilling(2) as prefill:
        cases["prefill"] |= profile(prefill, 2, trace)
    return cases


def main() -> None:
    folder, began = Path(sys.argv[1]), time.perf_counter()

    def save() -> None:
        (folder / "partial.json").write_text(json.dumps(result))
        (folder / "partial.json").replace(folder / "result.json")

    run = json.loads((folder / "run.json").read_text())
    engine = Engine(folder, run)
    result: Json = dict(device=torch.cuda.get_device_name())
    result["greedy"] = engine.answers(temperature=0.0)
    drawn = engine.answers(temperature=0.7, top_p=0.9) if engine.workload.temperature else []
    result["drawn_logprob"] = drawn and statistics.fmean(p for each in drawn for _, p in each)
    for batch in BATCHES:
        with engine.decoding(batch, engine.adapters):
            pass
    result["start_s"] = time.perf_counter() - began  # with what the first steps compile
    save()
    sys.stdin.readline()
    result["cases"] = measure(engine, folder / "trace.json")
    result["memory_gb"] = torch.cuda.max_memory_reserved() / 1e9
    save()
    sys.stdout.flush()
    os._exit(0)  # vLLM is slow to shut down


if __name__ == "__main__":
    main()
