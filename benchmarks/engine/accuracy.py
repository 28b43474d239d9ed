"""How far vLLM's log-probabilities lie from fp32's on a real model, with and without the plugin.

Each side scores the same prompts, and draws its own continuations: alone, and in one batch.
transformers then scores those tokens in fp32. The exit status is 1 if the plugin served nothing, or
if in any of the three it lies over a quarter further from fp32 than stock vLLM does.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from statistics import fmean

import torch

from .log import plugin_lines
from .workloads import Json

TEXT = Path(__file__).parents[2] / "docs" / "architecture.md"
PROMPTS, PROMPT_TOKENS, NEW_TOKENS, ALONE = 32, 192, 128, 8
TOLERANCE = 1.25

# For each sequence, its tokens and the log-probabilities of the last of them.
Scored = list[tuple[list[int], list[float]]]


def prompts_for(model: str) -> list[list[int]]:
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(model)
    tokens = tokenizer.encode(TEXT.read_text())
    step = (len(tokens) - PROMPT_TOKENS) // PROMPTS
    return [tokens[i * step :][: PROMPT_TOKENS - 3 * i] for i in range(PROMPTS)]


def run_engine(model: str) -> dict[str, Scored]:
    vllm, prompts = import_module("vllm"), prompts_for(model)
    llm = vllm.LLM(
        model,
        skip_tokenizer_init=True,
        max_model_len=1024,
        max_num_seqs=PROMPTS,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=2**31,
        gpu_memory_utilization=0.02,  # only checked, since the cache's size is given
        kernel_config=dict(enable_jit_warmup=False),
    )

    def generate(batch: list[list[int]], scores_prompts: bool = False) -> Scored:
        asked = dict(prompt_logprobs=0) if scores_prompts else dict(logprobs=0)
        length = 1 if scores_prompts else NEW_TOKENS
        settings = vllm.SamplingParams(
            max_tokens=length, ignore_eos=True, detokenize=False, **asked
        )
        requests, scored = [{"prompt_token_ids": prompt} for prompt in batch], []
        outputs = llm.generate(requests, settings, use_tqdm=False)
        for tokens, output in zip(batch, outputs, strict=True):
            if scores_prompts:
                tops = output.prompt_logprobs[1:]
            else:
                tokens, tops = [*tokens, *output.outputs[0].token_ids], output.outputs[0].logprobs
            pairs = zip(tokens[-len(tops) :], tops, strict=True)
            scored.append((tokens, [top[token].logprob for token, top in pairs]))
        return scored

    return {
        "prompts": generate(prompts, scores_prompts=True),
        "decoded alone": [each for prompt in prompts[:ALONE] for each in generate([prompt])],
        "decoded in a batch": generate(prompts),
    }


def run_sides(model: str, folder: Path) -> dict[str, tuple[Json, str]]:
    """Each side's scores and log."""
    processes = {}
    for side, plugins in (("stock", ""), ("plugin", "llm_kernels")):
        command = [sys.executable, "-m", f"{__package__}.accuracy", model, "--save", folder / side]
        own = dict(VLLM_PLUGINS=plugins, VLLM_CACHE_ROOT=str(folder / f"{side}-cache"))
        with (folder / f"{side}.log").open("w") as log:
            processes[side] = subprocess.Popen(
                [str(each) for each in command], env=os.environ | own, stdout=log, stderr=log
            )
    failed = [side for side, process in processes.items() if process.wait()]
    logs = {side: (folder / f"{side}.log").read_text(errors="replace") for side in processes}
    if failed:
        sys.exit("\n".join(f"{logs[side]}\nThe {side} side failed." for side in failed))
    return {side: (json.loads((folder / side).read_text()), logs[side]) for side in processes}


@torch.inference_mode()
def rescored(reference: torch.nn.Module, scored: Scored) -> Scored:
    results = []
    for tokens, logprobs in scored:
        ids = torch.tensor(tokens, device=next(reference.parameters()).device)
        every = reference(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        results.append((tokens, every[-len(logprobs) :, 0].tolist()))
    return results


def distance(first: Scored, second: Scored) -> float:
    rows = zip(first, second, strict=True)
    return fmean(abs(a - b) for one, other in rows for a, b in zip(one[1], other[1], strict=True))


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--reference", help="for a quantised model, an unquantised checkpoint")
    parser.add_argument("--save", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.save:
        options.save.write_text(json.dumps(run_engine(options.model)))
        return None
    with tempfile.TemporaryDirectory() as folder:
        (stock, _), (plugin, log) = run_sides(options.model, Path(folder)).values()
    lines = plugin_lines(log)
    print(*lines, sep="\n")
    load = import_module("transformers").AutoModelForCausalLM.from_pretrained
    reference, further = load(options.reference or options.model, dtype=torch.float32).cuda(), []
    for case in stock:
        theirs, ours = (distance(s[case], rescored(reference, s[case])) for s in (stock, plugin))
        print(f"{case}: stock lies {theirs:.4f} from fp32 on average, and the plugin {ours:.4f}")
        further += [case] * (not ours <= TOLERANCE * theirs)
    print(f"On the prompts the two lie {distance(stock['prompts'], plugin['prompts']):.4f} apart")
    if not any(line.startswith("llm-kernels serves") for line in lines):
        return "The plugin served nothing."
    return f"The plugin is less accurate: {', '.join(further)}" if further else None


if __name__ == "__main__":
    sys.exit(main())
