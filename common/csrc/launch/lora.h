#pragma once

#include "launch/types.h"

namespace llm_kernels {

constexpr int kMaxRank = 512;

// Weight tensors that one launch serves side by side. The binding splits a longer list.
constexpr int kMaxSlices = 3;

// Which adapter each row uses. An index outside [0, adapters) means none. All counts fit int32.
struct LoraRows {
  int64_t tokens;
  int64_t adapters;  // may be 0
  Indices indices;   // one per segment if `segmented`, else one per token
  // Segments start at row 0. A negative length counts as 0, a length past the last row is cut, and
  // rows past the last segment have no adapter.
  Indices seq_lens;
  int64_t segments;  // may be 0
  bool segmented;
};

// One weight tensor with the low-rank tensor that it writes or reads.
struct LoraSlice {
  const void* weights;  // shrink: [adapters, rank, width]; expand: [adapters, width, rank]
  int64_t adapter_stride, row_stride;
  Matrix low_rank;  // [tokens, rank] of `low_rank_type`
  Matrix full;      // [tokens, width] of `type`: shrink's input, or expand's columns of the output
  int64_t width;    // may be 0 in a shrink
  int32_t rank;
};

struct LoraTensors {
  LoraRows rows;
  LoraSlice slices[kMaxSlices];
  int32_t slice_count;
  Float type, low_rank_type;  // the latter is `type` or f32
};

// low_rank = scale * full @ weights.T, and zeros in a row with no adapter. All slices share `full`.
struct ShrinkArgs : LoraTensors {
  float scale;
};

// full (+)= low_rank @ weights.T, leaving a row with no adapter alone.
struct ExpandArgs : LoraTensors {
  bool accumulate;
};

// A shrink into fp32 scratch memory, then an expand out of it.
struct AddLoraArgs {
  ShrinkArgs shrink;
  ExpandArgs expand;
};

void launch(const ShrinkArgs& args, Context& context);
void launch(const ExpandArgs& args, Context& context);
void launch(const AddLoraArgs& args, Context& context);

}  // namespace llm_kernels

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

template <class Lora>
LoraRows lora_rows(const Lora& c, const Tensor& seq_lens) {
  return {c.tokens,           c.adapters,       c.indices.indices(),
          seq_lens.indices(), seq_lens.numel(), bool(seq_lens)};
}

inline LoraSlice shrink_slice(const Tensor& a, Matrix low_rank, Matrix full) {
  return {a.data(), a.stride(0), a.stride(-2), low_rank, full, a.size(-1), int32_t(a.size(-2))};
}

inline LoraSlice expand_slice(const Tensor& b, Matrix low_rank, Matrix full) {
  return {b.data(), b.stride(0), b.stride(-2), low_rank, full, b.size(-2), int32_t(b.size(-1))};
}

template <class Shrink>
void run_shrink(Shrink& c, const Tensor& seq_lens) {
  const LoraSlice slice = shrink_slice(c.weights, c.out.matrix(), c.input.matrix());
  c.run(ShrinkArgs{{lora_rows(c, seq_lens), {slice}, 1, c.weights.float_type(), c.out.float_type()},
                   float(c.scale)});
}

template <class Expand>
void run_expand(Expand& c, const Tensor& seq_lens) {
  if (c.width == 0) return;
  const LoraSlice slice = expand_slice(c.weights, c.input.matrix(), c.out.matrix(c.offset));
  c.run(
      ExpandArgs{{lora_rows(c, seq_lens), {slice}, 1, c.weights.float_type(), c.input.float_type()},
                 c.accumulate});
}

inline void bind(BgmvShrinkCall& c) { run_shrink(c, kNone); }
inline void bind(SgmvShrinkCall& c) { run_shrink(c, c.seq_lens); }
inline void bind(BgmvExpandCall& c) { run_expand(c, kNone); }
inline void bind(SgmvExpandCall& c) { run_expand(c, c.seq_lens); }

inline void bind(AddLoraCall& c) {
  if (c.width == 0) return;
  // One allocation holds every pair's low-rank rows, padded so that kernels can take their widest
  // loads.
  const auto padded_rank = [&](int64_t pair) { return (c.a[pair].size(-2) + 7) / 8 * 8; };
  int64_t total_rank = 0;
  for (int64_t pair = 0; pair < len(c.a); ++pair) total_rank += padded_rank(pair);
  auto* scratch = static_cast<float*>(c.scratch(c.tokens * total_rank * sizeof(float)));

  const LoraTensors no_slices{lora_rows(c, c.seq_lens), {}, 0, c.input.float_type(), Float::f32};
  for (int64_t pair = 0, column = c.offset; pair < len(c.a);) {
    AddLoraArgs args{{no_slices, float(c.scale)}, {no_slices, true}};
    int32_t count = 0;
    for (; pair < len(c.a) && count < kMaxSlices; ++pair) {
      if (c.b[pair].size(-2) == 0) continue;
      const Matrix low_rank{scratch, padded_rank(pair)};
      args.shrink.slices[count] = shrink_slice(c.a[pair], low_rank, c.input.matrix());
      args.expand.slices[count++] = expand_slice(c.b[pair], low_rank, c.out.matrix(column));
      scratch += c.tokens * low_rank.stride;
      column += c.b[pair].size(-2);
    }
    args.shrink.slice_count = args.expand.slice_count = count;
    if (count > 0) c.run(args);
  }
}

}  // namespace llm_kernels::binding
#endif
