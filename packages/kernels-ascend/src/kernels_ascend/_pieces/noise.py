"""Gumbel noise from Philox4x32-10, as csrc/launch/sample.h defines it. A word is an int32."""

import triton.language as tl

from .._launch import piece
from .reductions import smaller


@piece
def _multiply(words: tl.tensor, MULTIPLIER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high word of the unsigned product, from halves of 16 bits."""
    low, high = words & 0xFFFF, (words >> 16) & 0xFFFF
    carried = high * (MULTIPLIER & 0xFFFF) + (((low * (MULTIPLIER & 0xFFFF)) >> 16) & 0xFFFF)
    middle = low * (MULTIPLIER >> 16) + (carried & 0xFFFF)
    upper = high * (MULTIPLIER >> 16) + ((carried >> 16) & 0xFFFF) + ((middle >> 16) & 0xFFFF)
    return words * (MULTIPLIER - 2**32), upper


@piece
def _pick(words: tl.tensor, places: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """The words in the columns that have that place in their quad, and 0 in the others."""
    return words & ((((places ^ PLACE) - 1) >> 31)[None, :])


@piece
def gumbel_noise(
    seed_low: tl.tensor, seed_high: tl.tensor, offset_low: tl.tensor, offset_high: tl.tensor,
    first: tl.tensor, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each row's seed and offset, the noise of the tokens from `first` on.

    Each token makes all four words of its quad. If words were interleaved instead, the compiler
    would pad each element of every tile that they meet to 32 bytes.
    """
    tokens = first + tl.arange(0, COLUMNS)
    d = tl.zeros((seed_low.shape[0], COLUMNS), tl.int32)
    a, b, c = d + offset_low[:, None], d + offset_high[:, None], d + (tokens >> 2)[None, :]
    # Whole tiles, since a bitwise operation with a column makes the compiler pad likewise.
    key_low, key_high = d + seed_low[:, None], d + seed_high[:, None]
    for _round in range(10):
        low_a, high_a = _multiply(a, 0xD2511F53)
        low_c, high_c = _multiply(c, 0xCD9E8D57)
        a, b, c, d = high_c ^ b ^ key_low, low_c, high_a ^ d ^ key_high, low_a
        key_low += 0x9E3779B9 - 2**32
        key_high += 0xBB67AE85 - 2**32
    places = tokens & 3
    word = _pick(a, places, 0) | _pick(b, places, 1) | _pick(c, places, 2) | _pick(d, places, 3)
    u = smaller((((word >> 1) & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1.0 - 2.0**-24)
    # Winners have a small u, which 1 - u would lose. There, -log(1 - u) is 2 atanh(s).
    s = u / (2.0 - u)
    square = s * s
    series = s * ((((square * (2 / 9) + 2 / 7) * square + 2 / 5) * square + 2 / 3) * square + 2.0)
    return tl.log(tl.where(u - 0.25 < 0, series, tl.log(1.0 - u) * -1.0)) * -1.0
