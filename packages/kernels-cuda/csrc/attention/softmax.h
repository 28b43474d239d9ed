// The online softmax of the two rows that a lane has of a matrix product's sums.
//
// Element 4 * n + 2 * half + c belongs to row 8 * half + fragment_row(), and to column 8 * n +
// 2 * fragment_part() + c. Logits are in base 2.
#pragma once

#include "portable/attention/logits.h"
#include "portable/attention/work.h"
#include "portable/collective.h"
#include "ptx/mma.h"

namespace llm_kernels::attention {

constexpr int half_of(int element) { return element / 2 % 2; }

template <int N>
DEVICE void scale_rows(float (&elements)[N], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) elements[i] *= factors[half_of(i)];
}

// Hides the keys that a row does not see. Bit i of `present` is for key `first_key + i`.
template <int N, int kWords>
DEVICE void mask_scores(float (&scores)[N], int32_t first_key, const uint32_t (&present)[kWords],
                        const KeyRange (&seen)[2]) {
  constexpr int kPerWord = N / kWords;
#pragma unroll
  for (int w = 0; w < kWords; ++w) {
    const int32_t first = first_key + 32 * w;
    uint32_t visible[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t range = seen[half].bits_from(first);
      visible[half] = (present[w] & range) >> 2 * fragment_part();
    }
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) {
      if (!(visible[half_of(i)] >> (i / 4 * 8 + i % 2) & 1)) scores[w * kPerWord + i] = -INFINITY;
    }
  }
}

struct OnlineSoftmax {
  float peaks[2] = {kNoPeak, kNoPeak};
  float totals[2] = {};  // of the lane's columns

  // Turns scores, which times a positive `factor` are logits, into weights. Earlier sums must then
  // be multiplied by `decays`.
  template <int N>
  DEVICE void step(float (&scores)[N], float factor, float (&decays)[2]) {
    float tops[8];  // separate chains, for their latency
#pragma unroll
    for (int i = 0; i < N; ++i)
      tops[i % 8] = i < 8 ? scores[i] : device::fmax(tops[i % 8], scores[i]);
#pragma unroll
    for (int i = 0; i < 4; ++i) tops[i] = device::fmax(tops[i], tops[i + 4]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = device::fmax(tops[2 * half], tops[2 * half + 1]);
      top = device::fmax(top, shuffle_xor(top, 1));
      top = device::fmax(top, shuffle_xor(top, 2));
      const float peak = device::fmax(peaks[half], top * factor);
      decays[half] = device::fast_exp2(peaks[half] - peak);
      peaks[half] = peak;
    }
    totals[0] *= decays[0], totals[1] *= decays[1];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = device::fast_exp2(device::fma(scores[i], factor, -peaks[half_of(i)]));
      totals[half_of(i)] += scores[i];
    }
  }

  DEVICE float total(int half) const { return lanes_sum<4>(totals[half]); }
};

// Weights as the left operands of the product with the values, 16 keys each.
template <class T, int N>
DEVICE void round_weights(const float (&weights)[N], uint32_t (&operands)[N / 8][4]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    operands[i / 4][i % 4] = Pack<T, 2>::round({weights[2 * i], weights[2 * i + 1]}).words[0];
  }
}

}  // namespace llm_kernels::attention
