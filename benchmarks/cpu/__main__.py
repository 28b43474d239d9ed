"""Times the CPU backend beside its peers, and prints Markdown tables."""

import argparse

import torch

from llm_kernels._cli.devices import name_of

from .engine import engine
from .ops import lora, silu
from .products import linear

_CONTESTS = {"silu": silu, "lora": lora, "linear": linear, "engine": engine}
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--only", choices=_CONTESTS, action="append")
    parser.add_argument("--dtype", choices=_DTYPES, action="append")
    parser.add_argument("--threads", type=int, default=1, help="for all contenders (default: 1)")
    options = parser.parse_args()
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(
        f"{name_of(torch.device('cpu'))}, {torch.ops.kernels_cpu.isa()} kernels, "
        f"torch {torch.__version__}"
    )
    for name in options.only or _CONTESTS:
        print(f"\n{_CONTESTS[name].__doc__}\n")
        print("| Case | Data | Peer, us | Ours, us | Speed-up |\n|---|---|--:|--:|--:|")
        for dtype in options.dtype or _DTYPES:
            for case, peer, ours in _CONTESTS[name](_DTYPES[dtype]):
                times = f"{peer * 1e6:,.0f} | {ours * 1e6:,.0f}"
                print(f"| {case} | {dtype} | {times} | {peer / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
