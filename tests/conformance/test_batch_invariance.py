"""With LLM_KERNELS_BATCH_INVARIANT=1, a token's bits do not depend on the rest of the call."""

from itertools import accumulate, pairwise

import pytest
import torch
from fresh import run_fresh
from torch import bfloat16, float16, float32

import llm_kernels as K
from kernels_common._examples import Data

from .checkpoints import FORMATS, checkpoint
from .compare import bits
from .rig import Rig

# On a GPU of 132 SMs, these lie on both sides of each size at which an op changes its kernel.
TOKENS, PARTS = 2200, (1, 3, 9, 40, 70, 300, 600)


def differences(expected, got):
    return sum(int((bits(a) != bits(b)).sum()) for a, b in zip(expected, got, strict=True))


def lora_cases(data):
    """The odd sizes take the kernels for unaligned rows. fp32 results hide no order of sums."""

    def cases(hidden, rank, width):
        x, old = data.normal(TOKENS, hidden), data.normal(TOKENS, width)
        a, b = data.normal(3, rank, hidden, std=hidden**-0.5), data.normal(3, width, rank)
        low_rank, indices = data.normal(TOKENS, rank, dtype=float32), data.integers(0, 3, TOKENS)
        indices[5::16] = -1

        def shrink(rows):
            K.bgmv_shrink(x[rows], a, out := low_rank[rows], indices[rows], 0.3)
            return [out]

        def expand(rows):
            K.bgmv_expand(low_rank[rows], b, out := old[rows], indices[rows])
            return [out]

        def add(rows):
            """All rows come by token, and fewer in segments."""
            order, out = indices[rows].argsort(), old[rows]
            if len(rows) == TOKENS:
                K.add_lora(out, x[rows], [a], [b], indices[rows])
                return [out]
            adapters, lengths = indices[rows[order]].unique_consecutive(return_counts=True)
            K.add_lora(out := out[order], x[rows[order]], [a], [b], adapters, seq_lens=lengths)
            return [out[order.argsort()]]

        return {f"{f.__name__} {hidden} {rank} {width}": f for f in (shrink, expand, add)}

    return cases(2048, 16, 512) | cases(1024, 64, 4096) | cases(1030, 45, 203)


def row_cases(data):
    def cases(hidden):
        x, residual = data.normal(2, TOKENS, hidden)
        weight = data.normal(hidden)

        def add_norm(rows):
            K.fused_add_rms_norm(out := x[rows], total := residual[rows], weight, 1e-6)
            return [out, total]

        return {
            f"rms_norm {hidden}": lambda rows: [K.rms_norm(x[rows], weight, 1e-6)],
            f"fused_add_rms_norm {hidden}": add_norm,
            f"norm and fp8 {hidden}": lambda rows: K.fused_add_rms_norm_fp8_quant(
                x[rows], residual[rows], weight, 1e-6
            ),
            f"norm and fp8 in groups {hidden}": lambda rows: K.fused_add_rms_norm_fp8_quant(
                x[rows], residual[rows], weight, 1e-6, group_size=128
            ),
            f"silu {hidden}": lambda rows: [K.silu_and_mul(x[rows])],
            f"gelu {hidden}": lambda rows: [K.gelu_and_mul(x[rows])],
            f"silu and fp8 {hidden}": lambda rows: K.silu_and_mul_fp8_quant(x[rows]),
            f"fp8 per token {hidden}": lambda rows: K.scaled_fp8_quant(x[rows], per_token=True),
            f"fp8 per group {hidden}": lambda rows: K.per_group_fp8_quant(x[rows]),
        }

    return cases(1024) | cases(2048)


def head_cases(data):
    qkv, weight = data.normal(TOKENS, 12, 128), data.normal(128)
    positions, lse = data.integers(0, 500, TOKENS), data.normal(TOKENS, 12, dtype=float32)
    table = K.rotary_cache(128, 500, device=data.device)

    def rotary(rows):
        heads = qkv[rows]
        K.rotary_embedding(positions[rows], heads[:, :8], heads[:, 8:10], 128, table)
        return [heads]

    def norm_rotary_cache(rows):
        (q, k, v), caches = qkv[rows].split([8, 2, 2], 1), data.output(2, len(rows), 1, 2, 128)
        slots, weights = rows.argsort().argsort(), dict(q_weight=weight, k_weight=weight)
        K.norm_rotary_cache(positions[rows], q, k, v, table, *caches, slots, **weights)
        return [q, *caches[:, slots]]

    def merge(rows):
        return K.merge_attention(qkv[rows, :6], lse[rows, :6], qkv[rows, 6:], lse[rows, 6:])

    def head_norm(rows):
        return [K.rms_norm(qkv[rows], weight, 1e-6)]

    return {f.__name__: f for f in (rotary, norm_rotary_cache, merge, head_norm)}


def expert_cases(data):
    def cases(experts, k):
        logits, slots = data.normal(TOKENS, experts), data.normal(TOKENS, k, 512)
        weights, how = data.normal(TOKENS, k, dtype=float32), dict(renormalize=True)
        groups = dict(num_groups=4, kept_groups=2, bias=data.normal(experts, dtype=float32), **how)
        return {
            f"topk_softmax {experts}": lambda rows: K.topk_softmax(logits[rows], k),
            f"topk_sigmoid {experts}": lambda rows: K.topk_sigmoid(logits[rows], k, **how),
            f"grouped_topk {experts}": lambda rows: K.grouped_topk(logits[rows], k, **groups),
            f"moe_route {experts}": lambda rows: K.moe_route(logits[rows], k, block_size=16)[:2],
            f"moe_sum {k}": lambda rows: [K.moe_sum(slots[rows], scale=0.3)],
            f"weighted sum {k}": lambda rows: [K.moe_sum(slots[rows], topk_weights=weights[rows])],
        }

    return cases(8, 2) | cases(128, 6)


def product_cases(data):
    """A GPU splits long rows by the number of tokens, and changes its tiles with it. A CPU takes
    less to show that."""
    small = data.device.type == "cpu"
    rig, hidden, inner = Rig(data.device, 0), 288 if small else 2080, 128 if small else 640
    x, scores = data.normal(TOKENS, hidden), data.normal(TOKENS, 8, dtype=float32)
    weights, ids = scores.softmax(1).topk(3)
    indices, bias = data.integers(-1, 2, TOKENS), data.normal(2 * inner)
    shapes = (2 * inner, hidden), (hidden, inner)
    lora = {
        name: (data.normal(2, 8, 16, columns, std=0.05), data.normal(2, 8, rows, 16, std=0.2))
        for name, (rows, columns) in zip(("gate_up", "down"), shapes, strict=True)
    }

    def cases(format):
        dense = checkpoint(rig, format, shapes[0], data.dtype).pack()
        pair = [checkpoint(rig, format, (8, *shape), data.dtype).pack() for shape in shapes]

        def experts(rows, **options):
            return [K.moe_experts(x[rows], *pair, weights[rows], ids[rows], **options)]

        return {
            f"linear {format}": lambda rows: [K.linear(x[rows], dense)],
            f"gated {format}": lambda rows: [K.linear(x[rows], dense, bias, activation="silu")],
            f"experts {format}": experts,
            f"experts and LoRA {format}": lambda rows: experts(
                rows, lora=K.ExpertLora(indices[rows], **lora)
            ),
        }

    return {name: case for format in FORMATS for name, case in cases(format).items()}


def by_rows(data, cases):
    """Each case takes row numbers, and returns tensors with a row for each."""
    for name, run in cases(data).items():
        whole = run(torch.arange(TOKENS, device=data.device))
        for count in PARTS:
            rows = data.permutation(TOKENS)[:count].long()
            expected = [bits(each)[rows] for each in whole]
            yield f"{name}, {count} tokens", differences(expected, run(rows))


def by_sequences(data, size, keys, fp8=False, **options):
    """The first sequence's last queries: as one chunk, in others, as decodes, and among others."""
    lengths, queries, heads, kv_heads = [keys, 7, 300, 64, keys // 2], 200, 8, 2
    stored = dict(dtype=data.fp8 if fp8 else None)
    contents = [data.normal(2, length, kv_heads, size, **stored) for length in lengths]
    query = [data.normal(length, heads, size) for length in lengths]
    if fp8:
        options |= dict(k_scale=0.7, v_scale=1.3)

    def attend(chunks, page_size=16, hint=None):
        """A chunk is a sequence, its first query and its end. Returns the results of each."""
        width = -(-max(end for *_, end in chunks) // page_size) + 1
        table = data.permutation(len(chunks) * width).view(len(chunks), width)
        caches = data.output(2, table.numel(), page_size, kv_heads, size, **stored)
        for pages, (sequence, _, end) in zip(table.long(), chunks, strict=True):
            places = torch.arange(end, device=data.device)
            rows = bits(contents[sequence])[:, :end]
            bits(caches)[:, pages[places // page_size], places % page_size] = rows
        counts = [end - first for _, first, end in chunks]
        starts = None if max(counts) == 1 else table.new_tensor([0, *accumulate(counts)])
        out, lse = K.paged_attention(
            torch.cat([query[sequence][first:end] for sequence, first, end in chunks]),
            *(*caches, table, table.new_tensor([end for *_, end in chunks]), starts),
            **dict(max_query_len=hint, return_lse=True, **options),
        )
        return zip(out.split(counts), lse.split(counts), strict=True)

    start = keys - queries
    (whole,) = attend([(0, start, keys)])
    decodes = [(sequence, length - 1, length) for sequence, length in enumerate(lengths)]
    cuts = [(0, start + a, start + b) for a, b in pairwise((0, 1, 5, 70, queries))]
    calls = {
        "a decode alone": (decodes[:1],),
        "a decode among others": ([*decodes[1:], *cuts[:1], *decodes] * 3,),
        "four queries alone": (cuts[1:2], 16, 4),
        "other chunks among others": ([(2, 150, 300), *cuts, *decodes], 16, 150),
        "pages of 1": ([decodes[0], cuts[2]], 1),
        "pages of 48": ([cuts[3], decodes[0]], 48),
    }
    for name, call in calls.items():
        yield (
            f"attention {size} {keys} {options}, {name}",
            sum(
                differences([each[first - start : end - start] for each in whole], got)
                for (sequence, first, end), got in zip(call[0], attend(*call), strict=True)
                if sequence == 0
            ),
        )


def all_checks(device):
    data = {dtype: Data(device, dtype=dtype) for dtype in (bfloat16, float16, float32)}
    for dtype in data:
        yield dtype, by_rows(data[dtype], lora_cases)
    # Of the types with kernels of their own for few tokens, fp16 shows the most.
    for cases in (row_cases, head_cases, expert_cases, product_cases):
        yield float16, by_rows(data[float16], cases)
    yield bfloat16, by_sequences(data[bfloat16], 128, 2100)
    yield bfloat16, by_sequences(data[bfloat16], 128, 700, fp8=True)
    yield bfloat16, by_sequences(data[bfloat16], 64, 700, window=150)
    yield float16, by_sequences(data[float16], 256, 400, softcap=2.0)
    yield float16, by_sequences(data[float16], 40, 400)


def differing_cases(device):
    return [
        f"{dtype} {name}: {count} elements"
        for dtype, checks in all_checks(torch.device(device))
        for name, count in checks
        if count
    ]


@pytest.mark.large
def test_a_tokens_bits_do_not_depend_on_the_batch(device, pytestconfig):
    if pytestconfig.getoption("backend") not in ("cpu", "cuda", "rocm", "xpu", "portable"):
        pytest.skip("some ops are composites here, which make no such promise")
    differing = run_fresh(differing_cases, device, LLM_KERNELS_BATCH_INVARIANT="1")
    assert not differing, "\n".join(differing)
