// Conversions that only CUDA's kernels use.
#pragma once

#include "portable/fp8_codec.h"

namespace llm_kernels {

// The two e4m3fn codes in a half of `codes`, as two fp16 numbers. It is exact.
DEVICE uint32_t widen_e4m3x2(uint32_t codes, bool high_half = false) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  uint16_t low, high;  // unlike a shift, this costs no instruction
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(codes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(high_half ? high : low));
#else
  const uint32_t spread = __byte_perm(codes, 0, high_half ? 0x3424 : 0x1404);
  constexpr uint32_t k256 = 0x5C005C00;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(in_f16_fields<Fp8::e4m3fn>(spread)), "r"(k256));
#endif
  return pair;
}

// The codes of two values, by the instruction where the code is compiled for a GPU that has it.
DEVICE uint32_t round_to_e4m3x2(float low, float high) {
  constexpr bool kNative =
#if __CUDA_ARCH__ >= 890
      true;
#else
      false;
#endif
  return Fp8Codec<float, 4, kNative>{{}, {}, Fp8::e4m3fn}.encode(low, high);
}

}  // namespace llm_kernels
