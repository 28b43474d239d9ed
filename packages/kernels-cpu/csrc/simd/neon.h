// The primitives of simd.h for NEON. Every aarch64 processor has it, so it is the baseline there.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace llm_kernels::cpu::baseline {

constexpr int kLanes = 4, kRegisters = 32;

using F32 = float __attribute__((vector_size(16)));
using I32 = int32_t __attribute__((vector_size(16)));
using U32 = uint32_t __attribute__((vector_size(16)));
using U16 = uint16_t __attribute__((vector_size(8)));
using U8 = uint8_t __attribute__((vector_size(4)));
using U16x2 = uint16_t __attribute__((vector_size(16)));

inline F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

// NEON's own min and max treat both operands' NaNs alike.
inline F32 min(F32 a, F32 b) { return a < b ? a : b; }
inline F32 max(F32 a, F32 b) { return a > b ? a : b; }

inline float sum_of(F32 v) { return vaddvq_f32(v); }
inline float largest_of(F32 v) { return vmaxvq_f32(v); }
inline int32_t largest_of(I32 v) { return vmaxvq_s32(v); }

inline U32 extend(U16 v) { return vmovl_u16(v); }
inline U16 to_u16(U32 v) { return vmovn_u32(v); }

inline U32 extend(U8 v) {
  return extend(U16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(uint32_t(v)))))));
}

inline U8 to_u8(U32 v) {
  const uint8x8_t bytes = vreinterpret_u8_u16(to_u16(v));
  return U8(vget_lane_u32(vreinterpret_u32_u8(vuzp1_u8(bytes, bytes)), 0));
}

inline U16x2 load_signed_bytes(const void* from) {
  return U16x2(vmovl_s8(vld1_s8(static_cast<const int8_t*>(from))));
}

inline F32 from_f16(U16 v) { return vcvt_f32_f16(vreinterpret_f16_u16(v)); }
inline U16 to_f16(F32 v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }

inline void from_f16(U16x2 v, F32* to) {
  to[0] = from_f16(U16(vget_low_u16(v)));
  to[1] = vcvt_high_f32_f16(vreinterpretq_f16_u16(v));
}

inline F32 swap_pairs(F32 v) { return vrev64q_f32(v); }

inline void transpose(F32 (&v)[kLanes]) {
  const F32 a = vzip1q_f32(v[0], v[2]), b = vzip2q_f32(v[0], v[2]);
  const F32 c = vzip1q_f32(v[1], v[3]), d = vzip2q_f32(v[1], v[3]);
  v[0] = vzip1q_f32(a, c), v[1] = vzip2q_f32(a, c);
  v[2] = vzip1q_f32(b, d), v[3] = vzip2q_f32(b, d);
}

inline F32 sum_each(const F32 (&v)[kLanes]) {
  return vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3]));
}

inline U32 load_halves(const void* run, int vector) {
  return extend(U16(vld1_u8(static_cast<const uint8_t*>(run) + vector % 2 * 8)));
}

// Tables give the two bytes of each code's value in bf16. A half's low byte has the codes of
// columns c and c + 8, and its high byte those of c + 16 and c + 24.
inline void from_e2m1(const void* run, F32 (&to)[8]) {
  constexpr uint8x16_t kLowBytesFirst = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
  constexpr uint8x16_t kLow = {0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0,
                               0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0};
  constexpr uint8x16_t kHigh = {0x00, 0x3f, 0x3f, 0x3f, 0x40, 0x40, 0x40, 0x40,
                                0x80, 0xbf, 0xbf, 0xbf, 0xc0, 0xc0, 0xc0, 0xc0};
  const uint8x16_t bytes = vqtbl1q_u8(vld1q_u8(static_cast<const uint8_t*>(run)), kLowBytesFirst);
  const auto widen = [](uint8x16_t values, F32* eight) {
    eight[0] = F32(vshll_n_u16(vget_low_u16(vreinterpretq_u16_u8(values)), 16));
    eight[1] = F32(vshll_high_n_u16(vreinterpretq_u16_u8(values), 16));
  };
#pragma GCC unroll 2
  for (int nibble = 0; nibble < 2; ++nibble) {
    const uint8x16_t codes = nibble ? vshrq_n_u8(bytes, 4) : vandq_u8(bytes, vdupq_n_u8(15));
    const uint8x16_t low = vqtbl1q_u8(kLow, codes), high = vqtbl1q_u8(kHigh, codes);
    widen(vzip1q_u8(low, high), to + 2 * nibble);
    widen(vzip2q_u8(low, high), to + 2 * nibble + 4);
  }
}

}  // namespace llm_kernels::cpu::baseline
