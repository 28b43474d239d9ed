"""Tests the CUDA backend under compute-sanitizer."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from .environment import Environment, option_parser
from .suite import SECOND_PASS, selection


@dataclass(frozen=True)
class _Pass:
    tool: str
    arguments: tuple[str, ...]  # for pytest
    most_shards: int
    variables: dict[str, str] = field(default_factory=dict)


_OPTIONS = (
    "--kernel-name=kns=llm_kernels",
    "--error-exitcode=1",
    "--max-connections=64",  # every process needs a port
    "--show-backtrace=device",  # the host's keeps Python's frames alive, and so their tensors
)
# The sanitizer slows torch's launches too, and the reference makes most of them.
_SUITE = ("--data-on-cpu", "--thread-calls=1", *SECOND_PASS)
# memcheck sees no overrun within the blocks that torch cuts tensors from. Graphs need those blocks.
_UNCACHED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
_ONE_WARP_FILLS_8_GB = "test_alignment_into_the_longest_buffer"  # takes minutes under memcheck
# On Hopper racecheck faults in cuBLAS's 16-bit products, even under torch alone.
_PLAIN_LINEAR = "(plain or activations_over) and not test_token_counts[small"
_CALLS_CUBLAS = f"test_the_composite or [linear or -linear or (test_linear.py and {_PLAIN_LINEAR})"
_PASSES = {
    "memcheck": _Pass("memcheck", _SUITE, 8),
    "racecheck": _Pass(
        "racecheck", (*_SUITE, "-k", f"not ({_CALLS_CUBLAS} or sizes_of_models)"), 8
    ),
    "huge": _Pass("memcheck", ("-m", "huge", "-k", f"not {_ONE_WARP_FILLS_8_GB}"), 1),
    "uncached": _Pass("memcheck", ("-k", "test_property"), 3, _UNCACHED),
}


def test(environment: Environment, arguments: list[str]) -> None:
    """Runs every pass, or those that `--only` names. Other arguments go to pytest."""
    parser = option_parser()
    parser.add_argument("--only", choices=list(_PASSES), action="append")
    parser.add_argument("--shards", type=int)
    options, arguments = parser.parse_known_args(arguments)
    if options.shards is not None and options.shards < 1:
        parser.error("--shards must be at least 1")
    for name in options.only or _PASSES:
        chosen = _PASSES[name]
        shards = options.shards or min(chosen.most_shards, os.cpu_count() or 1)
        environment.session.log(f"The pass {name}")
        # Each shard has a sanitizer of its own: one that serves many processes stalls most.
        with ThreadPoolExecutor(shards) as pool:
            runs = [
                pool.submit(_run, environment, chosen, ["--shard", str(i), str(shards), *arguments])
                for i in range(shards)
            ]
        for run in runs:
            run.result()


def _run(environment: Environment, chosen: _Pass, arguments: list[str]) -> None:
    options = (f"--tool={chosen.tool}", *_OPTIONS)
    pytest = (str(environment.python), "-m", "pytest", "-q", *selection("cuda"), *chosen.arguments)
    variables = {"OMP_NUM_THREADS": "2", **chosen.variables}
    environment.run("compute-sanitizer", *options, *pytest, *arguments, **variables)
