// The XPU package's device, plus what lets the ROCm package's kernels run on it.
#pragma once

#include "kernels-xpu/csrc/device.h"

#define LLM_KERNELS_MISS_IF_MISALIGNED  // see portable/pack.h

namespace llm_kernels::device {

inline bool has_mfma(const Context&) { return kWarp == 64; }

// The k-th 16-bit float of an operand, in integers and one product: the CPU device would convert
// halves one lane at a time.
template <bool kBf16, class Operand>
DEVICE float element(Operand operand, int k) {
  const uint32_t bits = operand >> 16 * k & 0xFFFF, size = (bits & 0x7FFF) << 13;
  const uint32_t wide = size >= 0x1F << 23 ? size | 0xFF << 23 : bits_of(float_of(size) * 0x1p112f);
  return float_of(kBf16 ? bits << 16 : wide | (bits & 0x8000) << 16);
}

// V_MFMA_F32_16X16X16_F16 and _BF16, as AMD lays out D = A * B + C over a wave:
//   A[i][k] is element k % 4 of lane i + 16 * (k / 4),
//   B[k][j] is element k % 4 of lane j + 16 * (k / 4),
//   C[i][j] and D[i][j] are element i % 4 of lane j + 16 * (i / 4).
template <bool kBf16>
DEVICE void mfma(float (&c)[4], uint64_t a, uint64_t b) {
  const int lane = lanes().get_local_linear_id(), j = lane % 16, first_i = lane / 16 * 4;
#pragma unroll 1
  for (int first_k = 0; first_k < 16; first_k += 4) {
    const uint64_t b_j = sycl::select_from_group(lanes(), b, j + 16 * (first_k / 4));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint64_t a_i = sycl::select_from_group(lanes(), a, first_i + i + 16 * (first_k / 4));
#pragma unroll
      for (int k = 0; k < 4; ++k) c[i] += element<kBf16>(a_i, k) * element<kBf16>(b_j, k);
    }
  }
}

}  // namespace llm_kernels::device
