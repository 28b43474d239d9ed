"""Writes to the paged KV cache: alone, or behind the norm and the rotation of each head."""

import triton.language as tl
from torch import Tensor

from ._launch import Kernel, Tile, matrix, piece, unused, vector_programs
from ._pieces.caches import as_pages, top_of
from ._pieces.fp8_codec import inverse, scaled, store_fp8
from ._pieces.indices import as_words, is_within, load_index
from ._pieces.pairs import load_angles, turn, turn_adjacent
from ._pieces.planes import tile_for
from ._pieces.rms import NO_OFFSET, load_weights, unit_factors
from ._pieces.tiles import extent, load_optional, load_tile, store_tile

__all__ = ["norm_rotary_cache", "write_kv_cache"]

_TILE = Tile(16, 128)  # heads by channels


@piece
def _copy_heads(
    source: tl.tensor, source_head: tl.tensor, heads: tl.tensor,
    target: tl.tensor, target_head: tl.tensor, size: tl.tensor,
    scale: tl.tensor, scale_head: tl.tensor, has_scale: tl.tensor, top: tl.tensor,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    for head in range(0, heads, HEADS):
        rows = extent(heads, head, HEADS)
        band, stored = source + head * source_head, target + head * target_head
        for first in range(0, size, CHANNELS):
            columns = extent(size, first, CHANNELS)
            values = load_tile(band + first, source_head, rows, columns, HEADS, CHANNELS)
            if target.dtype.element_ty == tl.int8:
                own = scale + head * scale_head
                scales = load_optional(own, scale_head, has_scale, 1.0, rows, HEADS)
                factors, divisors = inverse(scales[:, None])
                values = scaled(values.to(tl.float32), factors, divisors)
                store_fp8(stored + first, target_head, rows, columns, values, top)
            else:
                store_tile(stored + first, target_head, rows, columns, values)


@Kernel
def _write(
    slots: tl.tensor, slots_stride: tl.int64, wide_slots: tl.int64,
    key: tl.tensor, key_token: tl.int64, key_head: tl.int64,
    keys: tl.tensor, keys_page: tl.int64, keys_row: tl.int64, keys_head: tl.int64, size: tl.int64,
    k_scale: tl.tensor, k_scale_head: tl.int64, has_k_scale: tl.int64,
    value: tl.tensor, value_token: tl.int64, value_head: tl.int64,
    values: tl.tensor, values_page: tl.int64, values_row: tl.int64, values_head: tl.int64,
    value_size: tl.int64, v_scale: tl.tensor, v_scale_head: tl.int64, has_v_scale: tl.int64,
    tokens: tl.int64, pages: tl.int64, page_size: tl.int64, kv_heads: tl.int64, top: float,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a token."""
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        slot = load_index(slots + token * slots_stride, wide_slots)
        if is_within(slot, pages * page_size):
            page, row = slot // page_size, slot % page_size
            _copy_heads(
                key + token * key_token, key_head, kv_heads,
                keys + page * keys_page + row * keys_row, keys_head, size,
                k_scale, k_scale_head, has_k_scale, top, HEADS, CHANNELS,
            )  # fmt: skip
            _copy_heads(
                value + token * value_token, value_head, kv_heads,
                values + page * values_page + row * values_row, values_head, value_size,
                v_scale, v_scale_head, has_v_scale, top, HEADS, CHANNELS,
            )  # fmt: skip


@piece
def _load_normed(
    band: tl.tensor, stride: tl.tensor, rows: tl.tensor, first: tl.tensor, columns: tl.tensor,
    weight: tl.tensor, has_weight: tl.tensor, offset: tl.tensor,
    gains: tl.tensor, factors: tl.tensor, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The channels from `first` on, as `rms_norm` would store them."""
    values = load_tile(band + first, stride, rows, columns, gains.shape[0], CHANNELS)
    if has_weight:
        normed = values.to(tl.float32) * gains[:, None] * factors[:, None]
        normed *= load_weights(weight + first, offset, columns, CHANNELS)
        values = normed.to(values.dtype)
    return values


@piece
def _norm_and_rotate(
    source: tl.tensor, source_head: tl.tensor, heads: tl.tensor,
    target: tl.tensor, target_head: tl.tensor, size: tl.tensor,
    weight: tl.tensor, has_weight: tl.tensor, offset: tl.tensor, eps: tl.tensor,
    angles: tl.tensor, pairs: tl.tensor, neox: tl.tensor,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes one token's heads to `target`, rounding them wherever the unfused ops store them."""
    for head in range(0, heads, HEADS):
        rows = extent(heads, head, HEADS)
        band, stored = source + head * source_head, target + head * target_head
        gains = tl.full((HEADS,), 1.0, tl.float32)
        factors = gains
        if has_weight:
            gains, factors = unit_factors(
                band, source_head, band, source_head, False, rows, size, eps, HEADS, COLUMNS
            )
        for first in range(0, pairs, PAIRS):
            count = extent(pairs, first, PAIRS)
            cos, sin = load_angles(angles + first, pairs, count, PAIRS)
            if neox:
                low = _load_normed(
                    band, source_head, rows, first, count,
                    weight, has_weight, offset, gains, factors, PAIRS,
                )  # fmt: skip
                high = _load_normed(
                    band, source_head, rows, pairs + first, count,
                    weight, has_weight, offset, gains, factors, PAIRS,
                )  # fmt: skip
                x, y = turn(low.to(tl.float32), high.to(tl.float32), cos, sin)
                store_tile(stored + first, target_head, rows, count, x)
                store_tile(stored + pairs + first, target_head, rows, count, y)
            else:
                both = _load_normed(
                    band, source_head, rows, 2 * first, 2 * count,
                    weight, has_weight, offset, gains, factors, 2 * PAIRS,
                )  # fmt: skip
                turned = turn_adjacent(both.to(tl.float32), cos, sin)
                store_tile(stored + 2 * first, target_head, rows, 2 * count, turned)
        for first in range(2 * pairs, size, 2 * PAIRS):
            columns = extent(size, first, 2 * PAIRS)
            rest = _load_normed(
                band, source_head, rows, first, columns,
                weight, has_weight, offset, gains, factors, 2 * PAIRS,
            )  # fmt: skip
            store_tile(stored + first, target_head, rows, columns, rest)


@Kernel
def _norm_rotate_write(
    slots: tl.tensor, slots_stride: tl.int64, wide_slots: tl.int64,
    key: tl.tensor, key_token: tl.int64, key_head: tl.int64,
    keys: tl.tensor, keys_page: tl.int64, keys_row: tl.int64, keys_head: tl.int64, size: tl.int64,
    k_scale: tl.tensor, k_scale_head: tl.int64, has_k_scale: tl.int64,
    value: tl.tensor, value_token: tl.int64, value_head: tl.int64,
    values: tl.tensor, values_page: tl.int64, values_row: tl.int64, values_head: tl.int64,
    value_size: tl.int64, v_scale: tl.tensor, v_scale_head: tl.int64, has_v_scale: tl.int64,
    tokens: tl.int64, pages: tl.int64, page_size: tl.int64, kv_heads: tl.int64, top: float,
    query: tl.tensor, query_token: tl.int64, query_head: tl.int64, heads: tl.int64,
    q_weight: tl.tensor, has_q_weight: tl.int64, q_offset: float,
    k_weight: tl.tensor, has_k_weight: tl.int64, k_offset: float, eps: float,
    positions: tl.tensor, positions_stride: tl.int64, wide_positions: tl.int64,
    cos_sin: tl.tensor, cos_sin_stride: tl.int64, cos_sin_rows: tl.int64, pairs: tl.int64,
    neox: tl.int64, staged: tl.int64,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """An item is a token. The squares are summed in the tiles of `rms_norm`, for the same bits.

    The caches are not in fp8. If `staged`, they have a slot for each token, in order.
    """
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        position = load_index(positions + token * positions_stride, wide_positions)
        placed = is_within(position, cos_sin_rows).to(tl.int64)
        angles, turned = cos_sin + placed * position * cos_sin_stride, placed * pairs
        own = query + token * query_token
        _norm_and_rotate(
            own, query_head, heads, own, query_head, size,
            q_weight, has_q_weight, q_offset, eps, angles, turned, neox, HEADS, COLUMNS, PAIRS,
        )  # fmt: skip
        slot = tl.cast(token, tl.int64)
        if staged == 0:
            slot = load_index(slots + token * slots_stride, wide_slots)
        if is_within(slot, pages * page_size):
            page, row = slot // page_size, slot % page_size
            _norm_and_rotate(
                key + token * key_token, key_head, kv_heads,
                keys + page * keys_page + row * keys_row, keys_head, size,
                k_weight, has_k_weight, k_offset, eps, angles, turned, neox, HEADS, COLUMNS, PAIRS,
            )  # fmt: skip
            _copy_heads(
                value + token * value_token, value_head, kv_heads,
                values + page * values_page + row * values_row, values_head, value_size,
                v_scale, v_scale_head, has_v_scale, top, HEADS, 2 * PAIRS,
            )  # fmt: skip


def _heads(tensor: Tensor) -> tuple[Tensor, int, int]:
    return tensor, tensor.stride(0), tensor.stride(1)


def _arguments(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor,
    k_scale: Tensor | None, v_scale: Tensor | None,
) -> tuple[Tensor | float, ...]:  # fmt: skip
    """Those that both kernels start with."""
    return (
        *as_words(slots, key), *_heads(key), *as_pages(key_cache, k_scale),
        *_heads(value), *as_pages(value_cache, v_scale),
        len(key), *key_cache.shape[:3], top_of(key_cache),
    )  # fmt: skip


def _is_latent(key_cache: Tensor, value_cache: Tensor) -> bool:
    """Whether the values replace the keys' first channels. A core may reorder such two stores."""
    filled = key_cache.numel() > 0 and value_cache.numel() > 0
    return filled and key_cache.data_ptr() == value_cache.data_ptr()


def write_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor,
    k_scale: Tensor | None, v_scale: Tensor | None,
) -> None:  # fmt: skip
    if len(key) == 0:
        return
    if _is_latent(key_cache, value_cache):
        key, key_cache = (each[..., value.shape[2] :] for each in (key, key_cache))
    arguments = _arguments(key, value, key_cache, value_cache, slots, k_scale, v_scale)
    _write[vector_programs(len(key))](*arguments, *_TILE)


def _weight(weight: Tensor | None, offset: float, heads: Tensor) -> tuple[Tensor, bool, float]:
    """As in the unfused ops, an offset of 0 is added only to a weight of another dtype."""
    if weight is None:
        return unused(heads, heads.dtype), False, NO_OFFSET
    return weight, True, offset if offset or weight.dtype != heads.dtype else NO_OFFSET


def norm_rotary_cache(
    positions: Tensor, query: Tensor, key: Tensor, value: Tensor, cos_sin_cache: Tensor,
    key_cache: Tensor, value_cache: Tensor, slots: Tensor,
    q_weight: Tensor | None, k_weight: Tensor | None,
    k_scale: Tensor | None, v_scale: Tensor | None,
    eps: float, weight_offset: float, is_neox: bool,
) -> None:  # fmt: skip
    if len(key) == 0:
        return
    # Encoding each part of a key in that kernel would overflow the unified buffer.
    staged = key_cache.dtype != key.dtype or _is_latent(key_cache, value_cache)
    keys = key.new_empty(1, *key.shape) if staged else key_cache
    values = keys[..., :0] if staged else value_cache
    _norm_rotate_write[vector_programs(len(key))](
        *_arguments(key, value, keys, values, slots, None, None), *_heads(query), query.shape[1],
        *_weight(q_weight, weight_offset, query), *_weight(k_weight, weight_offset, key), eps,
        *as_words(positions, key), *matrix(cos_sin_cache), len(cos_sin_cache),
        cos_sin_cache.shape[1] // 2, is_neox, staged, *tile_for(key.shape[2]), _TILE.columns // 2,
    )  # fmt: skip
    if staged:
        write_kv_cache(keys[0], value, key_cache, value_cache, slots, k_scale, v_scale)
