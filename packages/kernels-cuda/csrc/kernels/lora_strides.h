// The tile kernels find a row with one 32-bit multiplication, so they need short strides.
#pragma once

#include "portable/lora_slices.h"

namespace llm_kernels {

template <class T>
DEVICE T* nth_row(T* first, int32_t row, int64_t stride) {
  const uint32_t bytes = uint32_t(stride) * sizeof(T);
  return (T*)((const char*)first + uint64_t{uint32_t(row)} * bytes);
}

inline bool short_strides(const LoraTensors& tensors) {
  return all_slices(tensors, [](const LoraSlice& slice) {
    return (slice.full.stride | slice.low_rank.stride | slice.row_stride | slice.width) < 1 << 29;
  });
}

}  // namespace llm_kernels
