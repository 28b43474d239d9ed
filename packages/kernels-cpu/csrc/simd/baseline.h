// The primitives of simd.h in the compiler's generic vectors, which on x86-64 become SSE2.
#pragma once

#include <cstdint>

namespace llm_kernels::cpu::baseline {

constexpr int kLanes = 4, kRegisters = 16;

using F32 = float __attribute__((vector_size(16)));
using I32 = int32_t __attribute__((vector_size(16)));
using U32 = uint32_t __attribute__((vector_size(16)));
using U16 = uint16_t __attribute__((vector_size(8)));
using U8 = uint8_t __attribute__((vector_size(4)));
using U16x2 = uint16_t __attribute__((vector_size(16)));

inline F32 min(F32 a, F32 b) { return a < b ? a : b; }
inline F32 max(F32 a, F32 b) { return a > b ? a : b; }

inline U32 extend(U16 v) { return __builtin_convertvector(v, U32); }
inline U32 extend(U8 v) { return extend(__builtin_convertvector(v, U16)); }
inline U16 to_u16(U32 v) { return __builtin_convertvector(v, U16); }
inline U8 to_u8(U32 v) { return __builtin_convertvector(to_u16(v), U8); }

inline U16x2 load_signed_bytes(const void* from) {
  int8_t __attribute__((vector_size(8))) bytes;
  __builtin_memcpy(&bytes, from, sizeof(bytes));
  return __builtin_convertvector(bytes, U16x2);
}

inline F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

constexpr int32_t kF16Rebias = (127 - 15) << 23;

inline F32 from_f16(U16 v) {
  const U32 bits = extend(v);
  const I32 magnitude = I32(bits & 0x7fff);
  const I32 normal = (magnitude << 13) + kF16Rebias + ((magnitude >= 0x7c00) & kF16Rebias);
  const I32 subnormal = I32(__builtin_convertvector(magnitude, F32) * 0x1p-24f);
  return F32(U32(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

inline U16 to_f16(F32 v) {
  const U32 bits = U32(v) & 0x7fffffff;
  const F32 magnitude = F32(bits);
  const U32 normal = (bits - kF16Rebias + 0xfff + (bits >> 13 & 1)) >> 13;
  const U32 subnormal = U32(magnitude + 0.5f) & 0x7ff;  // the last place of 0.5 is 2^-24
  const U32 finite = magnitude < 0x1p-14f ? subnormal : normal;
  const U32 special = 0x7c00 | (U32(v != v) & 0x200);
  return to_u16((magnitude < 0x1p16f ? finite : special) | (U32(v) >> 16 & 0x8000));
}

inline void from_f16(U16x2 v, F32* to) {
  U16 halves[2];
  __builtin_memcpy(halves, &v, sizeof(v));
  to[0] = from_f16(halves[0]);
  to[1] = from_f16(halves[1]);
}

template <int... kFrom>
F32 shuffle(F32 a, F32 b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kFrom...);
#else
  return __builtin_shuffle(a, b, I32{kFrom...});
#endif
}

inline F32 swap_pairs(F32 v) { return shuffle<1, 0, 3, 2>(v, v); }

inline void transpose(F32 (&v)[kLanes]) {
  const F32 a = shuffle<0, 4, 1, 5>(v[0], v[2]), b = shuffle<2, 6, 3, 7>(v[0], v[2]);
  const F32 c = shuffle<0, 4, 1, 5>(v[1], v[3]), d = shuffle<2, 6, 3, 7>(v[1], v[3]);
  v[0] = shuffle<0, 4, 1, 5>(a, c);
  v[1] = shuffle<2, 6, 3, 7>(a, c);
  v[2] = shuffle<0, 4, 1, 5>(b, d);
  v[3] = shuffle<2, 6, 3, 7>(b, d);
}

inline F32 sum_each(const F32 (&v)[kLanes]) {
  F32 columns[kLanes] = {v[0], v[1], v[2], v[3]};
  transpose(columns);
  return (columns[0] + columns[1]) + (columns[2] + columns[3]);
}

inline U32 load_halves(const void* run, int vector) {
  U16 halves;
  __builtin_memcpy(&halves, static_cast<const char*>(run) + vector % 2 * 8, sizeof(halves));
  return extend(halves);
}

inline void from_e2m1(const void* run, F32 (&to)[8]) {
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    const U32 code = load_halves(run, i) >> i / 2 * 4;
    // Read as normal numbers, the subnormal codes would be 0.5 and 0.75 instead of 0 and 0.5.
    const F32 normal = F32(((code & 7) << 22) + 0x3f000000);
    to[i] = F32(U32(min(normal, normal + normal - 1.0f)) | code >> 3 << 31);
  }
}

}  // namespace llm_kernels::cpu::baseline
