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
