"""Batches in a paged cache, and plain float64 attention to judge results by."""

import itertools
import math
import re
from dataclasses import dataclass, replace

import torch

import llm_kernels as K

from .calls import Arg, Call
from .cases import INF
from .compare import FP32_EPS, assert_all, bits
from .drop_in import assert_refused
from .good_calls import Spec

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
# Queries and keys of each sequence: a decode, a prompt, speculative tokens, a later chunk, one that
# waits this step, and a first token.
MIXED = (1, 37), (21, 21), (3, 70), (18, 50), (0, 9), (1, 1)
DECODES = (1, 33), (1, 1), (1, 16), (1, 130)


def nans(*shape, dtype, device):
    byte = 0x80 if dtype == FNUZ else 0xFF
    size = math.prod(shape) * dtype.itemsize
    return torch.full((size,), byte, dtype=torch.uint8, device=device).view(dtype).view(shape)


def starts_of(lengths):
    return [0, *itertools.accumulate(lengths)]


@dataclass
class Answer:
    """Exact results, and how far from them a right one may lie."""

    out: torch.Tensor
    lse: torch.Tensor
    out_error: torch.Tensor
    lse_error: torch.Tensor

    @staticmethod
    def join(answers):
        return Answer(*map(torch.cat, zip(*(vars(each).values() for each in answers), strict=True)))

    def assert_matches(self, out, lse=None):
        pairs = [("out", out, self.out, self.out_error), ("lse", lse, self.lse, self.lse_error)]
        for name, got, exact, error in pairs[: 1 + (lse is not None)]:
            assert got.shape == exact.shape
            got = got.to(exact.device).double()
            good = (got == exact) | ((got - exact).abs() <= error)
            assert_all(good, f"{name} is wrong", got=got, exact=exact, allowed=error)
        assert lse is None or lse.dtype == FP32


def dense(
    query,
    keys,
    values,
    *,
    scale=None,
    causal=True,
    window=None,
    softcap=None,
    sinks=None,
    hidden=None,
    weight_type=torch.float64,
):
    """One sequence's attention. `hidden` marks keys that no query sees.

    The error allows fp32 scores, and weights that are rounded to the query's type for the second
    product, as matrix instructions need. `weight_type` applies that rounding to the answer itself.
    """
    (queries, heads, size), length, info = query.shape, len(keys), torch.finfo(query.dtype)
    scale = size**-0.5 if scale is None else scale
    q = query.double().transpose(0, 1)
    k, v = (x.double().transpose(0, 1) for x in (keys, values))
    k, v = (x.repeat_interleave(heads // len(x), dim=0) for x in (k, v))
    scores = scale * q @ k.mT
    slack = 16 * FP32_EPS * abs(scale) * (q.abs() @ k.abs().mT)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
        # A hardware tanh has about 11 bits.
        slack = slack + min(info.eps, 2**-10) * scores.abs() + 4 * FP32_EPS * softcap

    key = torch.arange(length, device=q.device)
    behind = torch.arange(length - queries, length, device=q.device)[:, None] - key
    seen = (behind >= (0 if causal else -INF)) & (behind < (window or INF))
    seen = seen if hidden is None else seen & ~hidden
    sink = q.new_full((heads,), -INF) if sinks is None else sinks.double()
    logits = torch.cat([scores.where(seen, -INF), sink.view(-1, 1, 1).expand(-1, queries, 1)], 2)
    lse, peak = logits.logsumexp(2, keepdim=True), logits.amax(2, keepdim=True)
    terms = (logits[..., :-1] - peak).exp().nan_to_num(0.0)
    weights = terms.to(weight_type).double() * (peak - lse).exp().nan_to_num(0.0)

    out, spread = weights @ v, weights @ v.abs()
    lse_error = (weights * slack).sum(2, keepdim=True) + 16 * FP32_EPS * (4 + lse.abs())
    lse_error = lse_error.nan_to_num(posinf=0.0)
    out_error = (weights * slack) @ v.abs() + (lse_error + info.eps / 2) * (spread + out.abs())
    out_error = out_error + info.eps * info.smallest_normal * (seen.double() @ (1 + v.abs()))
    parts = out, lse[..., 0], out_error, lse_error[..., 0]
    return Answer(*(part.transpose(0, 1) for part in parts))


@dataclass
class Batch:
    """Each sequence's queries, keys and values. fp8 keys and values are codes."""

    queries: list
    keys: list
    values: list
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None

    def answer(self, hidden=None, **options):
        def decoded(codes, scale):
            return codes.double() * (1 if scale is None else scale.view(-1, 1))

        hidden = hidden or [None] * len(self.keys)
        return Answer.join(
            dense(q, decoded(k, self.k_scale), decoded(v, self.v_scale), hidden=h, **options)
            for q, k, v, h in zip(self.queries, self.keys, self.values, hidden, strict=True)
        )

    def select(self, *sequences):
        lists = self.queries, self.keys, self.values
        return Batch(*([each[i] for i in sequences] for each in lists), self.k_scale, self.v_scale)

    def with_keys(self, part):
        return replace(
            self, keys=[k[part] for k in self.keys], values=[v[part] for v in self.values]
        )

    def paged(self, rig, page_size=16, index_type=torch.int32):
        """Pages are shuffled. Unwritten rows are NaN, as is the page that spare entries name."""
        counts = [math.ceil(len(keys) / page_size) for keys in self.keys]
        ids = rig.random.sample(range(sum(counts) + 1), sum(counts) + 1)
        spare = ids.pop()
        rows = [ids[start:end] for start, end in itertools.pairwise(starts_of(counts))]
        table = rig.tensor(
            [row + [spare] * (max(counts) + 1 - len(row)) for row in rows], torch.long
        )

        def cache_of(sequences):
            first = sequences[0]
            shape = len(ids) + 1, page_size, *first.shape[1:]
            cache = nans(*shape, dtype=first.dtype, device=rig.home)
            for row, tokens in zip(table, sequences, strict=True):
                position = torch.arange(len(tokens), device=rig.home)
                bits(cache)[row[position // page_size], position % page_size] = bits(tokens)
            return cache

        return Paged(
            torch.cat(self.queries),
            cache_of(self.keys),
            cache_of(self.values),
            table.to(index_type),
            rig.tensor([len(keys) for keys in self.keys], index_type),
            rig.tensor(starts_of(map(len, self.queries)), index_type),
            self.k_scale,
            self.v_scale,
        )


@dataclass
class Paged:
    """The tensors of a call of `paged_attention`."""

    query: torch.Tensor
    key_cache: torch.Tensor
    value_cache: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_starts: torch.Tensor | None
    k_scale: torch.Tensor | None
    v_scale: torch.Tensor | None

    def on(self, device):
        tensors = vars(self).values()
        return Paged(*(None if each is None else Arg(each).copy_to(device) for each in tensors))

    def call(self, function=K.paged_attention, **options):
        return Call(function, **vars(self) | dict(return_lse=True) | options)


def draw(rig, lengths=MIXED, dtype=BF16, heads=4, kv_heads=2, size=64, value_size=None, fp8=None):
    """Scores have a deviation of 2, so that a few keys carry a row and a wrong one shows.

    With the format `fp8`, each kv head has scales of its own.
    """
    kind, std = fp8 or dtype, 32.0 if fp8 else 1.0
    scales = [(1 + rig.normal(kv_heads).abs().clamp(max=2)) / 50 for _ in "kv" if fp8]

    def tokens(width):
        return [
            rig.normal(n, kv_heads, width, std=std).clamp(-224, 224).to(kind) for _, n in lengths
        ]

    queries = [rig.normal(n, heads, size, dtype=dtype, std=2.0) for n, _ in lengths]
    return Batch(queries, tokens(size), tokens(value_size or size), *scales)


def check(rig, batch, page_size=16, **options):
    out, lse = rig.run(batch.paged(rig, page_size).call(**options))
    assert out.dtype == batch.queries[0].dtype
    batch.answer(**options).assert_matches(out, lse)
    return out, lse


def assert_error(device, function, arguments, error):
    """`function` refuses these arguments, some given as a `Spec`, in these words."""
    made = {k: v.make(device) if isinstance(v, Spec) else v for k, v in arguments.items()}
    for name in made.keys() & {"out", "key_cache", "value_cache"}:
        bits(made[name]).zero_()  # a Spec's values are all alike, so a write would not show
    assert_refused(f"^{function.__name__}: {re.escape(error)}$", function, **made)
