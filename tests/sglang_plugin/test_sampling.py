"""SGLang's sampler draws from the same distribution with the plugin as without it."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import Sampler
from sglang.srt.runtime_context import get_exec, get_parallel
from sglang.srt.sampling import sampling_batch_info
from sglang.srt.sampling.sampling_params import TOP_K_ALL

from llm_kernels.integrations._routing import Unserved
from llm_kernels.integrations._sglang import sampling

from .harness import calls

LOGITS = torch.tensor([0.3, 2.0, -torch.inf, 1.2, -0.5, 1.6, 0.8, 0.0])
REPEATS = 4000


@pytest.fixture
def samplers(arguments):
    """One with the plugin, and one without."""
    one_rank = get_parallel().override(tp_group=SimpleNamespace(device_group=None))
    with one_rank, get_exec().kernel.override(sampling_backend="pytorch"):
        ours, stock = Sampler(), Sampler()
        sampling.adopt(ours, arguments)
        yield ours, stock


def batch_of(requests, repeats, seeds=None):
    def column(name, default):
        return torch.tensor([each.get(name, default) for each in requests]).repeat(repeats)

    top_k, top_p, min_p = column("top_k", TOP_K_ALL), column("top_p", 1.0), column("min_p", 0.0)
    common = dict(top_ks=top_k.int(), top_ps=top_p, min_ps=min_p, vocab_size=len(LOGITS))
    common |= dict(temperatures=column("temperature", 1.0)[:, None], device="cpu")
    needs = dict(top_k=top_k < TOP_K_ALL, top_p=top_p < 1, min_p=min_p > 0)
    greedy = dict(all_greedy=bool((top_k == 1).all()), any_greedy=bool((top_k == 1).any()))
    facts = greedy | {f"need_{name}": bool(rows.any()) for name, rows in needs.items()}
    if hasattr(sampling_batch_info, "SamplingFacts"):  # 1.0.1
        fields = dict(facts=sampling_batch_info.SamplingFacts(**facts), sampling_seeds=seeds)
    else:
        fields = {
            (f"is_{name}" if name in greedy else f"{name}_sampling"): value
            for name, value in facts.items()
        } | dict(sampling_seed=seeds)
    return sampling_batch_info.SamplingBatchInfo(**common, **fields)


def draw(sampler, requests, repeats=REPEATS, logprobs=False):
    rows = len(requests) * repeats
    output = LogitsProcessorOutput(next_token_logits=LOGITS.repeat(rows, 1))
    extras = [0] * rows, [None] * rows, torch.zeros(rows, dtype=torch.long)
    return sampler(output, batch_of(requests, repeats), logprobs, *extras)


@pytest.mark.parametrize(
    "requests",
    [
        [dict(temperature=0.5), dict(temperature=2.0)],
        [dict(top_k=3, temperature=2.0), dict(top_k=1), dict(top_k=5, min_p=0.5), {}],
        [dict(top_p=0.7), dict(top_p=0.7, temperature=3.0), dict(top_p=0.9, min_p=0.4)],
    ],
)
def test_the_distribution_is_sglangs(requests, samplers, log):
    with calls(sample=1):
        got, expected = (draw(sampler, requests) for sampler in samplers)
    assert got.dtype == expected.dtype
    ours, stock = (
        torch.eye(len(LOGITS))[ids].view(REPEATS, len(requests), -1).mean(0)
        for ids in (got, expected)
    )
    assert torch.equal(ours > 0, stock > 0)
    torch.testing.assert_close(ours, stock, atol=0.04, rtol=0)  # 3.6 standard deviations at most
    assert log() == ["llm-kernels serves sampling"]


def test_ranks_with_one_seed_agree_and_steps_differ(samplers):
    first, second = (draw(samplers[0], [{}], 64) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(draw(samplers[0], [{}], 64), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("settings", "logprobs", "reason"),
    [
        (dict(top_k=1), False, "greedy"),
        (dict(top_k=3, top_p=0.7), False, "both top-k and top-p"),
        ({}, True, "log-probabilities"),
    ],
)
def test_other_batches_are_left(settings, logprobs, reason, samplers, log):
    def seeded(sampler):
        torch.manual_seed(0)
        return draw(sampler, [settings], 64, logprobs)

    with calls():
        assert torch.equal(*map(seeded, samplers))
    (line,) = log()
    assert line.startswith("llm-kernels leaves calls of sampling") and reason in line


def test_a_seeded_request_keeps_its_tokens(samplers):
    output = LogitsProcessorOutput(next_token_logits=LOGITS[None])
    with pytest.raises(Unserved, match="has a seed"):
        sampling._draw(samplers[0], output, batch_of([{}], 1, seeds=torch.tensor([7])), False)


def test_other_samplers_are_left(samplers, arguments):
    with pytest.raises(Unserved, match="chosen by name"):
        sampling.adopt(samplers[1], SimpleNamespace(sampling_backend="flashinfer"))
    with pytest.raises(Unserved, match="its sampler is Custom"):
        sampling.adopt(type("Custom", (Sampler,), {})(), arguments)
