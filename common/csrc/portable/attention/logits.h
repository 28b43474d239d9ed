// From the products of queries and keys to logits, which are in base 2.
#pragma once

#include <cfloat>

#include "launch/attention.h"
#include "portable/pack.h"

namespace llm_kernels::attention {

constexpr float kNoPeak = -FLT_MAX;  // finite, so that it can be subtracted from itself

DEVICE float cache_scale(const PagedHeads& cache, int32_t kv_head) {
  return cache.scales.data ? cache.scales.data[kv_head * cache.scales.stride] : 1;
}

// From a product to its logit, or under a soft cap to what cap_scores() takes.
DEVICE float score_factor(const AttentionArgs& args, int32_t kv_head) {
  const float factor = args.scale * kLog2E * cache_scale(args.cache.keys, kv_head);
  return args.softcap > 0 ? 2 * factor * device::fast_reciprocal(args.softcap) : factor;
}

// tanh(x) = 1 - 2 / (1 + exp(2x)). The instruction for tanh has only 11 bits.
template <int N>
DEVICE void cap_scores(float (&scores)[N], float softcap) {
  const float cap = softcap * kLog2E;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    scores[i] =
        device::fma(device::fast_reciprocal(1 + device::fast_exp2(scores[i])), -2 * cap, cap);
  }
}

// Scales a bf16 query by a power of two into the range of fp16, to which fp8 keys are widened.
struct QueryRange {
  static constexpr uint32_t kOne = 127, kTarget = kOne + 14;  // biased exponents
  uint32_t exponent = 16;                                     // the largest of its channels

  DEVICE void include(uint32_t pair) {
    exponent = max(exponent, max(pair >> 7 & 0xFF, pair >> 23 & 0xFF));
  }

  DEVICE uint32_t to_f16(uint32_t pair) const {
    const float scale = device::float_of((kOne + kTarget - exponent) << 23);
    const Pack<Bf16, 2> channels{{pair}};
    return device::round_to_f16x2(channels[0] * scale, channels[1] * scale);
  }

  // Undoes the scaling.
  DEVICE float factor() const { return device::float_of((kOne + exponent - kTarget) << 23); }
};

}  // namespace llm_kernels::attention
