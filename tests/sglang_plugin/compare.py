"""Runs SGLang with the plugin and without it, and compares log-probabilities and speed.

    python tests/sglang_plugin/compare.py --model-path Qwen/Qwen3-8B

Other options are those of `sglang.launch_server`. Requests take turns among the adapters of
`--lora-paths NAME=PATH ...` and the base model. The exit status is 1 if the plugin served nothing,
or if the log-probabilities lie more than `--tolerance` apart on average.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

TEXT = "The lighthouse keeper wrote down the wind, the tide and every ship that passed. "


def generate(engine, prompts, tokens, adapters=None):
    """Each prompt's greedy continuation, and the log-probabilities of its tokens."""
    settings = dict(temperature=0, max_new_tokens=tokens, ignore_eos=True)
    answers = engine.generate(
        input_ids=prompts, sampling_params=settings, return_logprob=True, lora_path=adapters
    )
    drawn = [answer["meta_info"]["output_token_logprobs"] for answer in answers]
    return [[each[1] for each in row] for row in drawn], [
        [each[0] for each in row] for row in drawn
    ]


def score(engine, prompts, continuations, adapters=None):
    """The log-probabilities of these continuations, from one prefill."""
    answers = engine.generate(
        input_ids=[first + then for first, then in zip(prompts, continuations, strict=True)],
        sampling_params=dict(temperature=0, max_new_tokens=0),
        return_logprob=True,
        logprob_start_len=0,
        lora_path=adapters,
    )
    return [
        [each[0] for each in answer["meta_info"]["input_token_logprobs"][len(prompt) :]]
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def tokens_per_second(engine, prompts, tokens, adapters):
    settings = dict(temperature=0.7, top_p=0.9, max_new_tokens=tokens, ignore_eos=True)
    times = []
    for _ in range(3):  # the first warms up, and fills the cache of prefixes
        start = time.perf_counter()
        engine.generate(input_ids=prompts, sampling_params=settings, lora_path=adapters)
        times.append(time.perf_counter() - start)
    return len(prompts) * tokens / min(times[1:])


def run_side(options, server_options):
    """The plugin's side generates, and the stock side then scores the same tokens."""
    from sglang import Engine
    from sglang.srt.server_args import prepare_server_args

    engine = Engine(server_args=prepare_server_args(["--log-level=warning", *server_options]))
    given = (each.partition("=") for each in server_options if not each.startswith(("-", "{")))
    names = [None, *(name for name, _, path in given if path)]

    def requests(count):
        encode = engine.tokenizer_manager.tokenizer.encode
        prompts = [encode(f"Day {day}. " + TEXT * (1 + day * 7 % 32)) for day in range(count)]
        return prompts, list(islice(cycle(names), count)) if len(names) > 1 else None

    prompts, adapters = requests(8)
    earlier = options.folder / "plugin.json"
    if earlier.exists():
        tokens = json.loads(earlier.read_text())["tokens"]
        logprobs = score(engine, prompts, tokens, adapters)
    else:
        tokens, logprobs = generate(engine, prompts, options.tokens, adapters)
    speeds = [
        tokens_per_second(engine, prompts, options.tokens, adapters)
        for prompts, adapters in map(requests, options.batches)
    ]
    result = dict(tokens=tokens, logprobs=[x for row in logprobs for x in row], speeds=speeds)
    (options.folder / f"{options.side}.json").write_text(json.dumps(result))
    engine.shutdown()


def start_side(side, folder):
    """Returns its results, and the plugin's log lines."""
    others = set(os.environ.get("SGLANG_PLUGINS", "").replace(",", " ").split()) - {"llm_kernels"}
    plugins = ",".join(others | ({"llm_kernels"} if side == "plugin" else set()))
    command = [sys.executable, *sys.argv, "--side", side, "--folder", folder]
    variables = os.environ | {"SGLANG_PLUGINS": plugins}
    done = subprocess.run(command, env=variables, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\nThe {side} side failed.")
    lines = [line for line in done.stderr.splitlines() if "llm-kernels " in line]
    return json.loads(Path(folder, f"{side}.json").read_text()), lines


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 128])
    parser.add_argument("--tokens", type=int, default=128, help="to generate for each request")
    parser.add_argument("--tolerance", type=float, default=0.1)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options, server_options = parser.parse_known_args()
    if options.side:
        return run_side(options, server_options)
    with TemporaryDirectory() as folder:
        (plugin, log), (stock, _) = (start_side(side, folder) for side in ("plugin", "stock"))
    print(*log, sep="\n")
    for batch, ours, theirs in zip(options.batches, plugin["speeds"], stock["speeds"], strict=True):
        print(f"Batch {batch}: {ours:.0f} tokens/s, and {theirs:.0f} stock: {ours / theirs:.2f}x")
    gaps = [abs(a - b) for a, b in zip(plugin["logprobs"], stock["logprobs"], strict=True)]
    print(f"Log-probabilities lie {fmean(gaps):.3f} apart on average, and at most {max(gaps):.3f}")
    if not any("llm-kernels serves" in line for line in log):
        return "The plugin served nothing."
    return None if fmean(gaps) <= options.tolerance else "That is over the tolerance."


if __name__ == "__main__":
    sys.exit(main())
