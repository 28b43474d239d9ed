"""vLLM's sampler keeps its requests' settings, and our op draws."""

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from .harness import calls, finish_loading, no_default_device

pytestmark = pytest.mark.usefixtures("engine")

VOCABULARY, DRAWS = 64, 400
SHARES = [0.4, 0.3, 0.2, 0.1]  # of the first tokens


@pytest.fixture
def make(config, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(buffer_utils, "is_uva_available", lambda: False)
    finish_loading()

    def sampler(*requests, **options):
        with no_default_device():
            states = RequestState(8, 16, 16, 0, VOCABULARY, device)
            sampler = Sampler(config, 8, VOCABULARY, device, states, **options)
            for index, request in enumerate(requests):
                sampler.add_request(index, SamplingParams(**request))
            sampler.apply_staged_writes()
        return sampler

    return sampler


def draw(sampler, *indices):
    """The tokens of each request, at many positions."""
    logits = torch.tensor(SHARES + [0] * (VOCABULARY - len(SHARES))).log()
    rows = torch.tensor(indices).int()
    expanded, positions = rows.repeat_interleave(DRAWS), torch.arange(DRAWS).repeat(len(rows))
    batch = expanded, rows, np.array(indices), positions, 0 * expanded, 0 * expanded, None
    with calls(sample=1):
        tokens, _ = sampler.sample(logits.repeat(len(expanded), 1), *batch)
    return tokens.view(len(rows), DRAWS)


def assert_shares(tokens, weights):
    got, expected = tokens.bincount(minlength=4).tolist(), np.array(weights) / sum(weights)
    assert [count > 0 for count in got] == list(expected > 0)
    np.testing.assert_allclose(np.array(got) / DRAWS, expected, atol=0.08)


SETTINGS = [
    (dict(temperature=0), [1, 0, 0, 0]),
    (dict(temperature=0.5, seed=1), [16, 9, 4, 1]),
    (dict(top_k=2, seed=2), [4, 3, 0, 0]),
    (dict(top_p=0.8, seed=3), [4, 3, 2, 0]),
    (dict(min_p=0.6, seed=4), [4, 3, 0, 0]),
]


def test_each_request_draws_alone_as_in_a_batch(make):
    sampler = make(*(request for request, _ in SETTINGS))
    together = draw(sampler, *range(len(SETTINGS)))
    for index, (_, weights) in enumerate(SETTINGS):
        assert_shares(together[index], weights)
        assert torch.equal(draw(sampler, index)[0], together[index])
    assert sampler.may_mask_logits[:5].tolist() == [False, False, True, True, True]


class BanFirst:
    """A logits processor, for the requests that ask for one token."""

    def add_request(self, index, request):
        return request.max_tokens == 1

    def apply_staged_writes(self):
        pass

    def apply(self, logits, context):
        logits[context.expanded_idx_mapping == 0, 0] = -torch.inf
        return logits


def test_processors_come_first_and_leave_other_requests_alone(make):
    requests = dict(max_tokens=1, top_k=2, seed=1), dict(seed=2), dict(temperature=0)
    sampler = make(*requests, custom_logits_processors=[BanFirst()])
    banned, other, greedy = draw(sampler, 0, 1, 2)
    assert_shares(banned, [0, 3, 2, 0])
    assert torch.equal(other, draw(sampler, 1)[0])
    assert not greedy.any()


def test_processed_logprobs_stay_with_vllm(make, log):
    assert type(make(logprobs_mode="processed_logprobs")) is Sampler
    assert "leaves sampling to vLLM" in log.text
