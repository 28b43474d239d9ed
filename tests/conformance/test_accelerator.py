"""Graphs, streams, threads and scratch memory."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from .compare import assert_all_same_bits, bits
from .graphs import capture
from .layer import layer_call
from .samples import each_sample, sample

pytestmark = pytest.mark.accelerator

TOKEN_COUNTS = (1, 24, 300, 4100)


def copy_all(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        bits(target).copy_(bits(source))


def assert_replays(rig, make_call):
    """A graph captured on one set of values gives the eager bits on others."""
    call = make_call()
    call(call.tensors(rig.device))
    tensors = call.tensors(rig.device)
    replay, results = capture(rig.device, functools.partial(call, tensors))
    for _ in range(3):
        changed = make_call().tensors(rig.device)
        copy_all(tensors, changed)
        replay()
        assert_all_same_bits(results, call(changed))


@each_sample
def test_graph_replay_with_changed_inputs(rig, name):
    for tokens in TOKEN_COUNTS:
        assert_replays(rig, functools.partial(sample, rig, name, tokens))


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
def test_graph_replay_of_a_layer(rig, tokens):
    assert_replays(rig, functools.partial(layer_call, rig, tokens))


@each_sample
def test_side_streams(rig, name):
    """Streams run the op at once, each on inputs that arrive behind slow work on that stream."""
    api = torch.get_device_module(rig.device)
    streams = [api.Stream() for _ in range(3)]
    ballast = torch.zeros(len(streams), 2**25, device=rig.device)
    for tokens in TOKEN_COUNTS:
        calls = [sample(rig, name, tokens) for _ in streams]
        sources = [call.tensors(rig.device) for call in calls]
        targets = [[torch.zeros_like(bits(t)).view(t.dtype) for t in group] for group in sources]
        api.synchronize()
        got = []
        for call, stream, slow, source, target in zip(
            calls, streams, ballast, sources, targets, strict=True
        ):
            with api.stream(stream):
                for _ in range(10):
                    slow.add_(1)
                copy_all(target, source)
                got.append([bits(result).clone() for result in call(target)])
        api.synchronize()
        for call, source, results in zip(calls, sources, got, strict=True):
            assert_all_same_bits(results, [bits(result) for result in call(source)])


@each_sample
def test_a_new_thread(rig, name):
    """The op is the first thing to touch the device in its thread."""
    for tokens in TOKEN_COUNTS:
        call = sample(rig, name, tokens)
        with ThreadPoolExecutor(1) as pool:
            got = pool.submit(call, call.tensors(rig.device)).result()
        assert_all_same_bits(got, call(call.tensors(rig.device)))


@each_sample
def test_scratch_memory_is_linear_in_tokens_and_is_returned(rig, name):
    api = torch.get_device_module(rig.device)

    def scratch(tokens):
        call = sample(rig, name, tokens)
        args, kwargs = call.bind(call.tensors(rig.device))
        call.function(*args, **kwargs)  # what a first call sets up may hold on to its result
        before = api.memory_stats()
        call.function(*args, **kwargs)
        after = api.memory_stats()
        taken, freed = (
            after[f"requested_bytes.all.{total}"] - before[f"requested_bytes.all.{total}"]
            for total in ("allocated", "freed")
        )
        assert freed >= taken
        return taken

    # The allowance is for a path that needs scratch memory only at the larger size.
    assert scratch(41_000) <= 10 * scratch(4100) + 2**20
