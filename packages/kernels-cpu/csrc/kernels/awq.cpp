// Threads take tiles of the output. A tile unpacks each group's zeros and scales once.
#include "launch/awq.h"

#include "dispatch.h"
#include "simd/simd.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

static_assert(kTileColumns % 8 == 0, "no tile may straddle a word");

// The columns of one step: a word, or the two words that fill a vector of 16.
constexpr int kStep = max(kLanes, 8);

// A nibble is masked where it lies and scaled down as a float, since SSE2 cannot shift each lane by
// its own count. Halving the word first keeps the top nibble clear of the sign bit.
struct Unpacking {
  int32_t mask[kStep], halved_mask[kStep];
  float factor[kStep];
};

constexpr Unpacking kUnpacking = [] {
  Unpacking table = {};
  for (int j = 0; j < kStep; ++j) {
    const bool top = awq_nibble(j % 8) == 7;
    const int shift = 4 * awq_nibble(j % 8) - top;
    (top ? table.halved_mask : table.mask)[j] = 15 << shift;
    table.factor[j] = 1.0f / static_cast<float>(1 << shift);
  }
  return table;
}();

// Calls body(column, values, count) for each vector of the first `columns` values in `words`.
template <class Body>
void unpack(const uint32_t* words, int64_t columns, Body body) {
  const auto step = [&](int64_t column, auto count) {
    const uint32_t first = words[column / 8], last = words[column / 8 + (count > 8)];
    const U32 word = lane_numbers() < 8 ? U32{} + first : U32{} + last;
    for (int j = 0; j < kStep; j += kLanes) {
      const U32 masked = (word & load_bits<U32>(kUnpacking.mask + j)) |
                         (word >> 1 & load_bits<U32>(kUnpacking.halved_mask + j));
      body(column + j, to_float(I32(masked)) * load(kUnpacking.factor + j), count);
    }
  };
  int64_t column = 0;
  for (; column + kStep <= columns; column += kStep) step(column, All{});
  if constexpr (kStep > 8) {
    if (column < columns) step(column, 8);
  }
}

template <class T>
void dequantise(const AwqArgs& args, const Tile& tile) {
  float zeros[kTileColumns], scales[kTileColumns];
  const int64_t first_word = tile.first_column / 8;
  for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
    if (row == tile.first_row || row % args.group_size == 0) {
      const int64_t group = row / args.group_size;
      widen(scales, args.scales, args.type, group, tile.first_column, tile.columns);
      unpack(row_of<uint32_t>(args.zeros, group) + first_word, tile.columns,
             [&](int64_t i, F32 zero, int) { store(zeros + i, zero); });
    }
    T* out = row_of<T>(args.out, row) + tile.first_column;
    unpack(row_of<uint32_t>(args.qweight, row) + first_word, tile.columns,
           [&](int64_t i, F32 q, auto count) {
             // Adding +0 keeps a zero positive under a negative scale.
             store(out + i, multiply_add(q - load(zeros + i), load(scales + i), F32{}), count);
           });
  }
}

}  // namespace

template <>
void run(const AwqArgs& args, Context&) {
  with_type(args.type, [&](auto element) {
    parallel_tiles(args.rows, 8 * args.words, 1,
                   [&](const Tile& tile) { dequantise<decltype(element)>(args, tile); });
  });
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA

LLM_KERNELS_LAUNCH(AwqArgs)
