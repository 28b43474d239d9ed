"""The CPU's LoRA at sizes that cut its product into passes, blocks, panels and tiles."""

import pytest
import torch

import llm_kernels as K


def integers(*shape, dtype):
    return torch.randint(-2, 3, shape).to(dtype)


# An odd hidden size or rank keeps bf16 out of the product in pairs.
@pytest.mark.parametrize(("hidden", "rank"), [(2 * 1024 + 34, 82), (1024 + 17, 35), (30, 6)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("threads", [1, 5])
def test_exact_sums_on_any_number_of_threads(hidden, rank, dtype, threads, request):
    """Every sum here is exact in any order. The rows of `x` and `out` are unaligned."""
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    tokens, width = 576 + 11, 2048 + 99
    x, a = integers(tokens, hidden + 1, dtype=dtype)[:, 1:], integers(1, rank, hidden, dtype=dtype)
    adapters, low_rank = torch.zeros(tokens, dtype=torch.int32), torch.empty(tokens, rank)
    K.bgmv_shrink(x, a, low_rank, adapters, 0.5)
    assert torch.equal(low_rank, 0.5 * x.float() @ a[0].float().T)

    low_rank, b = low_rank.clamp(-99, 99), integers(1, width, rank, dtype=dtype)
    out = integers(tokens, width + 2, dtype=dtype)
    want = out.float().clone()
    want[:, 1:-1] += low_rank @ b[0].float().T
    K.bgmv_expand(low_rank, b, out, adapters, offset=1)
    assert torch.equal(out, want.to(dtype))
