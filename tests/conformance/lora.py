"""What the LoRA tests share: batches of adapter indices, and checks against float64."""

import math
from dataclasses import dataclass

import torch

import llm_kernels as K

from .calls import Call, free, in_place
from .cases import INDEX_TYPES, NAN
from .compare import FP32_EPS, assert_rounded_once, assert_same_bits


@dataclass
class Batch:
    """One adapter index for each token or, with `seq_lens`, for each segment."""

    tokens: int
    adapters: int
    indices: torch.Tensor
    seq_lens: torch.Tensor | None = None

    def __post_init__(self):
        lengths = [1] * self.tokens if self.seq_lens is None else self.seq_lens.tolist()
        rows = []  # in Python's integers, which no length can overflow
        for index, length in zip(self.indices.tolist(), lengths, strict=True):
            adapter = index if 0 <= index < self.adapters else -1
            rows += [adapter] * min(max(length, 0), self.tokens - len(rows))
        rows += [-1] * (self.tokens - len(rows))
        self.used = sorted(set(rows) - {-1})
        self.rows = self.indices.new_tensor(rows, dtype=torch.int64)
        self.idle = self.rows < 0

    def route(self):
        """The arguments that follow `out` in a shrink or an expand."""
        return [free(tensor) for tensor in (self.seq_lens, self.indices) if tensor is not None]

    def product(self, x, weights):
        """Each row of `x` times its adapter's transposed matrix, and 0 in a row with none.

        `weights` are those of the adapters in use.
        """
        weights = weights.flatten(1, -2).transpose(1, 2)
        order = self.rows.argsort()
        counts = torch.bincount(self.rows + 1, minlength=1)[[0, *(i + 1 for i in self.used)]]
        idle, *groups = x[order].split(counts.tolist())
        parts = [x.new_zeros(len(idle), weights.shape[2])]
        parts += [group @ matrix for group, matrix in zip(groups, weights, strict=True)]
        return torch.cat(parts)[order.argsort()]

    def multiply(self, x, weights, slack=0.0):
        """The float64 product, and a bound on an fp32 one's error if `x` may be off by `slack`.

        Roundings in a sum of n terms add up to about sqrt(n) of them, in any order of summation.
        """
        x, weights = x.double(), weights[self.used].double()
        slack = slack + x.abs() * (8 + math.sqrt(x.shape[1])) * FP32_EPS
        return self.product(x, weights), self.product(slack, weights.abs())


def uneven_lengths(rig, tokens, segments):
    """Lengths, some of them 0, that sum to `tokens`."""
    cuts = sorted(rig.random.randint(0, tokens) for _ in range(segments - 1))
    return [end - start for start, end in zip([0, *cuts], [*cuts, tokens], strict=True)][:segments]


def batch_of(rig, tokens, adapters, indices, seq_lens=None, index_type=None):
    def tensor(values):
        return rig.tensor(values, index_type or rig.random.choice(INDEX_TYPES))

    return Batch(tokens, adapters, tensor(indices), None if seq_lens is None else tensor(seq_lens))


def random_batch(rig, tokens, adapters=3, segments=None):
    """Shuffled adapters, with about one entry in eight having none, but never the last."""
    count = tokens if segments is None else segments
    indices = [rig.random.randrange(adapters) for _ in range(count)]
    indices[:-1] = [-1 if rig.random.random() < 1 / 8 else index for index in indices[:-1]]
    seq_lens = None if segments is None else uneven_lengths(rig, tokens, segments)
    return batch_of(rig, tokens, adapters, indices, seq_lens)


def draw_weights(rig, batch, rows, columns, dtype):
    """3-D or 4-D weights, with NaN in every adapter that the batch does not use."""
    used = rig.normal(len(batch.used), rows, columns, dtype=dtype, std=max(columns, 1) ** -0.5)
    weights = used.new_full((batch.adapters, rows, columns), NAN)
    weights[batch.used] = used
    return weights[:, None] if rig.random.random() < 0.25 else weights


def draw_rows(rig, batch, columns, dtype):
    """Inputs with NaN in every row that has no adapter."""
    return rig.normal(batch.tokens, columns, dtype=dtype).masked_fill(batch.idle[:, None], NAN)


def draw_base(rig, batch, columns, dtype):
    """What an expand finds in its output. Adding 0 to a -0 would change its bits."""
    base = rig.normal(batch.tokens, columns, dtype=dtype)
    base[:, ::5] = -0.0
    return base


def rounding_slack(low_rank, dtype):
    """An expand may round low-rank rows to the weights' precision, but not to their range."""
    rows = low_rank.double()
    top = rows.abs().nan_to_num(0.0, 0.0).amax(1, keepdim=True)
    in_range = (torch.finfo(dtype).tiny <= top) & (top <= torch.finfo(dtype).max)
    scale = torch.where(in_range, 1.0, 2.0 ** (15 - top.frexp().exponent.double()))
    return (rows - (rows * scale).to(dtype).double() / scale).abs()


def assert_delta(got, base, batch, delta, error, offset, accumulate):
    window = slice(offset, offset + delta.shape[1])
    if accumulate:
        start = base[:, window].double()
        delta, error = start + delta, error + (start.abs() + delta.abs()) * FP32_EPS
    assert_rounded_once(got[~batch.idle, window], delta[~batch.idle], error[~batch.idle])
    kept = got.clone()
    kept[~batch.idle, window] = base[~batch.idle, window]
    assert_same_bits(kept, base, "changed a row with no adapter, or a column outside the slice")


def assert_shrunk(got, batch, x, weights, scale=1.0):
    exact, error = batch.multiply(x, weights)
    assert_rounded_once(got, exact * scale, error * abs(scale))


def assert_expanded(got, batch, low_rank, weights, base, offset=0, accumulate=True):
    delta, error = batch.multiply(low_rank, weights, rounding_slack(low_rank, weights.dtype))
    assert_delta(got, base, batch, delta, error, offset, accumulate)


def assert_added(got, batch, x, a, b, base, scale=1.0, offset=0):
    products = []
    for down, up in zip(a, b, strict=True) if isinstance(a, list) else [(a, b)]:
        low_rank, error = (part * scale for part in batch.multiply(x, down))
        slack = rounding_slack(low_rank, up.dtype) + 2 * error.abs()
        products.append(batch.multiply(low_rank, up, slack))
    delta, error = (torch.cat(parts, dim=1) for parts in zip(*products, strict=True))
    assert_delta(got, base, batch, delta, error, offset, accumulate=True)


def shrink(rig, batch, x, weights, low_rank_type=torch.float32, scale=1.0):
    op = K.bgmv_shrink if batch.seq_lens is None else K.sgmv_shrink
    out = rig.output(batch.tokens, weights.shape[-2], dtype=low_rank_type)
    (got,) = rig.run(Call(op, x, weights, out, *batch.route(), scale))
    assert_shrunk(got, batch, x, weights, scale)
    return got


def expand(rig, batch, low_rank, weights, base, offset=0, accumulate=True):
    op = K.bgmv_expand if batch.seq_lens is None else K.sgmv_expand
    options = {"offset": offset, "accumulate": accumulate}
    (got,) = rig.run(Call(op, low_rank, weights, in_place(base), *batch.route(), **options))
    assert_expanded(got, batch, low_rank, weights, base, **options)
    return got


def add_lora(rig, batch, x, a, b, base, scale=1.0, offset=0):
    options = {"seq_lens": free(batch.seq_lens), "scale": scale, "offset": offset}
    (got,) = rig.run(Call(K.add_lora, in_place(base), x, a, b, free(batch.indices), **options))
    assert_added(got, batch, x, a, b, base, scale, offset)
    return got


def check_shrink(rig, batch, dtype, rank=16, width=128):
    x, weights = draw_rows(rig, batch, width, dtype), draw_weights(rig, batch, rank, width, dtype)
    low_rank_type = rig.random.choice((torch.float32, torch.float32, dtype))
    shrink(rig, batch, x, weights, low_rank_type, rig.random.choice((1.0, 0.3, -2.0)))


def check_expand(rig, batch, dtype, rank=16, width=128):
    low_rank_type = rig.random.choice((torch.float32, torch.float32, dtype))
    offset, accumulate = rig.random.choice((0, 8, 64)), rig.random.random() < 0.7
    base = draw_base(rig, batch, offset + width + rig.random.choice((0, 8)), dtype)
    if not accumulate:
        base[:, offset : offset + width] = NAN
    low_rank = draw_rows(rig, batch, rank, low_rank_type)
    weights = draw_weights(rig, batch, width, rank, dtype)
    expand(rig, batch, low_rank, weights, base, offset, accumulate)


def check_pairs(rig, batch, dtype, hidden, shapes, offset=0):
    """add_lora on a list of pairs, each given as (rank, width)."""
    a = [draw_weights(rig, batch, rank, hidden, dtype) for rank, _ in shapes]
    b = [draw_weights(rig, batch, width, rank, dtype) for rank, width in shapes]
    base = draw_base(rig, batch, offset + sum(width for _, width in shapes) + 8, dtype)
    scale = rig.random.choice((1.0, 0.3, -2.0))
    add_lora(rig, batch, draw_rows(rig, batch, hidden, dtype), a, b, base, scale, offset)


def check_add_lora(rig, batch, dtype, rank=16, width=128):
    check_pairs(rig, batch, dtype, width, [(rank, width)], rig.random.choice((0, 8)))
