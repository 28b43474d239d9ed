// What portable/matrix_tile.h asks of its device, in CUDA.
#pragma once

#include "ptx/arithmetic.h"
#include "ptx/convert.h"
#include "ptx/mma.h"

namespace llm_kernels::device {

inline bool has_matrix_unit(const Context&) { return true; }

template <bool kBf16>
DEVICE void mma_sync(float* sums, const uint32_t (&left)[4], uint32_t right_low,
                     uint32_t right_high) {
  multiply_add<std::conditional_t<kBf16, Bf16, F16>>(*reinterpret_cast<float (*)[4]>(sums), left,
                                                     right_low, right_high);
}

using llm_kernels::and_or;

DEVICE uint32_t multiply_f16x2(uint32_t a, uint32_t b) { return multiply_pair<F16>(a, b); }

constexpr bool kWidensFp8 = true;

DEVICE uint32_t widen_fp8x2(uint32_t codes, bool high_half) {
  return widen_e4m3x2(codes, high_half);
}

}  // namespace llm_kernels::device

#include "vendor/mma_unit.h"

namespace llm_kernels::device {
using MatrixUnit = MmaUnit;
}
