// Threads take tiles of the output. A tile unpacks each group's zeros and scales once.
#include "launch/awq.h"

#include "dispatch.h"
#include "simd/simd.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

static_assert(8 % kLanes == 0 && kTileColumns % 8 == 0, "no vector or tile may straddle a word");

// A nibble is masked where it lies and scaled down as a float, since SSE2 cannot shift each lane by
// its own count. Halving the word first keeps the top nibble clear of the sign bit.
struct Unpacking {
  int32_t mask[8], halved_mask[8];
  float factor[8];
};

constexpr Unpacking kUnpacking = [] {
  Unpacking table = {};
  for (int j = 0; j < 8; ++j) {
    const bool top = awq_nibble(j) == 7;
    const int shift = 4 * awq_nibble(j) - top;
    (top ? table.halved_mask : table.mask)[j] = 15 << shift;
    table.factor[j] = 1.0f / static_cast<float>(1 << shift);
  }
  return table;
}();

// Calls body(column, values) for each vector of the first `columns` values packed in `words`.
template <class Body>
void unpack(const uint32_t* words, int64_t columns, Body body) {
  for (int64_t column = 0; column < columns; column += 8) {
    const U32 word = U32{} + words[column / 8];
    for (int j = 0; j < 8; j += kLanes) {
      const U32 masked = (word & load_bits<U32>(kUnpacking.mask + j)) |
                         (word >> 1 & load_bits<U32>(kUnpacking.halved_mask + j));
      body(column + j, to_float(I32(masked)) * load(kUnpacking.factor + j));
    }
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
             [&](int64_t i, F32 zero) { store(zeros + i, zero); });
    }
    T* out = row_of<T>(args.out, row) + tile.first_column;
    unpack(row_of<uint32_t>(args.qweight, row) + first_word, tile.columns, [&](int64_t i, F32 q) {
      // Adding +0 keeps a zero positive under a negative scale.
      store(out + i, multiply_add(q - load(zeros + i), load(scales + i), F32{}));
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
