// The primitives of simd.h for AVX-512 F, BW, DQ and VL.
#pragma once

// GCC 12 warns of its own header's undefined vectors.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

namespace llm_kernels::cpu::avx512 {

constexpr int kLanes = 16, kRegisters = 32;

using F32 = float __attribute__((vector_size(64)));
using I32 = int32_t __attribute__((vector_size(64)));
using U32 = uint32_t __attribute__((vector_size(64)));
using U16 = uint16_t __attribute__((vector_size(32)));
using U8 = uint8_t __attribute__((vector_size(16)));
using U16x2 = uint16_t __attribute__((vector_size(64)));

inline F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

// These three need AVX512-BF16, and are assembly so that the rest of the file does not. They take
// subnormals for 0. Each lane of `a` and `b` holds two bf16 values, and gets the sum of both
// products.
inline F32 multiply_add_pairs(F32 a, F32 b, F32 c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

inline F32 round_to_pairs(F32 low, F32 high) {
  F32 pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(low), "v"(high));
  return pairs;
}

inline U16 round_to_bf16(F32 v) {
  U16 rounded;
  asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(v));
  return rounded;
}

inline F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
inline F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }

inline float sum_of(F32 v) { return _mm512_reduce_add_ps(v); }
inline float largest_of(F32 v) { return _mm512_reduce_max_ps(v); }
inline int32_t largest_of(I32 v) { return _mm512_reduce_max_epi32(__m512i(v)); }

template <class Vector>
Vector load_first(const void* from, int bytes) {
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(Vector) == 64) return Vector(_mm512_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof(Vector) == 32) return Vector(_mm256_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof(Vector) == 16) return Vector(_mm_maskz_loadu_epi8(mask, from));
}

template <class Vector>
void store_first(void* to, Vector v, int bytes) {
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(Vector) == 64) _mm512_mask_storeu_epi8(to, mask, __m512i(v));
  if constexpr (sizeof(Vector) == 32) _mm256_mask_storeu_epi8(to, mask, __m256i(v));
  if constexpr (sizeof(Vector) == 16) _mm_mask_storeu_epi8(to, mask, __m128i(v));
}

inline U32 extend(U16 v) { return U32(_mm512_cvtepu16_epi32(__m256i(v))); }
inline U32 extend(U8 v) { return U32(_mm512_cvtepu8_epi32(__m128i(v))); }
inline U16 to_u16(U32 v) { return U16(_mm512_cvtepi32_epi16(__m512i(v))); }
inline U8 to_u8(U32 v) { return U8(_mm512_cvtepi32_epi8(__m512i(v))); }

inline U16x2 load_signed_bytes(const void* from) {
  return U16x2(_mm512_cvtepi8_epi16(_mm256_loadu_si256(static_cast<const __m256i*>(from))));
}

inline F32 from_f16(U16 v) { return _mm512_cvtph_ps(__m256i(v)); }
inline U16 to_f16(F32 v) { return U16(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

inline void from_f16(U16x2 v, F32* to) {
  to[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(v)));
  to[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(v), 1));
}

inline F32 swap_pairs(F32 v) { return _mm512_permute_ps(v, 0xb1); }

// The quarters 0 and 2 of both vectors, and the quarters 1 and 3.
inline F32 even_quarters(F32 a, F32 b) { return _mm512_shuffle_f32x4(a, b, 0x88); }
inline F32 odd_quarters(F32 a, F32 b) { return _mm512_shuffle_f32x4(a, b, 0xdd); }

// First each square of 4 by 4 is transposed where it lies, and then the squares change places.
[[gnu::always_inline]] inline void transpose(F32 (&v)[kLanes]) {
#pragma GCC unroll 4
  for (int i = 0; i < 16; i += 4) {
    const F32 a = _mm512_unpacklo_ps(v[i], v[i + 1]), b = _mm512_unpacklo_ps(v[i + 2], v[i + 3]);
    const F32 c = _mm512_unpackhi_ps(v[i], v[i + 1]), d = _mm512_unpackhi_ps(v[i + 2], v[i + 3]);
    v[i] = _mm512_shuffle_ps(a, b, 0x44), v[i + 1] = _mm512_shuffle_ps(a, b, 0xee);
    v[i + 2] = _mm512_shuffle_ps(c, d, 0x44), v[i + 3] = _mm512_shuffle_ps(c, d, 0xee);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const F32 a = even_quarters(v[i], v[i + 4]), b = even_quarters(v[i + 8], v[i + 12]);
    const F32 c = odd_quarters(v[i], v[i + 4]), d = odd_quarters(v[i + 8], v[i + 12]);
    v[i] = even_quarters(a, b), v[i + 8] = odd_quarters(a, b);
    v[i + 4] = even_quarters(c, d), v[i + 12] = odd_quarters(c, d);
  }
}

[[gnu::always_inline]] inline F32 sum_each(const F32 (&v)[kLanes]) {
  const auto add_lanes = [](F32 a, F32 b) {
    return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd);
  };
  const auto add_quarters = [](F32 a, F32 b) { return even_quarters(a, b) + odd_quarters(a, b); };
  F32 fours[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    fours[i] = add_lanes(add_lanes(v[4 * i], v[4 * i + 1]), add_lanes(v[4 * i + 2], v[4 * i + 3]));
  }
  return add_quarters(add_quarters(fours[0], fours[1]), add_quarters(fours[2], fours[3]));
}

inline U32 load_halves(const void* run, int /*vector*/) {
  return extend(
      U16(_mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(run)))));
}

// A permutation looks each value up by the low 4 bits of its lane.
inline void from_e2m1(const void* run, F32 (&to)[2]) {
  constexpr F32 kValues = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0f, -0.5, -1, -1.5, -2, -3, -4, -6};
  constexpr U32 kShifts = {0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4};
  const U32 codes = load_halves(run, 0) >> kShifts;
  to[0] = _mm512_permutexvar_ps(__m512i(codes), kValues);
  to[1] = _mm512_permutexvar_ps(__m512i(codes >> 8), kValues);
}

}  // namespace llm_kernels::cpu::avx512
