"""The CPU's layers at sizes that cut their work up, and in bf16, where they may call torch."""

import pytest
import torch
from fresh import run_fresh

import llm_kernels as K

FORMATS = ("plain", "int4", "mxfp4")


def integers(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape, dtype=dtype)


def weight_of(format, rows, columns, scale=1.0):
    """With a scale of 1, its values are small multiples of a half."""
    if format == "plain":
        return integers(-8, 8, rows, columns).bfloat16() * scale
    if format == "mxfp4":
        blocks = integers(0, 256, rows, columns // 32, 16, dtype=torch.uint8)
        return K.pack_mxfp4(blocks, integers(127, 129, rows, columns // 32, dtype=torch.uint8))
    groups = columns // 32
    codes = integers(-(2**31), 2**31, columns // 8, rows)
    scales = integers(1, 3, groups, rows).bfloat16() * scale
    return K.pack_gptq(codes, scales, g_idx=torch.randperm(columns, dtype=torch.int32) // 32)


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_of_several_slabs_and_spans(format, request):
    """One thread takes 2^21 weights to a slab. Every sum here is exact, in any order."""
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for rows, columns, token_counts in [(2056, 1056, (30,)), (8, 12 * 1024 + 32, (4, 9))]:
        weight, bias = weight_of(format, rows, columns), integers(-99, 99, rows).bfloat16()
        values = (weight if format == "plain" else weight.dequantize()).float()
        for tokens in token_counts:
            x = integers(-3, 4, tokens, columns).bfloat16()
            want = (x.float() @ values.T + bias).bfloat16()
            assert torch.equal(K.linear(x, weight, bias), want)


@pytest.mark.parametrize("columns", [2 * 1024 + 64, 2 * 1024 + 6, 1024 + 7])
def test_every_tile_of_a_plain_weight(columns):
    """In bf16 an even width is multiplied in pairs, and one of whole runs straight from memory."""
    torch.manual_seed(0)
    for dtype in (torch.bfloat16, torch.float32):
        weight = weight_of("plain", 21, columns + 1).to(dtype)[:, 1:]
        for tokens in range(1, 34):
            x = integers(-3, 4, tokens, columns).to(dtype)
            assert torch.equal(K.linear(x, weight), (x.float() @ weight.float().T).to(dtype))


def formats_that_vary():
    torch.manual_seed(0)
    x, varying = torch.randn(100, 2080).bfloat16(), set()
    for format in FORMATS:
        weight = weight_of(format, 1032, 2080, scale=0.013)
        torch.set_num_threads(1)
        whole = K.linear(x, weight)
        torch.set_num_threads(3)
        for size in (1, 7, 100):
            if not torch.equal(
                torch.cat([K.linear(part, weight) for part in x.split(size)]), whole
            ):
                varying.add(format)
    return sorted(varying)


def test_batch_invariance_holds_in_bf16_for_any_number_of_threads():
    assert run_fresh(formats_that_vary, LLM_KERNELS_BATCH_INVARIANT="1") == []
