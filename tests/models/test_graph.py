"""A decoding step can be captured, and the model benchmark measures right answers."""

from pathlib import Path

import pytest
import torch

from llm_kernels.integrations import accelerate

from . import no_sync, tiny


@pytest.fixture
def contest(device, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.model import __main__ as contest

    if device.type != "cuda":
        monkeypatch.setattr(contest.decode, "capture", no_sync.capture)
    return contest


@torch.no_grad()
def test_our_step_needs_nothing_from_the_host_where_pefts_does(device):
    inputs = tiny.prompts(device, 1)["input_ids"]
    options = {"attention_mask": torch.zeros(1, 1, 1, 1, device=device), "use_cache": False}
    out = torch.empty(len(inputs), 1, 50, device=device)

    def step():
        out.copy_(model(inputs, adapter_names=tiny.NAMES, **options).logits)

    model = tiny.peft_model(device)
    want = model(inputs // 2, adapter_names=tiny.NAMES, **options).logits
    with pytest.raises(RuntimeError, match="cannot be captured"):
        no_sync.capture(step)

    model = tiny.peft_model(device)  # PEFT keeps its hooks after an error
    accelerate(model)
    step()
    replay = no_sync.capture(step)
    inputs //= 2
    replay()
    tiny.assert_same(out, want)


def test_the_benchmark_checks_and_times_each_contender(device, contest, monkeypatch, tmp_path):
    def missing():
        raise ImportError("no vLLM")

    monkeypatch.setattr(contest.vllm_lora.peers, "vllm_lora", missing)
    sizes = {"hidden": 128, "intermediate": 96, "heads": 4, "kv_heads": 2, "vocabulary": 64}
    work = {"layers": 2, "adapters": 3, "batch": 4, "prompt": 9, "tokens": 4}
    setup = contest.build.Setup(**sizes, **work, device=device.type)
    report = contest.compete(setup, None, tmp_path / "out")
    assert list(report.failures) == [("vLLM's LoRA", "loading")]
    assert len(report.results) == 7
    assert "| ours | graph |" in (tmp_path / "out" / "model.md").read_text()

    monkeypatch.setattr("llm_kernels.integrations._peft.add_lora", lambda *arguments: None)
    report = contest.compete(setup, None, tmp_path / "wrong")
    assert all("logits are off" in report.failures["ours", mode] for mode in ("eager", "graph"))
