// mma.sync: a warp's matrix product, from sm_80 on.
#pragma once

#include "portable/pack.h"

namespace llm_kernels {

// In a fragment, lane l holds parts of row (or, for the right operand, column) l / 4.
DEVICE int fragment_row() { return lane() / 4; }
DEVICE int fragment_part() { return lane() % 4; }

// ldmatrix: four matrices of 8 x 8 16-bit elements from shared memory, a word of each for a lane.
// Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
DEVICE void load_matrices(uint32_t (&words)[4], const void* row) {
  const uint32_t address = __cvta_generic_to_shared(row);
#define LLM_KERNELS_LDMATRIX(modifier)                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])               \
               : "r"(address)                                                                 \
               : "memory")
  if constexpr (kTransposed) {
    LLM_KERNELS_LDMATRIX(".trans");
  } else {
    LLM_KERNELS_LDMATRIX("");
  }
#undef LLM_KERNELS_LDMATRIX
}

// stmatrix, the reverse of that. From sm_90 on. All lanes agree on `wanted`, which costs no branch.
template <bool kTransposed = false>
DEVICE void store_matrices(void* row, const uint32_t (&words)[4], bool wanted = true) {
  const uint32_t address = __cvta_generic_to_shared(row);
#define LLM_KERNELS_STMATRIX(modifier)                                                           \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p stmatrix.sync.aligned.m8n8.x4" modifier \
               ".shared.b16 [%0], {%1, %2, %3, %4}; }" ::"r"(address),                           \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(int(wanted))      \
               : "memory")
  if constexpr (kTransposed) {
    LLM_KERNELS_STMATRIX(".trans");
  } else {
    LLM_KERNELS_STMATRIX("");
  }
#undef LLM_KERNELS_STMATRIX
}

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

}  // namespace llm_kernels
