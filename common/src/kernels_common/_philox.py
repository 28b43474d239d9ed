"""The counter-based generator Philox4x32-10 (Salmon et al., 2011), in torch's int64 arithmetic."""

from torch import Tensor

_WORD = 2**32 - 1
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def halves(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """The low and the high word of int64 numbers."""
    return numbers & _WORD, (numbers >> 32) & _WORD


def _multiply(words: Tensor, multiplier: int) -> tuple[Tensor, Tensor]:
    """The product's low and high word. Taking 2^32 off the multiplier keeps it within int64."""
    product = words * (multiplier - 2**32)
    return product & _WORD, (product >> 32) + words


def philox(counter: tuple[Tensor, ...], key: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    """Four random words from four of a counter and two of a key, all of which broadcast."""
    a, b, c, d = counter
    for step in range(10):
        keys = [(word + step * size) & _WORD for word, size in zip(key, _KEY_STEPS, strict=True)]
        low_a, high_a = _multiply(a, _MULTIPLIERS[0])
        low_c, high_c = _multiply(c, _MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
    return a, b, c, d
