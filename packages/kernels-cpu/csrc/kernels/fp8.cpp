// Threads take tiles, or whole rows or groups, which the second pass then finds in cache.
#include "kernels/fp8.h"

#include "dispatch.h"
#include "simd/simd.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

// Blocks narrower than this get a table of one factor per column, to keep vectors full.
constexpr int64_t kWideBlock = 32;

struct Format {
  float max, min_scale, min_normal;
  int32_t not_zero;  // the code that -0 would get but that means NaN, or -1
};

constexpr Format kE4m3fn = {max_of(Fp8::e4m3fn), min_scale_of(Fp8::e4m3fn), 0x1p-6f, -1};
constexpr Format kE4m3fnuz = {max_of(Fp8::e4m3fnuz), min_scale_of(Fp8::e4m3fnuz), 0x1p-7f, 0x80};

Format format_of(const Fp8Tensors& args) {
  return args.format == Fp8::e4m3fn ? kE4m3fn : kE4m3fnuz;
}

// Adding 2^20 times a value's leading power of two makes the processor round it to three fraction
// bits, and leaves the count of those steps, 0 to 16, in the low bits of the sum.
[[gnu::always_inline]] inline U8 encode(F32 v, const Format& format) {
  const F32 capped = min(v, splat(format.max)), min_normal = splat(format.min_normal);
  const F32 magnitude = min(abs(capped), splat(format.max));
  const U32 power = U32(max(magnitude, min_normal)) & 0x7f800000;
  const U32 steps = U32(magnitude + F32(power + (20 << 23))) & 31;
  const U32 code = (steps + ((power - U32(min_normal)) >> 20)) | (U32(capped) >> 31 << 7);
  return to_u8(code & ~U32(I32(code) == format.not_zero));
}

// Quantises part of a row. scaled(v, i, count) scales the vector at its i-th element.
template <class Scaled>
void quantise(const Fp8Tensors& args, int64_t row, int64_t column, int64_t size, Scaled scaled) {
  with_type(args.type, [&](auto element) {
    const auto* input = row_of<decltype(element)>(args.input, row) + column;
    uint8_t* out = row_of<uint8_t>(args.out, row) + column;
    for_lanes(size, [=, format = format_of(args)](int64_t i, auto count) {
      store_bits(out + i, encode(scaled(load(input + i, count), i, count), format), count);
    });
  });
}

// 1 / scale as lift * factor, where the lift is 1 unless that reciprocal is out of range.
struct Reciprocal {
  float lift, factor;
};

Reciprocal reciprocal_of(float scale) {
  const float size = __builtin_fabsf(1.0f / scale);
  if (size >= kMinNormal && size < kInfinity) return {1.0f, 1.0f / scale};
  const float lift = size > 1.0f ? kScaleLift : 1.0f / kScaleLift;
  return {lift, 1.0f / (scale * lift)};
}

F32 times(F32 v, F32 lift, F32 factor) {
  return (v == 0.0f) & (lift != 1.0f) ? v : v * lift * factor;
}

float amax_of(const Fp8Tensors& args, const Tile& tile) {
  constexpr int kChains = 4;  // hides the latency of max
  F32 amax[kChains] = {};
  with_type(args.type, [&](auto element) {
    for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
      const auto* input = row_of<decltype(element)>(args.input, row) + tile.first_column;
      int64_t left = tile.columns;
      for (; left >= kChains * kLanes; left -= kChains * kLanes, input += kChains * kLanes) {
        for (int j = 0; j < kChains; ++j) amax[j] = max(abs(load(input + j * kLanes)), amax[j]);
      }
      for_lanes(left, [&](int64_t i, auto count) {
        amax[0] = max(abs(load(input + i, count)), amax[0]);
      });
    }
  });
  return largest_of(max(max(amax[0], amax[1]), max(amax[2], amax[3])));
}

// Calls body(column, size, scale) for the part of each block that lies in one row of a tile.
template <class Body>
void for_blocks(const Fp8StaticArgs& args, const Tile& tile, int64_t row, Body body) {
  const float* scales = args.scale + row / args.block_rows * args.scale_row_stride;
  const int64_t end = tile.first_column + tile.columns;
  int64_t column = tile.first_column;
  for (int64_t block = column / args.block_columns; column < end; ++block) {
    const int64_t next = min((block + 1) * args.block_columns, end);
    body(column, next - column, scales[block * args.scale_column_stride]);
    column = next;
  }
}

void quantise_wide_blocks(const Fp8StaticArgs& args, const Tile& tile) {
  for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
    for_blocks(args, tile, row, [&](int64_t column, int64_t size, float scale) {
      quantise_over(args, row, column, size, scale);
    });
  }
}

void quantise_narrow_blocks(const Fp8StaticArgs& args, const Tile& tile) {
  float lifts[kTileColumns + kWideBlock], factors[kTileColumns + kWideBlock];
  for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
    if (row == tile.first_row || row % args.block_rows == 0) {
      for_blocks(args, tile, row, [&](int64_t column, int64_t size, float scale) {
        const Reciprocal by = reciprocal_of(scale);
        const int64_t first = column - tile.first_column;
        for (int64_t i = first; i < first + size; i += kLanes) {
          store(lifts + i, splat(by.lift));
          store(factors + i, splat(by.factor));
        }
      });
    }
    quantise(args, row, tile.first_column, tile.columns, [&](F32 v, int64_t i, auto count) {
      return times(v, load(lifts + i, count), load(factors + i, count));
    });
  }
}

// Of a normal number: any fraction bit carries into the exponent.
float next_power_of_two(float value) { return F32((U32(splat(value)) + 0x7fffff) & 0x7f800000)[0]; }

// A maximum is the same in any order, so threads may race to raise it.
void raise_to(float& shared, float value) {
  float seen = 0.0f;
  while (value > seen && !__atomic_compare_exchange(&shared, &seen, &value, true, __ATOMIC_RELAXED,
                                                    __ATOMIC_RELAXED)) {
  }
}

}  // namespace

void quantise_over(const Fp8Tensors& args, int64_t row, int64_t column, int64_t size, float scale) {
  const Reciprocal by = reciprocal_of(scale);
  if (by.lift == 1.0f) {
    return quantise(args, row, column, size, [=](F32 v, int64_t, int) { return v * by.factor; });
  }
  quantise(args, row, column, size,
           [=](F32 v, int64_t, int) { return times(v, splat(by.lift), splat(by.factor)); });
}

template <>
void run(const Fp8StaticArgs& args, Context&) {
  const auto body = args.block_columns < kWideBlock ? quantise_narrow_blocks : quantise_wide_blocks;
  parallel_tiles(args.rows, args.columns, 1, [&](const Tile& tile) { body(args, tile); });
}

template <>
void run(const Fp8BlocksArgs& args, Context& context) {
  run<Fp8StaticArgs>(args, context);
}

template <>
void run(const Fp8PerTensorArgs& args, Context&) {
  float amax = 0.0f;
  parallel_tiles(args.rows, args.columns, 1,
                 [&](const Tile& tile) { raise_to(amax, amax_of(args, tile)); });
  const float scale = amax / format_of(args).max;
  *args.scale = scale;
  parallel_tiles(args.rows, args.columns, 1, [&](const Tile& tile) {
    for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
      quantise_over(args, row, tile.first_column, tile.columns, scale);
    }
  });
}

void quantise_token(const Fp8PerTokenArgs& args, int64_t row) {
  const Format format = format_of(args);
  const float bound = args.scale_ub ? *args.scale_ub : kInfinity;
  const float amax = amax_of(args, {row, row + 1, 0, args.columns});
  const float wanted = (bound < amax ? bound : amax) / format.max;
  const float scale = wanted > format.min_scale ? wanted : format.min_scale;
  args.scale.data[row * args.scale.stride] = scale;
  quantise(args, row, 0, args.columns, [=](F32 v, int64_t, int) { return v / scale; });
}

template <>
void run(const Fp8PerTokenArgs& args, Context&) {
  parallel_for(args.rows, args.columns, [&](int64_t row) { quantise_token(args, row); });
}

void quantise_groups(const Fp8PerGroupArgs& args, const Tile& tile) {
  for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
    for (int64_t group = tile.first_column; group < tile.first_column + tile.columns; ++group) {
      const int64_t first = group * args.group_size;
      const int64_t size = min(args.group_size, args.columns - first);
      const float amax = amax_of(args, {row, row + 1, first, size});
      const float exact = (amax > args.eps ? amax : args.eps) / format_of(args).max;
      const float scale = args.power_of_two ? next_power_of_two(exact) : exact;
      args.scales[row * args.scale_row_stride + group * args.scale_column_stride] = scale;
      quantise_over(args, row, first, size, scale);
    }
  }
}

template <>
void run(const Fp8PerGroupArgs& args, Context&) {
  parallel_tiles(args.rows, args.columns / args.group_size, args.group_size,
                 [&](const Tile& tile) { quantise_groups(args, tile); });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(Fp8StaticArgs)
LLM_KERNELS_LAUNCH(Fp8BlocksArgs)
LLM_KERNELS_LAUNCH(Fp8PerTensorArgs)
LLM_KERNELS_LAUNCH(Fp8PerTokenArgs)
LLM_KERNELS_LAUNCH(Fp8PerGroupArgs)
