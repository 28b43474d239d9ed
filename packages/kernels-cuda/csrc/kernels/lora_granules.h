// Rows that start anywhere. They are copied into shared memory as the aligned 16-byte granules that
// hold them, and shifted into place when they are read.
#pragma once

#include "ptx/load.h"

namespace llm_kernels {

// The elements that precede this one in its granule.
template <class T>
DEVICE int shift_of(const T* element) {
  return int(reinterpret_cast<uintptr_t>(element) % 16 / sizeof(T));
}

template <class T>
DEVICE const T* granule_of(const T* element) {
  return element - shift_of(element);
}

// Starts to copy the granule that holds `*from`. It reads no element from `from + count` on, and
// gives zeros for those. cp.async could copy part of a granule, but memcheck counts all 16 bytes.
template <class T>
DEVICE void copy_granule(Pack<T, 8>* to, const T* from, int count) {
  const T* granule = granule_of(from);
  const int elements = clamp(count + shift_of(from), 0, 8);
  if (elements % 8 == 0) return cp_async(to, granule, elements == 8);
  *to = Pack<T, 8>::join(
      [&](int i) { return Pack<T, 1>::load_or_zeros(granule + i, i < 7 && i < elements); });
}

constexpr int kNoElements = -8;  // a count at which nothing is read

// Eight elements of two adjacent granules, from the first one's element `shift` on.
template <class T>
DEVICE Pack<T, 8> read_shifted(const Pack<T, 8>* granules, int shift) {
  const Pack<T, 8> low = granules[0], high = granules[1];
  uint32_t words[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = low.words[i], words[4 + i] = high.words[i];
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = shift & 4 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = shift & 2 ? words[i + 1] : words[i];
  Pack<T, 8> pack;
#pragma unroll
  for (int i = 0; i < 4; ++i) pack.words[i] = __funnelshift_r(words[i], words[i + 1], 16 * shift);
  return pack;
}

}  // namespace llm_kernels
