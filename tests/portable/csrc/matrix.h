// Each vendor's matrix instruction for D = A * B + C, emulated from its documented register layout.
// The units that the vendors' packages use then run on top of them.
#pragma once

#include "kernels-xpu/csrc/matrix_support.h"

namespace llm_kernels::device {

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

// DPAS of 8 x 16 x 16: A[i][k] is element i of lane k, B[k][j] is element k of lane j, and C[i][j]
// is element i of lane j.
template <bool kBf16>
DEVICE void dpas(float* c, const uint16_t (&a)[8], const uint32_t (&b)[8]) {
  float a_wide[8], b_wide[16];
#pragma unroll
  for (int i = 0; i < 8; ++i) a_wide[i] = element<kBf16>(a[i], 0);
#pragma unroll
  for (int k = 0; k < 16; ++k) b_wide[k] = element<kBf16>(b[k / 2], k % 2);
#pragma unroll 1
  for (int k = 0; k < 16; ++k) {
#pragma unroll
    for (int i = 0; i < 8; ++i) c[i] += sycl::group_broadcast(lanes(), a_wide[i], k) * b_wide[k];
  }
}

DEVICE uint32_t swap_halves(uint32_t value) { return shuffle_xor(value, 16); }

// V_WMMA_F32_16X16X16 in waves of 32.
//   RDNA 3: A[i][k] is element k of lanes i and i + 16, and B[k][j] of lanes j and j + 16.
//           C[i][j] is element i / 2 of lane j + 16 * (i % 2).
//   RDNA 4: A[i][k] is element k % 8 of lane i + 16 * (k / 8), and B[k][j] likewise.
//           C[i][j] is element i % 8 of lane j + 16 * (i / 8).
// On RDNA 3 each lane here reads A and B from different halves, so copies that differ would show.
template <bool kBf16, int kWords>
DEVICE void wmma(float (&c)[8], const uint32_t (&a)[kWords], const uint32_t (&b)[kWords]) {
  const int lane = lanes().get_local_linear_id(), j = lane % 16, half = lane / 16;
#pragma unroll 1
  for (int pair = 0; pair < 8; ++pair) {
    const int a_half = kWords == 8 ? half : pair / 4, b_half = kWords == 8 ? 1 - half : pair / 4;
    const uint32_t b_j = shuffle(b[pair % kWords], j + 16 * b_half);
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int i = kWords == 8 ? 2 * n + half : 8 * half + n;
      const uint32_t a_i = shuffle(a[pair % kWords], i + 16 * a_half);
#pragma unroll
      for (int k = 0; k < 2; ++k) c[n] += element<kBf16>(a_i, k) * element<kBf16>(b_j, k);
    }
  }
}

// mma.sync.m16n8k16: A[i][k] is in word i / 8 + 2 * (k / 8) of lane 4 * (i % 8) + k % 8 / 2,
// B[k][j] in word k / 8 of lane 4 * j + k % 8 / 2, and C[i][j] is element 2 * (i / 8) + j % 2 of
// lane 4 * (i % 8) + j / 2.
template <bool kBf16>
DEVICE void mma_sync(float* c, const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
  const int lane = lanes().get_local_linear_id();
#pragma unroll 1
  for (int pair = 0; pair < 8; ++pair) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int j = lane % 4 * 2 + n % 2;
      const uint32_t a_i = shuffle(a[n / 2 + pair / 4 * 2], lane / 4 * 4 + pair % 4);
      const uint32_t b_j = shuffle(pair < 4 ? b_low : b_high, 4 * j + pair % 4);
#pragma unroll
      for (int k = 0; k < 2; ++k) c[n] += element<kBf16>(a_i, k) * element<kBf16>(b_j, k);
    }
  }
}

}  // namespace llm_kernels::device

#include "vendor/mfma_unit.h"
#include "vendor/mma_unit.h"
#include "vendor/wmma_unit.h"
#include "vendor/xmx_unit.h"

namespace llm_kernels::device {

namespace units {  // by the names that `nox -s test-portable` takes
using xmx = XmxUnit;
using wmma3 = WmmaUnit<3>;
using wmma4 = WmmaUnit<4>;
using mma = MmaUnit;
using mfma = MfmaUnit;
}  // namespace units

using MatrixUnit = units::LLM_KERNELS_MATRIX_UNIT;

}  // namespace llm_kernels::device
