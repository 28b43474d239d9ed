// The arithmetic of rotary embedding, for every kernel that must have its bits.
#pragma once

#include "portable/pack.h"

namespace llm_kernels {

// Turns the pairs in `packs`. Under NeoX, the first pack has their first halves.
template <bool kNeox, class T, int N, int kPacks, class Angles>
DEVICE void turn_pairs(const Pack<T, N> (&packs)[kPacks], const Angles& cosines,
                       const Angles& sines, bool inverse, float (&turned)[kPacks][N]) {
#pragma unroll
  for (int i = 0; i < kPacks * N / 2; ++i) {
    const int at_x = kNeox ? i : 2 * i, at_y = kNeox ? N + i : 2 * i + 1;
    const float x = packs[at_x / N][at_x % N], y = packs[at_y / N][at_y % N];
    const float cosine = cosines[i], sine = inverse ? -sines[i] : sines[i];
    turned[at_x / N][at_x % N] = device::fma(x, cosine, -(y * sine));
    turned[at_y / N][at_y % N] = device::fma(y, cosine, x * sine);
  }
}

}  // namespace llm_kernels
