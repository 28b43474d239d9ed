// The part of matrix.h that the SYCL CPU device has too.
#pragma once

#include "portable/block.h"

namespace llm_kernels::device {

inline bool has_matrix_unit(const Context& context) { return traits(context).matrix_unit; }

DEVICE uint32_t multiply_f16x2(uint32_t a, uint32_t b) {
  return sycl::bit_cast<uint32_t>(sycl::bit_cast<sycl::half2>(a) * sycl::bit_cast<sycl::half2>(b));
}

constexpr bool kWidensFp8 = false;
uint32_t widen_fp8x2(uint32_t codes, bool high_half);

}  // namespace llm_kernels::device
