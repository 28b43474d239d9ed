"""The figures of a run, as JSON and as Markdown."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from .build import Setup

BASE, BASE_OURS, PEFT, VLLM, OURS = "base", "base, accelerated", "PEFT", "vLLM's LoRA", "ours"
EAGER, GRAPH = "eager", "graph"


@dataclass(frozen=True)
class Result:
    first_token_ms: float
    per_token_ms: float
    tokens_per_second: float  # output tokens, over the time of the prompt and all steps
    logit_error: float  # relative to the logits of PEFT, or of the base model


class Report:
    def __init__(self, setup: Setup, machine: dict[str, str]) -> None:
        self.setup, self.machine = setup, machine
        self.results: dict[tuple[str, str], Result] = {}
        self.failures: dict[tuple[str, str], str] = {}

    def write(self, folder: Path) -> None:
        record = {
            **self.machine,
            "setup": asdict(self.setup),
            "results": {", ".join(key): asdict(result) for key, result in self.results.items()},
            "failures": {", ".join(key): why for key, why in self.failures.items()},
        }
        (folder / "model.json").write_text(json.dumps(record, indent=1))
        (folder / "model.md").write_text(self.markdown())

    def row(self, key: tuple[str, str]) -> str:
        result = self.results[key]
        return (
            f"| {' | '.join(key)} | {result.first_token_ms:.0f} | {result.per_token_ms:.2f} "
            f"| {result.tokens_per_second:.0f} | {result.logit_error:.3f} |"
        )

    def markdown(self) -> str:
        setup = self.setup
        lines = [
            f"{', '.join(f'{name} {value}' for name, value in self.machine.items())}.",
            f"{setup.adapters} adapters of rank {setup.rank}, batch {setup.batch}, "
            f"{setup.prompt} tokens in and {setup.tokens} out. Prompts always run eagerly.",
            "",
            "| Contender | Mode | First token, ms | Per token, ms | Tokens/s | Logit error |",
            "| --- | --- | --: | --: | --: | --: |",
            *map(self.row, self.results),
            "",
            "- PEFT copies indices from the host in every layer, which a graph cannot capture.",
            *(f"- FAILED: {', '.join(key)}: {why}" for key, why in self.failures.items()),
        ]
        sound = {key: result for key, result in self.results.items() if key not in self.failures}
        ours, peft = (sound.get((name, EAGER)) for name in (OURS, PEFT))
        if ours and peft:
            lines.append(
                f"- Eager, ours has {ours.tokens_per_second / peft.tokens_per_second:.1f}x PEFT's "
                f"throughput, and {peft.per_token_ms / ours.per_token_ms:.1f}x in decoding alone."
            )
        for name in (OURS, VLLM):
            if (base := sound.get((BASE_OURS, GRAPH))) and (lora := sound.get((name, GRAPH))):
                added = lora.per_token_ms - base.per_token_ms
                lines.append(f"- In a graph, {name} adds {added:.2f} ms a token to `{BASE_OURS}`.")
        return "\n".join([*lines, ""])
