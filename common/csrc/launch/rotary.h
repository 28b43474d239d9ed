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

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

template <class Rotary>
RotaryArgs rotary_args(const Rotary& c) {
  const bool batched = len(c.outer) == 2;
  const auto heads_of = [&](const Tensor& heads, int64_t count) -> Heads {
    if (heads.empty()) return {};
    const bool flat = heads.dim() == len(c.outer) + 1;
    return {heads.data(c.offset), batched ? heads.stride(0) : 0, heads.stride(batched),
            flat ? c.head_size : heads.stride(-2), count};
  };
  RotaryArgs args{};
  args.positions = c.positions.index_table();
  args.batch = batched ? c.outer.data[0] : 1;
  args.length = c.positions.size(-1);
  args.query = heads_of(c.query, c.heads);
  args.key = heads_of(c.key, c.key_heads);
  if (c.query.empty()) std::swap(args.query, args.key);  // kernels may count on a query head
  args.cache = c.cos_sin_cache.matrix();
  args.cache_rows = c.rows;
  args.pairs = c.rotated / 2;
  args.type = c.query.float_type();
  args.cache_type = c.cos_sin_cache.float_type();
  args.neox = c.is_neox;
  args.inverse = c.inverse;
  return args;
}

inline void bind(RotaryEmbeddingCall& c) {
  if (!c.cos_sin_cache.empty()) c.run(rotary_args(c));
}

inline void bind(MropeCall& c) {
  if (c.cos_sin_cache.empty()) return;
  MropeArgs args{rotary_args(c), c.positions.stride(0), int32_t(c.height_pairs),
                 int32_t(c.width_pairs), c.interleaved};
  args.positions.row_stride = len(c.outer) == 2 ? c.positions.stride(1) : 0;
  c.run(args);
}

}  // namespace llm_kernels::binding
#endif
