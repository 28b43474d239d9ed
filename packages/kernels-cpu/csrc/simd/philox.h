// The counter-based generator Philox4x32-10 (Salmon et al., 2011), on several counters at once.
#pragma once

#include "simd/simd.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {

// A word lies in the low half of each lane. The high halves hold anything.
using Words = uint64_t __attribute__((vector_size(sizeof(U32))));

// The compiler would multiply all 64 bits, in three instructions.
inline Words multiply_words(Words a, uint32_t b) {
#if defined(__AVX512F__)
  return Words(_mm512_mul_epu32(__m512i(a), _mm512_set1_epi64(b)));
#elif defined(__AVX2__)
  return Words(_mm256_mul_epu32(__m256i(a), _mm256_set1_epi64x(b)));
#elif defined(__SSE2__)
  return Words(__builtin_ia32_pmuludq128(I32(a), I32(U32{} + b)));
#elif defined(__aarch64__)
  return vmull_n_u32(vmovn_u64(a), b);
#else
  return (a & 0xffffffff) * b;
#endif
}

// Writes the four words of each counter (offset, first + i, 0), for i from 0 to kCounters.
template <int kCounters>
void philox(uint64_t key, uint64_t offset, uint32_t first, uint32_t* out) {
  constexpr int kPerVector = kLanes / 2, kVectors = kCounters / kPerVector;
  Words steps = {}, a[kVectors], b[kVectors], c[kVectors], d[kVectors];
  for (int lane = 0; lane < kPerVector; ++lane) steps[lane] = lane;
  for (int v = 0; v < kVectors; ++v) {
    a[v] = Words{} + offset, b[v] = a[v] >> 32;
    c[v] = steps + (first + v * kPerVector), d[v] = Words{};
  }
  Words low_key = Words{} + key, high_key = low_key >> 32;
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const Words left = multiply_words(a[v], 0xD2511F53), right = multiply_words(c[v], 0xCD9E8D57);
      a[v] = (right >> 32) ^ b[v] ^ low_key, b[v] = right;
      c[v] = (left >> 32) ^ d[v] ^ high_key, d[v] = left;
    }
    low_key += 0x9E3779B9, high_key += 0xBB67AE85;
  }
  for (int v = 0; v < kVectors; ++v) {
    const Words front = (a[v] & 0xffffffff) | b[v] << 32, back = (c[v] & 0xffffffff) | d[v] << 32;
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      Words both = {};
#pragma GCC unroll 4
      for (int lane = 0; lane < kPerVector; lane += 2) {
        const int counter = (half * kPerVector + lane) / 2;
        both[lane] = front[counter], both[lane + 1] = back[counter];
      }
      store_bits(out + (2 * v + half) * kLanes, U32(both));
    }
  }
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
