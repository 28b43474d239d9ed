// The XPU package's device, plus what lets the ROCm package's kernels run on it.
#pragma once

#include "kernels-xpu/csrc/device.h"

namespace llm_kernels::device {

inline bool has_mfma(const Context&) { return kWarp == 64; }

// V_MFMA_F32_16X16X16_F16 and _BF16, as AMD lays out D = A * B + C over a wave:
//   A[i][k] is element k % 4 of lane i + 16 * (k / 4),
//   B[k][j] is element k % 4 of lane j + 16 * (k / 4),
//   C[i][j] and D[i][j] are element i % 4 of lane j + 16 * (i / 4).
template <bool kBf16>
DEVICE void mfma(float (&c)[4], uint64_t a, uint64_t b) {
  const auto element = [](uint64_t operand, int row, int k) {
    const uint64_t from = sycl::select_from_group(lanes(), operand, row + 16 * (k / 4));
    const uint16_t bits = from >> 16 * (k % 4);
    return kBf16 ? float_of(uint32_t{bits} << 16) : widen_f16(bits);
  };
  const int lane = lanes().get_local_linear_id(), j = lane % 16, first_i = lane / 16 * 4;
#pragma unroll 1
  for (int k = 0; k < 16; ++k) {
    const float b_kj = element(b, j, k);
#pragma unroll
    for (int i = 0; i < 4; ++i) c[i] += element(a, first_i + i, k) * b_kj;
  }
}

}  // namespace llm_kernels::device
