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

void launch(const RotaryArgs& args, Context& context);

}  // namespace llm_kernels
