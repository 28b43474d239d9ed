"""Generates text with the engine, and times it beside transformers on the same prompts."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from . import Engine, Request
from .scheduler import PAGE_SIZE

QUESTIONS = [
    "What is the capital of Peru?",
    "Write a short poem about the sea.",
    "Why is the sky blue? Explain it simply.",
    "Give me three tips for sleeping better.",
]
ROUNDS = 2

Generate = Callable[[int], list[list[int]]]  # gives this many greedy tokens for each prompt


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m examples.engine", description=__doc__)
    parser.add_argument("prompts", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapter", help="a PEFT folder or hub name, for every prompt")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument(
        "--if-available", action="store_true", help="succeed if the model cannot be had"
    )
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    return options


def encode(tokenizer: Any, text: str) -> Any:
    if not tokenizer.chat_template:
        return tokenizer.encode(text)
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def baseline(name: str, adapter: str | None, engine: Engine, prompts: list[list[int]]) -> Generate:
    """transformers' `generate` on one padded batch, with the engine's device and dtype."""
    # Without use_kernels=False, transformers may swap in compiled kernels from its hub.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=engine.dtype, use_kernels=False)
    model.generation_config = GenerationConfig()  # no stop token, penalty or sampling
    if adapter:
        model.load_adapter(adapter)
    model.to(engine.device)
    longest = max(map(len, prompts))
    padded = [[-1] * (longest - len(prompt)) + prompt for prompt in prompts]
    ids = torch.tensor(padded, device=engine.device)
    batch = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
    return lambda tokens: model.generate(**batch, max_new_tokens=tokens)[:, longest:].tolist()


def race(runs: list[Generate], tokens: int) -> list[tuple[float, list[list[int]]]]:
    """Each run's best time and its tokens. Load varies, so the runs alternate."""

    def timed(run: Generate) -> tuple[float, list[list[int]]]:
        start = time.perf_counter()
        outputs = run(tokens)
        return time.perf_counter() - start, outputs

    for run in runs:
        run(min(tokens, 2))  # warms up
    rounds = [[timed(run) for run in runs] for _ in range(ROUNDS)]
    return [min(results) for results in zip(*rounds, strict=True)]


def main(options: argparse.Namespace) -> int:
    adapters = {options.adapter: options.adapter} if options.adapter else {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        prompts = [encode(tokenizer, text) for text in options.prompts]
        room = sum(len(ids) + options.tokens + PAGE_SIZE for ids in prompts)
        engine = Engine(options.model, adapters, cache_tokens=room, max_sequences=len(prompts))
    except OSError as error:
        print(f"Cannot load {options.model}: {error}", file=sys.stderr)
        return 0 if options.if_available else 1

    def generate(tokens: int) -> list[list[int]]:
        return engine.generate([Request(ids, tokens, adapter=options.adapter) for ids in prompts])

    runs: list[Generate] = [generate]
    try:
        runs.append(baseline(options.model, options.adapter, engine, prompts))
    except ImportError as error:  # it needs another package for most quantised formats
        print(f"Leaving out transformers: {error}", file=sys.stderr)
    (our_time, ours), *others = race(runs, options.tokens)
    for text, output in zip(options.prompts, ours, strict=True):
        answer = tokenizer.decode(output).partition(tokenizer.eos_token or "\0")[0]
        print(f"\n> {text}\n{answer}")
    total = len(prompts) * options.tokens
    if not others:
        print(f"\n{total / our_time:.1f} tokens/s, prefill included")
        return 0
    their_time, theirs = others[0]
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(
        f"\n{same} of {len(prompts)} answers have exactly transformers' greedy tokens.\n"
        f"Tokens/s for {len(prompts)} x {options.tokens} new tokens, prefill included, in "
        f"{engine.dtype} on {engine.device}:\n"
        f"{total / their_time:8.1f}  transformers' generate, not compiled\n"
        f"{total / our_time:8.1f}  this engine{', in CUDA graphs' if engine.graphs else ''} "
        f"({their_time / our_time:.2f}x)"
    )
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(parse()))
    except ValueError as error:
        sys.exit(f"error: {error}")
