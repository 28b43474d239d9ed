// What portable/matrix_tile.h asks of its device, in HIP.
#pragma once

#include "device.h"

namespace llm_kernels::device {

inline bool has_matrix_unit(const Context& context) { return traits(context).matrix_unit; }

// sums += left * right' for 16 x 16 matrices of bf16 or else f16, on CDNA.
template <bool kBf16>
DEVICE void mfma(float (&sums)[4], [[maybe_unused]] uint64_t left,
                 [[maybe_unused]] uint64_t right) {
  auto result = __builtin_bit_cast(Vector<float, 4>, sums);
  if constexpr (!kTarget.has_mfma()) {
    __builtin_trap();
  } else if constexpr (kBf16) {
    using Operand = Vector<short, 4>;
    result = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
        __builtin_bit_cast(Operand, left), __builtin_bit_cast(Operand, right), result, 0, 0, 0);
  } else {
    using Operand = Vector<_Float16, 4>;
    result = __builtin_amdgcn_mfma_f32_16x16x16f16(
        __builtin_bit_cast(Operand, left), __builtin_bit_cast(Operand, right), result, 0, 0, 0);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = result[i];
}

// The same on RDNA. A lane gives eight words of each on RDNA 3, and four
// on RDNA 4.
template <bool kBf16, int kWords>
DEVICE void wmma(float (&sums)[8], const uint32_t (&left)[kWords],
                 const uint32_t (&right)[kWords]) {
  using Operand = Vector<std::conditional_t<kBf16, short, _Float16>, 2 * kWords>;
  [[maybe_unused]] const auto a = __builtin_bit_cast(Operand, left);
  [[maybe_unused]] const auto b = __builtin_bit_cast(Operand, right);
  auto c = __builtin_bit_cast(Vector<float, 8>, sums);
  if constexpr (!kTarget.has_wmma()) {
    __builtin_trap();
  } else if constexpr (kWords == 8 && kBf16) {
    c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c);
  } else if constexpr (kWords == 8) {
    c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c);
  } else if constexpr (kBf16) {
    c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c);
  } else {
    c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = c[i];
}

// The value of the lane 16 away, with no trip through the LDS crossbar. Only RDNA has it.
template <class Word>
DEVICE Word swap_halves(Word value) {
  return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xFEDCBA98, false, false);
}

DEVICE uint32_t multiply_f16x2(uint32_t a, uint32_t b) {
  using Pair = Vector<_Float16, 2>;
  return __builtin_bit_cast(uint32_t, __builtin_bit_cast(Pair, a) * __builtin_bit_cast(Pair, b));
}

// The hardware widens only to fp32, which would take more instructions.
constexpr bool kWidensFp8 = false;
DEVICE uint32_t widen_fp8x2(uint32_t codes, bool high_half);

}  // namespace llm_kernels::device

#include "vendor/mfma_unit.h"
#include "vendor/wmma_unit.h"

namespace llm_kernels::device {
using MatrixUnit = std::conditional_t<kWarp == 64, MfmaUnit, WmmaUnit<kTarget.is("gfx11") ? 3 : 4>>;
}
