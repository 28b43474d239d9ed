"""Compares a request's logits alone and in a crowd. It runs in a process of its own."""

from pathlib import Path

import torch

import llm_kernels as K
from examples.engine import Engine, Request

REQUESTS, WATCHED, NEW_TOKENS = 64, (5, 62), 4


def request(number):
    """The watched ones have long prompts, and one of them has the adapter."""
    length = 75 if number in WATCHED else 1 + number % 7
    prompt = [(31 * number + i * i) % 1000 for i in range(length)]
    adapter = "all" if number % 2 else None
    return Request(prompt, NEW_TOKENS, adapter=adapter, temperature=1.0, seed=number)


def differing_logits(device, folder):
    """How many differ, by dtype and request. On a GPU, decodes run in graphs."""
    last_logits = torch.zeros(REQUESTS, 1000, device=device)
    last_seeds, sample = torch.zeros(REQUESTS, dtype=torch.int64, device=device), K.sample

    def noting_sample(logits, *, seeds, **options):
        last_logits[: len(seeds)], last_seeds[: len(seeds)] = logits, seeds
        return sample(logits, seeds=seeds, **options)

    def logits_of(engine, numbers):
        rows = {number: [] for number in numbers}
        engine.add(*map(request, numbers))
        while engine.busy:
            for each in engine.step():
                rows[each.seed].append(last_logits[last_seeds.tolist().index(each.seed)].clone())
        return {number: torch.stack(logits) for number, logits in rows.items()}

    K.sample, counts = noting_sample, {}
    for dtype in (torch.bfloat16, torch.float32):
        options = dict(device=device, dtype=dtype, step_tokens=300)  # cuts the last watched prompt
        engine = Engine(Path(folder, "model"), {"all": Path(folder, "all")}, **options)
        crowded = logits_of(engine, range(REQUESTS))
        for number in WATCHED:
            alone = logits_of(engine, [number])[number]
            assert len(alone.unique(dim=0)) == NEW_TOKENS and alone.isfinite().all()
            counts[f"{dtype} {number}"] = int((alone != crowded[number]).sum())
    return {name: count for name, count in counts.items() if count}
