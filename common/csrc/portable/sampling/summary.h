// What the first kernel of `sample` leaves for the second: eight bytes for each chunk of a row.
#pragma once

#include "portable/sampling/row.h"

namespace llm_kernels::sampling {

constexpr int kChunk = 64;  // tokens
constexpr int kMaxChunks = kMaxVocabulary / kChunk;

struct alignas(8) Summary {
  float max;  // -inf if all are NaN
  // Depends on the row's method, and takes logits relative to `max`:
  //   greedy      the place of the best token
  //   top_p       that, and the sum of the weights
  //   unfiltered  the largest of the scores' bounds
  uint32_t detail;

  // The sum lies from 1 to kChunk, which leaves the place room in the float's exponent.
  static DEVICE uint32_t detail_of(uint32_t place, float weight_sum) {
    return place << kPlaceShift | (device::bits_of(device::fmax(weight_sum, 1)) - kOne);
  }

  DEVICE Token best_token(int32_t chunk) const {
    return {max, chunk * kChunk + int32_t(detail >> kPlaceShift)};
  }

  DEVICE float weight_sum() const { return device::float_of(detail % (1 << kPlaceShift) + kOne); }

  // Whether all but the best token are sure to weigh less than `weight`.
  DEVICE bool rest_is_below(const Softmax& softmax, float weight) const {
    constexpr float kRounding = 1e-4f;
    return device::fma(weight_sum(), 1 + kRounding, -1) * softmax.weight(max) < weight;
  }

  DEVICE float score_bound(const Softmax& softmax) const {
    return softmax.log_weight(max) + device::float_of(detail);
  }

 private:
  static constexpr uint32_t kOne = 0x3F800000, kPlaceShift = 26;
  static_assert(kChunk <= 1 << (32 - kPlaceShift));
};

// Both are [rows, chunks].
struct Summaries {
  Summary* data;
  float* logprob_sums;  // only with logprobs: the sums of the weights at Settings::logprob_scale
  int32_t chunks;       // even, so the last may be empty
};

}  // namespace llm_kernels::sampling
