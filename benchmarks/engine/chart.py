"""Draws a decode step's time on the clock, with and without the plugin, from engine.json files."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from .workloads import BATCHES, WORKLOADS, Json

SIDES = {"": ("vLLM", "#a9b0b8"), "+plugin": ("vLLM with llm-kernels", "#1667c9")}


def draw(results: Json) -> Figure:
    names = [name for name in WORKLOADS if all(name + side in results for side in SIDES)]
    if not names:
        raise ValueError("No workload has both runs, such as awq and awq+plugin")
    figure = Figure(figsize=(2.6 * len(names), 3.1), layout="constrained")
    panels = figure.subplots(1, len(names), squeeze=False)[0]
    for name, panel in zip(names, panels, strict=True):
        times = []
        for shift, (side, (label, colour)) in zip((-0.2, 0.2), SIDES.items(), strict=True):
            cases = results[name + side]["cases"]
            times.append([cases[f"batch {batch}"]["clock_us"] / 1000 for batch in BATCHES])
            places = [i + shift for i in range(len(BATCHES))]
            bars = panel.bar(places, times[-1], 0.4, color=colour, label=label)
        gains = [f"{stock / ours:.2f}x" for stock, ours in zip(*times, strict=True)]
        for bar, gain in zip(bars, gains, strict=True):
            corner = bar.get_x() + 0.02, bar.get_height()
            panel.annotate(gain, corner, va="bottom", weight="bold", size=8.5)
        panel.set_xticks(range(len(BATCHES)), map(str, BATCHES))
        panel.set(xlabel="Batch", xlim=(-0.55, len(BATCHES) - 0.3))
        panel.set_title(WORKLOADS[name].title, fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Milliseconds a decode step")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("build", "vllm.png"))
    options = parser.parse_args()
    files = (json.loads(path.read_text()) for path in options.results)
    results = {name: run for file in files for name, run in file.items() if "cases" in run}
    draw(results).savefig(options.out, dpi=130)


if __name__ == "__main__":
    main()
