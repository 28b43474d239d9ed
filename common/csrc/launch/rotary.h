#pragma once

#include "launch/types.h"

namespace llm_kernels {

// [batch, length, count] heads. `data` points at the first rotated channel of the first head.
struct Heads {
  void* data;
  int64_t batch_stride, token_stride, head_stride;
  int64_t count;  // 0 for a key that was left out
};

struct RotaryArgs {
  IndexTable positions;  // [batch, length]; 1-D positions are one batch
  int64_t batch, length;
  Heads query, key;
  Matrix cache;  // [cache_rows, 2 * pairs]: cosines, then sines
  int64_t cache_rows, pairs;
  Float type, cache_type;
  bool neox, inverse;
};

// M-RoPE: a token has three positions, of time, height and width, and each pair takes its angle
// from one of them. A token is left as it is unless all three lie in the cache.
struct MropeArgs : RotaryArgs {
  int64_t axis_stride;                // from one of a token's positions to the next
  int32_t height_pairs, width_pairs;  // the others are those of time
  bool interleaved;
};

// Which of the three positions a pair takes.
static constexpr int axis_of(const MropeArgs& args, int32_t pair) {
  if (args.interleaved) {
    const int axis = pair % 3;
    return pair / 3 < (axis == 1 ? args.height_pairs : args.width_pairs) ? axis : 0;
  }
  const int32_t first_of_width = int32_t(args.pairs) - args.width_pairs;
  return (pair >= first_of_width - args.height_pairs) + (pair >= first_of_width);
}

void launch(const MropeArgs& args, Context& context);
void launch(const RotaryArgs& args, Context& context);

}  // namespace llm_kernels
