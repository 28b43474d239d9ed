"""LoRA with a different adapter for each token (bgmv) or each segment of rows (sgmv)."""

from collections.abc import Sequence

from torch import Tensor

from . import _ops


def bgmv_shrink(
    input: Tensor, weights: Tensor, out: Tensor, indices: Tensor, scale: float = 1.0
) -> None:
    """Writes `out[t] = scale * weights[indices[t]] @ input[t]`, or zeros where there is no adapter.

    Args:
        input: `[tokens, hidden]`, in the dtype of `weights`.
        weights: `[adapters, rank, hidden]` or `[adapters, 1, rank, hidden]`; rank is 1 to 512.
        out: `[tokens, rank]`, in fp32 or the dtype of `weights`.
        indices: `[tokens]`. An index outside `[0, adapters)` means no adapter.
        scale: Multiplies the product.

    >>> out = torch.empty(2, 1)
    >>> bgmv_shrink(torch.ones(2, 8), torch.ones(1, 1, 8), out, torch.tensor([0, -1]), 0.5)
    >>> out.tolist()
    [[4.0], [0.0]]
    """
    _ops.bgmv_shrink(input, weights, out, indices, scale)


def sgmv_shrink(
    input: Tensor,
    weights: Tensor,
    out: Tensor,
    seq_lens: Tensor,
    indices: Tensor,
    scale: float = 1.0,
) -> None:
    """As `bgmv_shrink`, with one adapter for each segment of consecutive rows.

    Args:
        input: `[tokens, hidden]`.
        weights: `[adapters, rank, hidden]` or `[adapters, 1, rank, hidden]`.
        out: `[tokens, rank]`.
        seq_lens: `[segments]`: the lengths, from row 0. A negative one counts as 0, one past the
            last row is cut, and rows past their sum have no adapter.
        indices: `[segments]`.
        scale: Multiplies the product.

    >>> out, lengths = torch.empty(3, 1), torch.tensor([2])
    >>> sgmv_shrink(torch.ones(3, 8), torch.ones(1, 1, 8), out, lengths, torch.tensor([0]))
    >>> out.tolist()
    [[8.0], [8.0], [0.0]]
    """
    _ops.sgmv_shrink(input, weights, out, seq_lens, indices, scale)


def bgmv_expand(
    input: Tensor,
    weights: Tensor,
    out: Tensor,
    indices: Tensor,
    *,
    offset: int = 0,
    accumulate: bool = True,
) -> None:
    """Adds `weights[indices[t]] @ input[t]` to `out[t, offset : offset + width]`.

    Args:
        input: `[tokens, rank]`, in fp32 or the dtype of `weights`, to which it may be rounded.
        weights: `[adapters, width, rank]` or `[adapters, 1, width, rank]`; rank is 1 to 512.
        out: `[tokens, columns]`, in the dtype of `weights`.
        indices: `[tokens]`. An index outside `[0, adapters)` leaves its row alone.
        offset: The first column to write.
        accumulate: Add to those columns; else overwrite them.

    >>> out = torch.ones(2, 3)
    >>> bgmv_expand(torch.ones(2, 4), torch.ones(1, 2, 4), out, torch.tensor([0, -1]), offset=1)
    >>> out.tolist()
    [[1.0, 5.0, 5.0], [1.0, 1.0, 1.0]]
    """
    _ops.bgmv_expand(input, weights, out, indices, offset, accumulate)


def sgmv_expand(
    input: Tensor,
    weights: Tensor,
    out: Tensor,
    seq_lens: Tensor,
    indices: Tensor,
    *,
    offset: int = 0,
    accumulate: bool = True,
) -> None:
    """As `bgmv_expand`, with one adapter for each segment of consecutive rows.

    Args:
        input: `[tokens, rank]`.
        weights: `[adapters, width, rank]` or `[adapters, 1, width, rank]`.
        out: `[tokens, columns]`.
        seq_lens: `[segments]`, as for `sgmv_shrink`.
        indices: `[segments]`.
        offset: The first column to write.
        accumulate: Add to those columns; else overwrite them.

    >>> out, lengths = torch.zeros(3, 1), torch.tensor([1, 2])
    >>> sgmv_expand(torch.ones(3, 4), torch.ones(1, 1, 4), out, lengths, torch.tensor([-1, 0]))
    >>> out.tolist()
    [[0.0], [4.0], [4.0]]
    """
    _ops.sgmv_expand(input, weights, out, seq_lens, indices, offset, accumulate)


def add_lora(
    out: Tensor,
    input: Tensor,
    a: Tensor | Sequence[Tensor],
    b: Tensor | Sequence[Tensor],
    indices: Tensor,
    *,
    seq_lens: Tensor | None = None,
    scale: float = 1.0,
    offset: int = 0,
) -> None:
    """Adds `scale * b[i] @ a[i] @ input[t]` to `out[t]`, where `i` is the adapter of row `t`.

    This is a shrink and an expand in one call. Several weight pairs, such as those of q, k and v,
    write their columns side by side; they may differ in rank and width.

    Args:
        out: `[tokens, columns]`, in the dtype of the weights.
        input: `[tokens, hidden]`, likewise.
        a: `[adapters, rank, hidden]`, or a list of such. 4-D works as for `bgmv_shrink`.
        b: `[adapters, width, rank]`, or a list as long as `a`.
        indices: `[tokens]`, or `[segments]` with `seq_lens`. An index outside `[0, adapters)`
            leaves its rows alone.
        seq_lens: `[segments]`, as for `sgmv_shrink`.
        scale: Multiplies the product.
        offset: The first column to write.

    >>> out = torch.zeros(1, 3)
    >>> a = [torch.ones(1, 1, 4), torch.ones(1, 2, 4)]
    >>> b = [torch.ones(1, 2, 1), torch.ones(1, 1, 2)]
    >>> add_lora(out, torch.ones(1, 4), a, b, torch.tensor([0]))
    >>> out.tolist()
    [[4.0, 4.0, 8.0]]
    """
    a = [a] if isinstance(a, Tensor) else list(a)
    b = [b] if isinstance(b, Tensor) else list(b)
    _ops.add_lora(out, input, a, b, indices, seq_lens, scale, offset)
