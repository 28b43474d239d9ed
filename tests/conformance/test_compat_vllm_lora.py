"""compat.vllm's LoRA functions, in the signatures of vLLM's torch ops and of its Triton kernels."""

import pytest
import torch

from llm_kernels.compat import vllm as ops

from .compare import assert_same_values
from .drop_in import assert_one_graph_serves
from .drop_in import data as data

ADAPTER_OF_ROW = [1, 1, -1, 0, 0]


@pytest.fixture
def indices(data):
    return data.tensor(ADAPTER_OF_ROW, torch.int64)


@pytest.fixture
def segments(data):
    return {
        "b_seq_start_loc": data.tensor([0, 2, 3]),
        "seq_len_tensor": data.tensor([2, 1, 2]),
        "lora_indices_tensor": data.tensor([1, -1, 0]),
        "batches": 3,
        "max_seq_length": 2,
        "token_nums": 5,
    }


def metadata(data, no_lora=False):
    return {
        "token_lora_mapping": data.tensor(ADAPTER_OF_ROW),
        "token_indices_sorted_by_lora_ids": data.tensor([2, 3, 4, 0, 1]),
        "num_tokens_per_lora": data.tensor([1, 2, 2]),
        "lora_token_start_loc": data.tensor([0, 1, 3, 5]),
        "lora_ids": data.tensor([-1, 0, 1]),
        "no_lora_flag_cpu": torch.tensor([no_lora]),
        "num_active_loras": torch.tensor([3]),
    }


def product(x, weights):
    """In fp32 on the CPU, with zeros in the row that has no adapter."""
    matrices = weights.cpu().float()[ADAPTER_OF_ROW].flatten(1, -2)
    result = torch.einsum("toi,ti->to", matrices, x.cpu().float())
    result[2] = 0
    return result


def expanded(out, low_rank, weights, offset, add):
    expected, delta = out.cpu().float(), product(low_rank, weights)
    columns = expected[:, offset : offset + delta.shape[1]]
    for row in (0, 1, 3, 4):
        columns[row] = delta[row, : columns.shape[1]] + (columns[row] if add else 0)
    return expected.half()


def test_shrink(data, indices, segments):
    x, a = data.whole(5, 16), data.whole(2, 1, 4, 16)
    named = {"inputs": x, "lora_indices_tensor": indices, "scaling": 0.5}
    for call in (
        lambda out: ops.bgmv_shrink(x, a, out, indices, 0.5),
        lambda out: ops.bgmv_shrink(lora_a_weights=a, output_tensor=out, **named),
        lambda out: ops.bgmv_shrink(lora_b_weights=a, output_tensor=out, **named),
        lambda out: ops.sgmv_shrink(x, a, out, *segments.values(), 0.5),
        lambda out: ops.sgmv_shrink(lora_a_weights=a, output_tensor=out, **(named | segments)),
    ):
        out = data.normal(5, 4)
        call(out)
        assert_same_values(out.cpu(), product(x, a) / 2)
    with pytest.raises(TypeError, match="one of lora_a_weights and lora_b_weights"):
        ops.bgmv_shrink(x, a, out, indices, lora_b_weights=a)


@pytest.mark.parametrize("columns", [6, 8, 12])
@pytest.mark.parametrize("add", [None, False, True])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_expand_adds_by_default_only_in_bgmv(data, indices, segments, columns, add, by_keyword):
    y, b = data.whole(5, 4).float(), data.whole(2, 8, 4)
    tokens, window = {"lora_indices_tensor": indices}, {"slice_offset": 3, "slice_size": 8}
    calls = [(ops.bgmv_expand, tokens, True), (ops.sgmv_expand, segments, False)]
    if columns == 12:
        calls.append((ops.bgmv_expand_slice, tokens | window, True))
        calls.append((ops.sgmv_expand_slice, segments | window, False))
    for function, rest, default in calls:
        out = data.whole(5, columns)
        expected = expanded(out, y, b, rest.get("slice_offset", 0), default if add is None else add)
        named = {"inputs": y, "lora_b_weights": b, "output_tensor": out, **rest}
        named |= {} if add is None else {"add_inputs": add}
        assert (function(**named) if by_keyword else function(*named.values())) is None
        assert_same_values(out.cpu(), expected)


def test_slice_size_must_be_the_width(data, indices, segments):
    tensors = data.normal(5, 4), data.whole(2, 8, 4), data.whole(5, 12)
    with pytest.raises(RuntimeError, match=r"bgmv_expand_slice: slice_size must be 8, .* got 7"):
        ops.bgmv_expand_slice(*tensors, indices, 0, 7)
    with pytest.raises(RuntimeError, match=r"sgmv_expand_slice: slice_size must be 8, .* got 9"):
        ops.sgmv_expand_slice(*tensors, *segments.values(), 0, 9)


@pytest.fixture(params=["sgmv", "lora"])
def list_ops(request, data, segments):
    if request.param == "sgmv":
        return ops.sgmv_shrink, ops.sgmv_expand, segments
    return ops.lora_shrink, ops.lora_expand, metadata(data)


@pytest.mark.parametrize("options", [{}, {"offset_start": 2, "add_inputs": True}])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_lists_of_weights(data, list_ops, options, by_keyword):
    shrink, expand, rows = list_ops
    x, y, out = data.whole(5, 16), data.normal(2, 5, 4), data.whole(5, 16)
    a, b = [data.whole(2, 4, 16) for _ in range(2)], (data.whole(2, 8, 4), data.whole(2, 4, 4))
    offset, add = options.get("offset_start", 0), options.get("add_inputs", False)
    low_rank = torch.stack([product(x, weights) * 2 for weights in a])
    first = expanded(out, low_rank[0], b[0], offset, add)
    expected = expanded(first, low_rank[1], b[1], offset + 8, add)
    if by_keyword:
        shrink(inputs=x, lora_a_weights=a, output_tensor=y, **rows, scaling=2.0)
        expand(inputs=y, lora_b_weights=b, output_tensor=out, **rows, **options)
    else:
        shrink(x, a, y, *rows.values(), 2.0)
        expand(y, b, out, *rows.values(), *options.values())
    assert_same_values(y.cpu(), low_rank)
    assert_same_values(out.cpu(), expected)


def test_a_bad_list_writes_nothing(data, list_ops):
    shrink, expand, rows = list_ops
    x, y, out = data.whole(5, 4), data.stale(2, 5, 4, dtype=torch.half), data.whole(5, 8)
    good, before = data.whole(2, 4, 4), out.clone()
    for weights, message in (
        ([good], r"must have shape \[1, tokens, rank\]"),
        ([good, good.float()], r"weights\[1\] must be like weights\[0\]"),
        ([good, good[..., :2]], r"weights\[1\] must be like weights\[0\]"),
        ([good, good.mT], r"weights\[1\] must be like weights\[0\]"),
    ):
        with pytest.raises(RuntimeError, match=message):
            shrink(x, weights, y, *rows.values(), 1.0)
        with pytest.raises(RuntimeError, match=message):
            expand(y, weights, out, *rows.values())
    with pytest.raises(RuntimeError, match=r"output_tensor must have shape \[tokens, at least 9\]"):
        expand(y, [good, good], out, *rows.values(), 1)
    assert (y == 77).all()
    assert_same_values(out, before)


@pytest.mark.parametrize("reduction", ["atomic", "kernel"])
def test_shrink_takes_a_reduction_and_any_strides(data, reduction):
    x, a, y = data.whole(16, 5).T, data.whole(2, 4, 16), data.normal(1, 5, 4)
    ops.lora_shrink(x, [a], y, *metadata(data).values(), 1.0, split_k_reduction=reduction)
    assert_same_values(y[0].cpu(), product(x, a))


def test_mixed_dtypes_a_wide_output_and_any_strides(data, indices, segments):
    x, a, b = data.whole(5, 8).bfloat16(), data.whole(2, 8, 4).mT, data.whole(2, 4, 8).mT.float()
    for shrink, expand, rows in (
        (ops.bgmv_shrink, ops.bgmv_expand, [indices]),
        (ops.sgmv_shrink, ops.sgmv_expand, segments.values()),
    ):
        y, out = data.stale(5, 6, dtype=torch.float32), data.whole(8, 5).T
        shrink(x, a, y, *rows, 1.0)
        assert_same_values(y.cpu(), torch.nn.functional.pad(product(x, a), (0, 2), value=77))
        expected = expanded(out, y[:, :4], b, 0, True)
        expand(y[:, :4], b, out, *rows, True)
        assert_same_values(out.cpu(), expected)


def test_one_row_expands_into_all(data):
    y, b, out = data.whole(1, 4), data.whole(2, 8, 4), data.whole(3, 8)
    expected = out + (b[1] * y).sum(1)
    ops.bgmv_expand(y, b, out, data.tensor([1]))
    assert_same_values(out, expected)


def test_the_no_lora_flag_wins_over_a_stale_mapping(data):
    rows, weights = metadata(data, no_lora=True).values(), [data.whole(2, 4, 4)]
    y, out = data.stale(1, 5, 4, dtype=torch.half), data.stale(5, 4, dtype=torch.half)
    ops.lora_shrink(data.whole(5, 4), weights, y, *rows, 1.0)
    ops.lora_expand(y, weights, out, *rows)
    assert (y == 77).all()
    assert (out == 77).all()


@pytest.mark.compile
def test_everything_traces(data):
    def layer(x, w, indices, lengths, flag):
        tokens = x.shape[0]
        segments = (lengths, lengths, indices[:3], 3, tokens, tokens)
        rows = (indices, indices, lengths, lengths, lengths, flag, flag)
        y, out = x.new_zeros(6, tokens, 4), x.new_zeros(6, tokens, 9)
        ops.bgmv_shrink(x, w, y[0], indices)
        ops.sgmv_shrink(x, w, y[1], *segments, 0.5)
        ops.sgmv_shrink(x, [w, -w], y[2:4], *segments, 0.5)
        ops.lora_shrink(x, [w, -w], y[4:], *rows, 0.5)
        ops.bgmv_expand(y[0], w, out[0], indices)
        ops.bgmv_expand_slice(y[0], w, out[1], indices, 2, 4)
        ops.sgmv_expand(y[1], w, out[2], *segments, True)
        ops.sgmv_expand_slice(y[1], w, out[3], *segments, 2, 4)
        ops.sgmv_expand(y[2:4], [w, w], out[4], *segments, offset_start=1)
        ops.lora_expand(y[4:], [w, w], out[5], *rows, 1)
        ops.bgmv_expand(y[0].float(), w.mT.bfloat16(), out[0], indices)
        return y, out

    def arguments(tokens):
        rows = data.cyclic(2, tokens), data.tensor([2, 0, tokens - 3]), torch.tensor([tokens > 7])
        return data.whole(tokens, 4), data.whole(2, 4, 4), *rows

    assert_one_graph_serves(layer, arguments)
