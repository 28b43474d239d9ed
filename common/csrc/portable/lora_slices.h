// Weight tensors side by side in one launch.
#pragma once

#include "launch/lora.h"
#include "portable/kernel.h"  // for outside backends, which include only this header
#include "portable/pack.h"

namespace llm_kernels {

// Numbers the pieces of all slices in a row.
class Pieces {
 public:
  struct Piece {
    LoraSlice slice;
    int32_t index;  // within the slice
  };

  template <class Count>
  Pieces(const LoraTensors& tensors, Count count_of) {
    for (int i = 0; i < kMaxSlices; ++i) {
      if (i < tensors.slice_count) total_ += count_of(tensors.slices[i]);
      ends_[i] = int32_t(total_);
    }
  }

  constexpr int64_t total() const { return total_; }

  DEVICE Piece find(const LoraTensors& tensors, int32_t piece) const {
    int slice = 0, first = 0;
#pragma unroll
    for (int i = 1; i < kMaxSlices; ++i) {
      if (piece >= ends_[i - 1]) slice = i, first = ends_[i - 1];
    }
    return {device::pick(tensors.slices, slice), piece - first};
  }

 private:
  int64_t total_ = 0;
  int32_t ends_[kMaxSlices];
};

template <class Test>
bool all_slices(const LoraTensors& tensors, Test test) {
  for (int i = 0; i < tensors.slice_count; ++i) {
    if (!test(tensors.slices[i])) return false;
  }
  return true;
}

inline int32_t top_rank(const LoraTensors& tensors) {
  int32_t rank = 0;
  for (int i = 0; i < tensors.slice_count; ++i) rank = max(rank, tensors.slices[i].rank);
  return rank;
}

// Whether 16-byte accesses can walk along the rows of a shrink's operands.
inline bool wide_operands(const ShrinkArgs& args) {
  return all_slices(args, [&](const LoraSlice& slice) {
    return wide_rows(args.type, slice.full, slice.width) &&
           aligned(16, size_of(args.type), slice.weights, slice.adapter_stride, slice.row_stride);
  });
}

// The same for an expand's.
inline bool wide_operands(const ExpandArgs& args) {
  return all_slices(args, [&](const LoraSlice& slice) {
    return wide_rows(args.low_rank_type, slice.low_rank) &&
           aligned(16, size_of(args.type), slice.weights, slice.adapter_stride, slice.row_stride,
                   slice.rank);
  });
}

template <class T>
DEVICE const T* weight_row(const LoraSlice& slice, int32_t adapter, int64_t row) {
  return static_cast<const T*>(slice.weights) + adapter * slice.adapter_stride +
         row * slice.row_stride;
}

DEVICE char* low_rank_at(const LoraSlice& slice, Float type, int64_t row, int column) {
  return static_cast<char*>(slice.low_rank.data) +
         (row * slice.low_rank.stride + column) * size_of(type);
}

template <class T>
DEVICE void store_low_rank(char* to, Float type, float value) {
  if (type == Float::f32) {
    *reinterpret_cast<float*>(to) = value;
  } else {
    store_float(reinterpret_cast<T*>(to), value);
  }
}

// The kernels that run anywhere. They take prepared() rows.
void launch_portable(const ShrinkArgs& args, Pairing pairing, Context& context);
void launch_portable(const ExpandArgs& args, Pairing pairing, Context& context);

// The native tier's steps. They are the portable kernels, unless a backend defines them.
void launch_best(const ShrinkArgs& args, Pairing pairing, Context& context);
void launch_best(const ExpandArgs& args, Pairing pairing, Context& context);

}  // namespace llm_kernels
