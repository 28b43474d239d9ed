"""What the tests of the drop-in modules share. The kernels themselves are tested elsewhere."""

import pytest
import torch

from .compare import assert_agree, assert_all_same_bits


class Data:
    def __init__(self, device):
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=self._generator).to(self.device, dtype)

    def whole(self, *shape):
        """Small whole numbers, whose sums and products are exact in any order."""
        return torch.randint(-2, 3, shape, generator=self._generator).to(self.device, torch.half)

    def tensor(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def stale(self, *shape, dtype=torch.int32):
        return torch.full(shape, 77, dtype=dtype, device=self.device)

    def cyclic(self, period, *shape):
        return torch.arange(torch.Size(shape).numel(), device=self.device).view(shape) % period


@pytest.fixture
def data(device):
    return Data(device)


def assert_one_graph_serves(function, make_arguments):
    """`function` traces whole, and one graph gives its eager results for any token count."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, tokens in (("default", 7), ("fail_on_recompile", 11)):
        arguments = make_arguments(tokens)
        expected = function(*(argument.clone() for argument in arguments))
        with torch.compiler.set_stance(stance):
            assert_agree(compiled(*arguments), expected)


def assert_refused(message, function, *args, error=RuntimeError, watch=(), **named):
    """The call raises, and leaves each tensor among its arguments or in `watch` as it was."""
    tensors = [value for value in (*args, *named.values(), *watch) if torch.is_tensor(value)]
    before = [tensor.clone() for tensor in tensors]
    with pytest.raises(error, match=message):
        function(*args, **named)
    assert_all_same_bits(tensors, before)


def fp8_like(x, dtype=torch.float8_e4m3fn):
    """Codes in the shape of `x`, whose bytes are all 77."""
    return torch.full(x.shape, 77, dtype=torch.uint8, device=x.device).view(dtype)


def swapped(tensor):
    """The same values, with the first two dimensions' order in memory exchanged."""
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)
