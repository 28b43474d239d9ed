"""The example engine beside transformers' `generate`, with the same prompts and dtype."""

from collections.abc import Iterator

import torch
from transformers import AutoTokenizer, logging

from examples.engine import Engine, Request
from examples.engine.__main__ import QUESTIONS, baseline, encode

from .race import Row, race

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUESTIONS = [
    *QUESTIONS,
    "How do vaccines work?",
    "Suggest a name for a bakery, and say why.",
    "What is the difference between a list and a tuple in Python?",
    "Tell me a story about a fox.",
]
_NEW_TOKENS = 32
_ROUNDS = 2


def engine(dtype: torch.dtype) -> Iterator[Row]:
    """The example engine beside transformers on SmolLM2-135M, prefill included."""
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(_MODEL)
    prompts = [encode(tokenizer, text) for text in _QUESTIONS]
    ours = Engine(_MODEL, device="cpu", dtype=dtype)
    generate = baseline(_MODEL, None, ours, prompts)
    answers: dict[str, list[list[int]]] = {}

    def run_theirs() -> None:
        answers["theirs"] = generate(_NEW_TOKENS)

    def run_ours() -> None:
        answers["ours"] = ours.generate([Request(ids, _NEW_TOKENS) for ids in prompts])

    theirs, mine = race([run_theirs, run_ours], _ROUNDS)
    same = sum(a == b for a, b in zip(answers["theirs"], answers["ours"], strict=True))
    if dtype == torch.float32 and same < len(prompts):  # in 16 bits, rounding tips some tokens
        raise AssertionError(f"only {same} of {len(prompts)} answers have transformers' tokens")
    yield f"{len(prompts)} x {_NEW_TOKENS} new tokens, {same} answers alike", theirs, mine
