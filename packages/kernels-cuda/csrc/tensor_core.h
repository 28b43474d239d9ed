// What the tensor-core LoRA kernels share.
#pragma once

#include "portable/lora_slices.h"

namespace llm_kernels {

// In a fragment, lane l holds parts of row (or, for the right operand, column) l / 4.
DEVICE int fragment_row() { return lane() / 4; }
DEVICE int fragment_part() { return lane() % 4; }

// sums[16 x 8] += left[16 x 16] * right[16 x 8]. A lane's sums are columns 2 * fragment_part() and
// the next, of its row and then of the row 8 below.
template <class T>
DEVICE void multiply_add(float (&sums)[4], const uint32_t (&left)[4], uint32_t right_low,
                         uint32_t right_high) {
#define LLM_KERNELS_MMA(type)                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high))
  if constexpr (std::is_same_v<T, F16>) {
    LLM_KERNELS_MMA("f16");
  } else {
    LLM_KERNELS_MMA("bf16");
  }
#undef LLM_KERNELS_MMA
}

// Eight elements that are read once: they bypass L1, and bring their whole line into L2.
template <class T>
DEVICE Pack<T, 8> load_once(const T* from) {
  Pack<T, 8> pack;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3])
               : "l"(__cvta_generic_to_global(from))
               : "memory");
  return pack;
}

// The tile kernels find a row with one 32-bit multiplication.
template <class T>
DEVICE T* nth_row(T* first, int32_t row, int64_t stride) {
  const uint32_t bytes = uint32_t(stride) * sizeof(T);
  return (T*)((const char*)first + uint64_t{uint32_t(row)} * bytes);
}

inline bool short_strides(const LoraTensors& tensors) {
  return all_slices(tensors, [](const LoraSlice& slice) {
    return (slice.full.stride | slice.low_rank.stride | slice.row_stride | slice.width) < 1 << 24;
  });
}

template <class Visit>
void with_half_type(Float type, Visit&& visit) {
  type == Float::f16 ? visit(F16{}) : visit(Bf16{});
}

}  // namespace llm_kernels
