// The primitives of simd.h for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace llm_kernels::cpu::avx2 {

constexpr int kLanes = 8, kRegisters = 16;

using F32 = float __attribute__((vector_size(32)));
using I32 = int32_t __attribute__((vector_size(32)));
using U32 = uint32_t __attribute__((vector_size(32)));
using U16 = uint16_t __attribute__((vector_size(16)));
using U8 = uint8_t __attribute__((vector_size(8)));
using U16x2 = uint16_t __attribute__((vector_size(32)));

inline F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

inline F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
inline F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }

inline U32 extend(U16 v) { return U32(_mm256_cvtepu16_epi32(__m128i(v))); }
inline U32 extend(U8 v) { return U32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(v)))); }

inline U16x2 load_signed_bytes(const void* from) {
  return U16x2(_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}

inline U16 to_u16(U32 v) {
  return U16(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                              _mm256_extracti128_si256(__m256i(v), 1)));
}

inline U8 to_u8(U32 v) {
  const __m128i words = __m128i(to_u16(v));
  return U8(_mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
}

inline F32 from_f16(U16 v) { return _mm256_cvtph_ps(__m128i(v)); }
inline U16 to_f16(F32 v) { return U16(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

inline void from_f16(U16x2 v, F32* to) {
  to[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(v)));
  to[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(v), 1));
}

inline F32 swap_pairs(F32 v) { return _mm256_permute_ps(v, 0xb1); }

inline void transpose(F32 (&v)[kLanes]) {
  F32 pairs[kLanes], quads[kLanes];
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
  }
  for (int i = 0; i < 4; ++i) {
    const int from = i / 2 * 4 + i % 2;
    quads[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  for (int i = 0; i < 4; ++i) {
    v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

inline F32 sum_each(const F32 (&v)[kLanes]) {
  const F32 low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  const F32 high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
  return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

inline U32 load_halves(const void* run, int /*vector*/) {
  return extend(U16(_mm_loadu_si128(static_cast<const __m128i*>(run))));
}

// Byte shuffles look up the two bytes of each code's value in bf16. First the codes get a byte
// each, in the places from which the later steps put them in the order of the columns.
inline void from_e2m1(const void* run, F32 (&to)[4]) {
  constexpr int64_t kFirst = 0x0706050403020100, kSecond = 0x0f0e0d0c0b0a0908;
  constexpr int64_t kLow = int64_t(0xc0804000c0800000);
  constexpr int64_t kPositive = 0x404040403f3f3f00, kNegative = int64_t(0xc0c0c0c0bfbfbf80);
  const __m256i twice =
      _mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(run)));
  const U32 bytes = U32(_mm256_shuffle_epi8(twice, __m256i{kFirst, kFirst, kSecond, kSecond}));
  const __m256i codes = __m256i(bytes >> U32{0, 0, 4, 4, 0, 0, 4, 4} & 0x0f0f0f0f);
  const __m256i low = _mm256_shuffle_epi8(__m256i{kLow, kLow, kLow, kLow}, codes);
  const __m256i high =
      _mm256_shuffle_epi8(__m256i{kPositive, kNegative, kPositive, kNegative}, codes);
  const U32 even = U32(_mm256_unpacklo_epi8(low, high));
  const U32 odd = U32(_mm256_unpackhi_epi8(low, high));
  to[0] = F32(even << 16);
  to[1] = F32(odd << 16);
  to[2] = F32(even & 0xffff0000);
  to[3] = F32(odd & 0xffff0000);
}

}  // namespace llm_kernels::cpu::avx2
