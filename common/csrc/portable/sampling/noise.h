// The Gumbel noise of `sample`, and a cheap bound on it.
#pragma once

#include "portable/sampling/row.h"

namespace llm_kernels::sampling {

// No token's noise is smaller, and none is this far below its bound: -log(-log(2^-24)) is -2.812.
constexpr float kMinNoise = -2.83f;

// A row's random words, one a token.
class Philox {
 public:
  DEVICE Philox(const SampleArgs& args, int64_t row)
      : seed_(args.seeds.data[row * args.seeds.stride]),
        offset_(args.offsets.data ? args.offsets.data[row * args.offsets.stride] : 0) {}

  DEVICE uint32_t word(int32_t id) const {
    uint32_t words[4];
    quad(uint32_t(id) / 4, words);
    return id & 2 ? (id & 1 ? words[3] : words[2]) : (id & 1 ? words[1] : words[0]);
  }

  DEVICE void octet(int32_t first, uint32_t (&words)[Octet::kTokens]) const {
    quad(uint32_t(first) / 4, words);
    quad(uint32_t(first) / 4 + 1, words + 4);
  }

 private:
  DEVICE void quad(uint32_t index, uint32_t* words) const {
    uint32_t a = uint32_t(offset_), b = uint32_t(offset_ >> 32), c = index, d = 0;
#pragma unroll
    for (uint32_t round = 0; round < 10; ++round) {
      uint32_t a_low, a_high, c_low, c_high;
      device::multiply_wide(a, 0xD2511F53u, a_low, a_high);
      device::multiply_wide(c, 0xCD9E8D57u, c_low, c_high);
      a = c_high ^ b ^ (uint32_t(seed_) + round * 0x9E3779B9u), b = c_low;
      c = a_high ^ d ^ (uint32_t(seed_ >> 32) + round * 0xBB67AE85u), d = a_low;
    }
    words[0] = a, words[1] = b, words[2] = c, words[3] = d;
  }

  uint64_t seed_, offset_;
};

DEVICE float score_of(float log_weight, uint32_t word) {
  const float u = device::fmin((float(word >> 1) + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
  return device::unfused_difference(log_weight, device::log(-device::log1p(-u))) +
         0.0f;  // -0 becomes 0
}

// At least score_of(below_max * scale, word), since the noise is below -log(u).
DEVICE float score_bound(float below_max, float scale, uint32_t word) {
  constexpr float kRounding = 1e-3f;
  const float noise = device::fma(device::fast_log2(float(word | 1)), -kLn2, 32 * kLn2 + kRounding);
  return device::fma(below_max, scale, noise);
}

}  // namespace llm_kernels::sampling
