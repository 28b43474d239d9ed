"""Each limit in docs/ops.md lets the last good value pass, and refuses the next one at once."""

import math
import re
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import bfloat16, float16, float32, int32

import llm_kernels as K
from kernels_common import ALL_OPS

from . import lora
from .bad_calls import INT32_MAX
from .calls import Call
from .compare import assert_agree
from .good_calls import FP8, TOKENS, t
from .verdicts import tensor_specs, verdict

FLOAT32_MAX = torch.finfo(float32).max
ROUTING = "topk_softmax topk_sigmoid grouped_topk moe_route"
GROUPED, ALIGNING = "grouped_topk moe_route", "moe_align_block_size moe_route"
NORMS = " ".join(name for name in ALL_OPS if "norm" in name)
PER_GROUP = "per_group_fp8_quant silu_and_mul_fp8_quant"
SEGMENTED = "sgmv_shrink sgmv_expand add_lora"
LORA = f"bgmv_shrink bgmv_expand {SEGMENTED}"


def repeated(spec, count):
    """`spec` with one row `count` times over, which takes no memory."""
    strides = torch.empty(spec.shape, device="meta").stride()
    return replace(spec, shape=(count, *spec.shape[1:]), strides=(0, *strides[1:]))


def scalar(name, **others):
    return lambda op, value: {name: value, **others}


def rows_of(*names):
    def change(op, count):
        specs = tensor_specs(op)
        return {name: repeated(specs[name], count) for name in names if name in specs}

    return change


def tokens(op, count):
    names = [name for name, spec in tensor_specs(op).items() if spec.shape[0] == TOKENS]
    return rows_of(*names)(op, count)


def routing(experts, k=1, **others):
    """Changes that suit any routing op, less the arguments that it lacks."""
    lists = {"sorted_ids": t(int32, 256), "block_experts": t(int32, 64)}
    absent = dict.fromkeys(("bias", "logit_bias", "source_rows", "expert_map"))
    chosen = {"weights": t(float32, 6, k), "ids": t(int32, 6, k), "num_groups": 1}
    return {"logits": t(float16, 6, experts), **chosen, **lists, **absent, **others}


def group_size(op, size):
    columns = size * (2 if "silu" in op else 1)
    tensors = {"input": t(float16, 0, columns), "out": t(FP8, 0, size), "scales": t(float32, 0, 1)}
    return {**tensors, "group_size": size}


def head_size(op, size):
    empty = {"query": t(float16, 6, 0), "key": None, "cos_sin_cache": t(float32, 5, 0)}
    return {**empty, "head_size": size}


def block_size(op, size):
    return {**tokens(op, 0), "block_size": size}


def one_expert_each(op, count):
    dtypes = {"weights": float32, "ids": int32, "topk_ids": int32, "source_rows": int32}
    return tokens(op, count) | {name: repeated(t(d, 1, 1), count) for name, d in dtypes.items()}


def padded_length(op, count):
    """A tensor of ids that takes no memory, into lists that are too short for it."""
    return one_expert_each(op, count) | {"block_size": 1}


def dimensions(op, count):
    specs = {name: spec for name, spec in tensor_specs(op).items() if name != "weight"}
    return {name: t(s.dtype, *(s.shape[-1], *[2] * 4)[:count][::-1]) for name, s in specs.items()}


def slots(op, k):
    routing = {"topk_ids": t(int32, 6, k), "topk_weights": t(float32, 6, k)}
    return {"input": t(float16, 6, k, 8), **routing}


def rank(op, size):
    a, b, low_rank = t(float16, 2, size, 8), t(float16, 2, 8, size), t(float32, 6, size)
    if op == "add_lora":
        return {"a": [a], "b": [b]}
    return {"weights": a, "out": low_rank} if "shrink" in op else {"weights": b, "input": low_rank}


def attention_sizes(size, value_size):
    keys, values = (t(FP8, 2, 4, 2, n) for n in (size, value_size))
    rows = {"query": t(float16, 6, 4, size), "out": t(float16, 6, 4, value_size)}
    return rows | {"key_cache": keys, "value_cache": values}


def page_size(op, size):
    cache = t(FP8, 0, size, 2, 8)
    return {"key_cache": cache, "value_cache": cache}


def table_width(op, width):
    """With no tokens, since a composite walks the whole table."""
    sequences = tensor_specs(op)["seq_lens"].shape[0]
    return tokens(op, 0) | {"block_table": t(int32, sequences, width, strides=(0, 0))}


def vocabulary(op, size):
    return tokens(op, 1) | {"logits": t(float16, 1, size)}


def above(number):
    return math.nextafter(number, math.inf)


def below(number):
    return math.nextafter(number, -math.inf)


COUNT, SIZE = [(INT32_MAX, 2**31)], [(1, 0), (INT32_MAX, 2**31)]
FINITE = (FLOAT32_MAX, above(FLOAT32_MAX))
OVERLAP = r"\w+ must not overlap itself"

# For each row of the docs' table: the ops, the changes to their good call for a value, pairs of
# the last good value and the first bad one, and the start of the refusal. Where a call at the limit
# would need gigabytes, a last entry gives the later check that refuses its stand-in.
# fmt: off
LIMITS = {
    "Experts in routing and alignment": [
        (ROUTING, lambda op, n: routing(n), [(1, 0), (4096, 4097)],
         "logits must have from 1 to 4096 experts"),
        ("moe_align_block_size", scalar("num_experts", **routing(1)), [(1, 0), (4096, 4097)],
         "num_experts must be from 1 to 4096"),
    ],
    "`k`": [
        (ROUTING, lambda op, k: routing(8, k), [(1, 0), (8, 9)], "k must be from 1 to 8"),
        (GROUPED, lambda op, k: routing(8, k, num_groups=4, kept_groups=3), [(6, 7)],
         "k must be from 1 to 6"),
    ],
    "Slots in `moe_sum`": [
        ("moe_sum moe_weighted_sum", slots, [(4096, 4097)], "input must have a k from 0 to 4096"),
    ],
    "`num_groups`": [
        (GROUPED, lambda op, n: routing(32 * 33, num_groups=n), [(1, 0), (32, 33)],
         "num_groups must be from 1 to 32"),
        (GROUPED, lambda op, n: routing(4 * n, num_groups=4, bias=t(float32, 4 * n)), [(2, 1)],
         "num_groups must leave two experts in a group with a bias"),
    ],
    "`kept_groups`": [
        (GROUPED, lambda op, n: routing(8, num_groups=4, kept_groups=n), [(1, 0), (4, 5)],
         "kept_groups must be from 1 to 4"),
    ],
    "`eps`": [
        (NORMS, scalar("eps"), [(0.0, below(0)), FINITE], "eps must be finite and not negative"),
        (PER_GROUP, scalar("eps"), [(1e-30, below(1e-30)), FINITE],
         "eps must be finite and at least 1e-30"),
    ],
    "A number given as `scale`": [
        (f"topk_sigmoid {GROUPED} moe_sum bgmv_shrink sgmv_shrink add_lora", scalar("scale"),
         [FINITE, (-FLOAT32_MAX, below(-FLOAT32_MAX))], "scale must be finite"),
    ],
    "`group_size`, `head_size` and `block_size`": [
        (PER_GROUP, group_size, SIZE, f"group_size must be from 1 to {INT32_MAX}"),
        ("rotary_embedding", head_size, SIZE, f"head_size must be from 1 to {INT32_MAX}"),
        (ALIGNING, block_size, SIZE, f"block_size must be from 1 to {INT32_MAX}"),
    ],
    "Padded length in alignment, and its buffers' lengths": [
        (ALIGNING, padded_length, COUNT, f"(topk_)?ids must fit {INT32_MAX} slots when padded",
         f"sorted_ids must have from {INT32_MAX} to"),
        *((ALIGNING, rows_of(name), COUNT, rf"{name} must have from \d+ to {INT32_MAX} e",
           f"{name} must have a last stride of 1") for name in ("sorted_ids", "block_experts")),
    ],
    "Elements of the vLLM drop-in's `token_expert_indices`": [
        ("topk_softmax topk_sigmoid", one_expert_each, COUNT,
         f"source_rows must have from 0 to {INT32_MAX} elements", OVERLAP),
    ],
    "Dimensions in a norm or an activation": [
        ("rms_norm fused_add_rms_norm silu_and_mul gelu_and_mul", dimensions, [(1, 0), (4, 5)],
         "input must have shape .* of 1 to 4 dimensions"),
    ],
    "Head sizes in `paged_attention`": [
        ("paged_attention", lambda op, n: attention_sizes(n, 8), [(1, 0), (576, 577)],
         "query must have a size from 1 to 576"),
        ("paged_attention", lambda op, n: attention_sizes(8, n), [(1, 0), (576, 577)],
         "value_cache must have a value_size from 1 to 576"),
    ],
    "`window`, the page size in `paged_attention`, and its table's width": [
        ("paged_attention", scalar("window"), SIZE, f"window must be from 1 to {INT32_MAX}"),
        ("paged_attention", page_size, SIZE,
         f"key_cache must have a page_size from 1 to {INT32_MAX}"),
        ("paged_attention", table_width, COUNT,
         f"block_table must have at most {INT32_MAX} columns"),
    ],
    "Vocabulary in `sample`": [
        ("sample", vocabulary, [(1, 0), (2**20, 2**20 + 1)],
         f"logits must have a vocabulary from 1 to {2**20}"),
    ],
    "A number given as `temperature`": [
        ("sample", scalar("shared_temperature"), [(0.0, below(0)), FINITE],
         "temperature must be finite and not negative"),
    ],
    "A number given as `top_p` or `min_p`": [
        ("sample", scalar(f"shared_{name}"), [(0.0, below(0)), (1.0, above(1))],
         f"{name} must be from 0 to 1") for name in ("top_p", "min_p")
    ],
    "LoRA rank": [
        (LORA, rank, [(1, 0), (512, 513)], r"\S+ must have a rank from 1 to 512"),
    ],
    "LoRA tokens, segments and adapters": [
        (LORA, tokens, COUNT, f"input must have from 0 to {INT32_MAX} tokens", OVERLAP),
        (SEGMENTED, lambda op, n: tokens(op, 0) | rows_of("seq_lens", "indices")(op, n), COUNT,
         f"seq_lens must have from 0 to {INT32_MAX} segments"),
        (LORA, rows_of("weights", "a[0]", "a[1]", "b[0]", "b[1]"), COUNT,
         rf"\S+ must have from 0 to {INT32_MAX} adapters"),
    ],
}
# fmt: on


def test_every_limit_in_the_docs_is_here():
    page = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    section = page.split("## Limits\n")[1].split("\n## ")[0]
    assert re.findall(r"^\| (.+?) \|", section, re.MULTILINE) == ["What", *LIMITS]


@pytest.mark.parametrize("limit", LIMITS)
def test_both_sides_of_a_limit(device, limit):
    for ops, change, pairs, error, *later in LIMITS[limit]:
        for op in ops.split():
            for good, bad in pairs:
                at_limit = verdict(op, change(op, good), device)
                assert re.match(later[0], at_limit) if later else at_limit is None, (op, at_limit)
                start = time.thread_time()
                past_limit = verdict(op, change(op, bad), device)
                assert time.thread_time() - start < 1, op
                assert re.match(error, past_limit or "accepted"), (op, bad, past_limit)


@pytest.mark.huge
@pytest.mark.large
def test_a_call_with_too_many_blocks_for_one_launch(device, pytestconfig):
    if pytestconfig.getoption("backend") not in ("cuda", "rocm", "xpu", "portable"):
        pytest.skip("this backend has no such limit")
    logits = torch.zeros(1, 4096, device=device).expand(2**31, -1)
    out = [torch.empty(2**31, 1, dtype=dtype, device=device) for dtype in (float32, int32)]
    with pytest.raises(RuntimeError, match=rf"too large for one launch, .* not {2**31}\. Split"):
        K.topk_softmax(logits, 1, out=out)
    assert K.topk_softmax(logits[:2], 1)[1].tolist() == [[0], [0]]


@pytest.mark.parametrize("segments", [None, [10, 30]], ids=["bgmv", "sgmv"])
def test_the_last_of_the_most_adapters(rig, segments):
    """The adapters are all one matrix, and the index after the last means none."""
    count = 40 if segments is None else len(segments)
    batch = lora.batch_of(rig, 40, 1, [0, -1] * (count // 2), segments, int32)
    x, base = (rig.normal(40, 64, dtype=bfloat16) for _ in range(2))
    a, b = rig.normal(1, 16, 64, dtype=bfloat16), rig.normal(1, 64, 16, dtype=bfloat16)
    indices = (INT32_MAX - 1 - batch.indices).to(rig.device)
    seq_lens = None if segments is None else batch.seq_lens.to(rig.device)
    many = [each.to(rig.device).expand(INT32_MAX, -1, -1) for each in (a, b)]
    out = base.to(rig.device, copy=True)
    K.add_lora(out, x.to(rig.device), *many, indices, seq_lens=seq_lens)
    lora.assert_added(out.to(rig.home), batch, x, a, b, base)


def test_tables_with_more_than_2_to_the_32_entries(rig):
    """A cache and an expert map that repeat one entry. They have no limit."""
    size = 2**40
    indices = rig.tensor([size - 1, size, 2**32, -size], torch.int64)
    small = rig.tensor([0, 1, 0, -1], torch.int64)

    def rotate(indices, size, query, cache):
        query = query.clone()
        K.rotary_embedding(indices, query, None, 16, cache.expand(size, -1))
        return query

    def add_up(indices, size, x, expert_map):
        return K.moe_sum(x, topk_ids=indices[None], expert_map=expert_map.expand(size))

    for function, *tensors in [
        (rotate, rig.normal(4, 16), rig.normal(1, 16)),
        (add_up, rig.normal(1, 4, 16), rig.tensor([3], int32)),
    ]:
        call = Call(function, indices, size, *tensors)
        want = rig.reference(Call(function, small, 1, *tensors))
        assert_agree(call(call.tensors(rig.device)), want)
