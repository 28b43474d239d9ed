"""An output may share a buffer with other arguments, but none of its bytes."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

from kernels_common import ALL_OPS
from kernels_common._signature import Shares

from .good_calls import t
from .verdicts import outputs_of, parameter_of, tensor_specs, verdict

SHARED = "tensors that may share memory"


def view_of(buffer, spec, start=0):
    """A contiguous tensor like `spec`, from byte `start` of a uint8 buffer."""
    return buffer[start : start + size_of(spec)].view(spec.dtype).view(spec.shape)


def size_of(spec):
    return math.prod(spec.shape) * spec.dtype.itemsize


def may_share(op, name, other):
    rules = (Shares(f"it.{method}({other})") for method in ("may_be", "may_begin"))
    return any(rule in parameter_of(op, name).marks for rule in rules)


@pytest.mark.parametrize("op", ALL_OPS)
def test_each_output_against_each_other_tensor(op, device):
    specs = tensor_specs(op)
    for output, other in itertools.product(outputs_of(op), specs):
        if output == other:
            continue
        middle = 16 * max(map(size_of, specs.values()))
        buffer = torch.zeros(2 * middle, dtype=torch.uint8, device=device)
        written = view_of(buffer, specs[output], middle)
        error = verdict(op, {output: written, other: view_of(buffer, specs[other], middle)}, device)
        if may_share(op, output, other) or may_share(op, other, output):
            assert error is None
        else:
            assert error in (
                f"{output} must not overlap {other}, got {SHARED}",
                f"{other} must not overlap {output}, got {SHARED}",
            )
        adjacent = view_of(buffer, specs[other], middle - size_of(specs[other]))
        assert verdict(op, {output: written, other: adjacent}, device) is None


@pytest.mark.parametrize("op", ALL_OPS)
def test_an_output_may_not_overlap_itself(op, device):
    for name in outputs_of(op):
        spec = tensor_specs(op)[name]
        if len(spec.shape) > 1:
            strides = (0, *spec.make("cpu").stride()[1:])
            error = verdict(op, {name: replace(spec, strides=strides)}, device)
            assert error.startswith(f"{name} must not overlap itself, got shape")


def test_a_norm_may_be_in_place_but_not_nearly_so(device):
    rows = t(torch.float16, 12, 16).make(device)
    x = rows[:6, :8]
    assert verdict("rms_norm", {"out": rows[:6, :8], "input": x}, device) is None
    for out in (rows[1:7, :8], rows[:6, 1:9], rows[::2, :8]):
        error = verdict("rms_norm", {"out": out, "input": x}, device)
        assert error == f"out must not overlap input, got {SHARED}"


def test_a_value_cache_may_be_the_first_channels_of_the_key_cache_and_no_others(device):
    keys = tensor_specs("write_kv_cache")["key_cache"].make(device)
    changes = {"key_cache": keys, "value": t(torch.float16, 6, 2, 4)}
    assert verdict("write_kv_cache", changes | {"value_cache": keys[..., :4]}, device) is None
    repacked = keys.flatten()[: keys.numel() // 2].view(*keys.shape[:-1], 4)
    for values in (keys[..., 1:5], keys[..., 4:], repacked):
        error = verdict("write_kv_cache", changes | {"value_cache": values}, device)
        assert error == f"key_cache must not overlap value_cache, got {SHARED}"


def test_inputs_may_overlap_each_other_and_themselves(device):
    ids = t(torch.int32, 6, 2, strides=(0, 1)).make(device)
    changes = {"input": t(torch.float16, 6, 2, 8, strides=(0, 0, 0))}
    assert verdict("moe_sum", changes | {"topk_ids": ids, "expert_map": ids[0]}, device) is None


@pytest.mark.parametrize(
    ("shape", "split"),
    [
        ((6, 48), lambda qkv: (qkv[:, :32], qkv[:, 32:40])),
        ((6, 48), lambda qkv: (qkv[:, 16:].view(6, 4, 8), qkv[:, 8:16])),
        ((6, 4, 3, 8), lambda qkv: (qkv[:, :, 0], qkv[:, :, 1])),
        ((6, 4, 24), lambda qkv: (qkv[..., 16:], qkv[:, :2, :8])),
        ((4, 6, 8), lambda heads_first: heads_first.transpose(0, 1).split([3, 1], dim=1)),
        ((12, 8), lambda rows: (rows[::2], rows[1::2])),
    ],
    ids=["fused", "key first", "per head", "fewer key heads", "heads first", "alternate rows"],
)
def test_query_and_key_may_interleave(shape, split, device):
    query, key = split(t(torch.float16, *shape).make(device))
    assert verdict("rotary_embedding", {"query": query, "key": key}, device) is None


@pytest.mark.parametrize(
    ("op", "width"), [("bgmv_expand", 8), ("sgmv_expand", 8), ("add_lora", 10)]
)
def test_only_the_written_columns_of_a_lora_output_count(op, width, device):
    out = t(torch.float16, 6, 32).make(device)
    columns = tensor_specs(op)["input"].shape[1]
    for start in range(32 - columns + 1):
        changes = {"out": out, "input": out[:, start : start + columns], "offset": 10}
        overlaps = 10 - columns < start < 10 + width
        expected = f"out must not overlap input, got {SHARED}" if overlaps else None
        assert verdict(op, changes, device) == expected, start


def test_no_true_overlap_is_accepted(device):
    """Against a count of every byte, on random strides, offsets and element sizes."""
    rng = random.Random(0)
    buffer = torch.zeros(4096, dtype=torch.uint8, device=device)

    def random_view(dtype, shape, strides):
        view = buffer.view(dtype).as_strided(shape, strides, rng.randrange(48 // dtype.itemsize))
        items = torch.arange(len(buffer)).view(-1, dtype.itemsize)
        places = torch.arange(len(items)).as_strided(shape, strides, view.storage_offset())
        return view, items[places].flatten().tolist()

    seen = set()
    for _ in range(1500):
        tokens, k, hidden = (rng.randint(1, 3) for _ in range(3))
        pitch = rng.randint(1, 8)

        def stride(scale, pitch=pitch):
            return rng.choice([rng.randint(0, 5), pitch * scale, pitch * scale * rng.randint(1, 3)])

        out, written = random_view(torch.bfloat16, (tokens, hidden), (stride(4), 1))
        input, read = random_view(torch.bfloat16, (tokens, k, hidden), (stride(4), stride(4), 1))
        ids, also_read = random_view(torch.int64, (tokens, k), (stride(1), stride(1)))
        read += also_read
        accepted = not verdict("moe_sum", {"out": out, "input": input, "topk_ids": ids}, device)
        overlaps = len(set(written)) < len(written) or not set(written).isdisjoint(read)
        assert not (accepted and overlaps), (out.stride(), input.stride(), ids.stride())
        seen.add((accepted, overlaps, any(min(written) < byte < max(written) for byte in read)))
    assert {(True, False, True), (True, False, False), (False, True, True)} <= seen
