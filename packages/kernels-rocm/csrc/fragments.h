// What the two MFMA kernels share. They name no AMD builtin, so the tests also run them on the SYCL
// CPU device, where device::mfma() is emulated.
//
// Of either operand, lane l holds row l % 16 at depths 4 * (l / 16) and the next three. Of the
// sums, it holds the right operand's row l % 16 against the left's rows 4 * (l / 16) and the next
// three. Weights go left and tokens right, so a lane's results lie side by side in one token's row.
#pragma once

#include "portable/lora_tuned.h"

namespace llm_kernels {

constexpr int kTileWaves = 4, kTileThreads = 64 * kTileWaves;
constexpr int kChunk = 32;  // the depth that a 16-byte load by each lane covers

DEVICE int fragment_row() { return lane() % 16; }
DEVICE int fragment_part() { return lane() / 16; }

// Multiplies a chunk, of which each lane gives depths 8 * fragment_part() and the next seven. That
// is not the instruction's order of depths, but it is the same for both operands.
template <class T>
DEVICE void multiply_chunk(float (&sums)[4], const Pack<T, 8>& weights, const Pack<T, 8>& tokens) {
  const auto half = [](const Pack<T, 8>& pack, int i) {
    return pack.words[2 * i] | uint64_t{pack.words[2 * i + 1]} << 32;
  };
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    device::mfma<std::is_same_v<T, Bf16>>(sums, half(weights, i), half(tokens, i));
  }
}

// The token of this lane in the tile's m-th fragment. Places past the tile repeat its last row.
DEVICE int32_t fragment_token(const Tile& tile, int m) {
  return tile.row(min(16 * m + fragment_row(), tile.size - 1));
}

// Up to half a fragment of tokens stay with the portable kernels. No AMD GPU has timed this bound.
template <class Args>
bool suits_mfma(const Args& args, const Context& context) {
  return device::has_mfma(context) && (args.rows.tokens > 8 || context.batch_invariant) &&
         args.type != Float::f32 && wide_operands(args);
}

}  // namespace llm_kernels
