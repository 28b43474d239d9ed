"""Times neighbouring sizes on a GPU, and fails if one costs over twice the other."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from kernels_common import ALL_OPS, Op
from kernels_common._examples import Arguments, Data
from kernels_common._tiers import tiers_of

from .timing import on_device

MAX_RATIO = 2.0
SHOWN_RATIO = 1.5  # smaller ones are printed only with --all, or as an op's worst
REGIMES = (1, 32, 512, 4096)  # tokens


@dataclass
class Sweep:
    """Pairs of values of one option, with the `fixed` ones in place of those of the op's model."""

    option: str
    pairs: list[tuple[int, int]]
    fixed: Arguments


def past(*limits: int, step: int = 1) -> list[tuple[int, int]]:
    return [(limit, limit + step) for limit in limits]


def widths(width: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Against those that are less and less aligned, as far as they are a `multiple`."""
    return [(width, width + step) for step in sorted({max(n, multiple) for n in (8, 4, 2, 1)})]


def lora_sweeps(name: str, tokens: int, sms: int) -> Iterator[Sweep]:
    base = dict(tokens=tokens, hidden=4096, width=4096, segments=8 if "sgmv" in name else 0)
    for rank in (16, 64):
        if "expand" not in name:
            yield Sweep("hidden", widths(4096), base | dict(rank=rank))
        if "shrink" not in name:
            yield Sweep("width", widths(4096), base | dict(rank=rank))
    if "shrink" not in name:
        yield Sweep("offset", [(8, 4), (8, 1)], base)
    yield Sweep("rank", [(8, 7), (104, 100), (512, 511), *past(16, 32, 64, 128, 256)], base)
    yield Sweep("rank", past(32, 64, 128, 160, 256, 288, step=8), base)
    if "sgmv" not in name:
        yield Sweep("adapters", past(64, 255), base)
        yield Sweep("adapters", past(64, 255, 1023), base | dict(used=8))
    if "bgmv" not in name:
        for adapters in (8, 256):
            yield Sweep("segments", past(32, 128), base | dict(adapters=adapters))
    if tokens == 1:
        limits = {sms // 16, sms // 4, sms // 2, 32, 64, 256, 512, 1024}
        yield Sweep("tokens", past(*sorted(limits)), base)
        yield Sweep("tokens", past(32, 1024), base | dict(adapters=256, used=8))


def sweeps(op: Op, sms: int) -> Iterator[Sweep]:
    options = op.examples.defaults
    for tokens in REGIMES:
        base = dict(tokens=min(tokens, op.examples.max_tokens))
        if "rank" in options:
            yield from lora_sweeps(op.name, tokens, sms)
        elif "columns" in options:
            yield Sweep("columns", widths(4096, 8), base)
        elif "vocabulary" in options:
            yield Sweep("vocabulary", widths(2**17), base)
        elif "head_size" in options:
            yield Sweep("head_size", widths(128, 2), base)
        elif "block_size" in options:
            base |= dict(num_groups=1, kept_groups=1) if "num_groups" in options else {}
            yield Sweep("experts", past(8, 16, 32, 64, 128, 256, 384, 512, 1024), base)
            yield Sweep("k", past(8, 16, 32), base)
        else:
            option, multiple = (
                "width" if "width" in options else "hidden",
                options.get("group_size"),
            )
            yield Sweep(option, widths(4096, multiple or 1), base)
            yield Sweep(option, past(256, 8192, 16384, step=multiple or 8), base)
    if "rank" not in options:
        limits = {1, 4, 6, 8, 32, 64, sms, 256, 2 * sms, 4 * sms, 1024, 1536, 2048}
        yield Sweep("tokens", past(*sorted(n for n in limits if n < op.examples.max_tokens)), {})


def build(op: Op, data: Data, options: Arguments) -> Arguments:
    """Besides the example's options, LoRA takes one `width`, and how many adapters are `used`."""
    options = next(iter(op.examples.models.values())) | options
    tokens, used = options.pop("tokens"), options.pop("used", None)
    if "widths" in options:
        options["widths"] = (options.pop("width"),)
    call = op.example(data, tokens, **options)
    if used:
        call["indices"] %= used
    return call


def report(op: Op, data: Data, shown: float) -> float:
    """Prints the op's steepest pairs, and returns its worst ratio."""
    rows = []
    for sweep in sweeps(op, torch.cuda.get_device_properties(data.device).multi_processor_count):
        times = {}
        for value in {value for pair in sweep.pairs for value in pair}:
            call = partial(
                op.overload, *build(op, data, sweep.fixed | {sweep.option: value}).values()
            )
            call()
            times[value] = on_device([call])
        fixed = " ".join(f"{key}={n}" for key, n in sweep.fixed.items() if key != sweep.option)
        for a, b in sweep.pairs:
            ratio = max(times[a] / times[b], times[b] / times[a])
            sizes = f"{sweep.option} {a} / {b}"
            rows.append((ratio, f"{sizes:22}{times[a]:8.1f}{times[b]:8.1f} us  {fixed}"))
    worst = max(rows)[0]
    for ratio, text in rows:
        if ratio >= min(shown, worst):
            print(
                f"{op.name:29}{ratio:5.2f}x{'!' if ratio > MAX_RATIO else ' '} {text}", flush=True
            )
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", action="append", choices=ALL_OPS, metavar="NAME")
    parser.add_argument("--all", action="store_true", help="print every pair")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    import llm_kernels  # noqa: F401  (loads the backend)

    data, shown = Data(torch.device("cuda")), 0 if options.all else SHOWN_RATIO
    kernels = [name for name, op in ALL_OPS.items() if tiers_of(op, "cuda") != ["composite"]]
    return int(max(report(ALL_OPS[n], data, shown) for n in options.op or kernels) > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
