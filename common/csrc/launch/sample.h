#pragma once

#include "launch/types.h"

namespace llm_kernels {

constexpr int32_t kMaxVocabulary = 1 << 20;

// Between these, a temperature and its reciprocal are both normal.
constexpr float kMinTemperature = 0x1p-126f, kMaxTemperature = 0x1p126f;

// The distribution that a drawn token's log-probability refers to.
enum class Logprobs : int32_t {
  raw,        // softmax(x)
  scaled,     // softmax(z)
  processed,  // softmax(z) over the kept tokens
};

// A value for each row, or `shared` for all where `rows` has null data. Only `shared` is checked.
struct SampleSetting {
  Strided<const float> rows;
  float shared;
};

// For each row, in fp32:
//
// 1. x is the logits, with -inf for NaN. If all are -inf, the id is 0 and its logprob -inf. Tokens
//    rank by x, where -0 equals 0, and then by the lowest id.
// 2. z = (x - max x) * (1 / min(temperature, kMaxTemperature)), and 0 where x is the max, even of
//    +inf. Unless temperature >= kMinTemperature, it counts as 1 and top_k as 1.
// 3. If top_k > 0, only the first top_k tokens are kept.
// 4. If top_p < 1, a token after the first is kept only if the sum of exp(z) ahead of it is below
//    top_p times that sum over what step 3 kept. That product is rounded to fp32.
// 5. If min_p > 0, a token is kept only if z >= log(min(min_p, 1)).
// 6. Token i takes word i % 4 of Philox4x32-10, whose key is the seed and whose counter is
//    (offset's low word, offset's high word, i / 4, 0). The seed's low word comes first too.
//    u = min((float(word >> 1) + 0.5) * 2^-31, 1 - 2^-24).
// 7. The kept token with the largest z - log(-log1p(-u)) is drawn; of equals, the lowest id.
//
// A row's bits may not depend on the batch. The winner has a small u, so log1p must keep its
// relative accuracy there. Scores do not depend on the filters: a kernel may take the best token
// first and test only that one, trying again among those that rank ahead of it if it fails.
struct SampleArgs {
  Indices ids;              // [rows]
  Strided<float> logprobs;  // optional [rows]
  Matrix logits;            // [rows, vocabulary] of `type`
  int64_t rows;
  int32_t vocabulary;
  Float type;
  Strided<const int64_t> seeds;
  Strided<const int64_t> offsets;  // optional; 0 without
  SampleSetting temperature, top_p, min_p;
  Indices top_k;  // optional
  int64_t shared_top_k;
  Logprobs logprobs_mode;
};

void launch(const SampleArgs& args, Context& context);

}  // namespace llm_kernels

#ifdef LLM_KERNELS_BINDING
namespace llm_kernels::binding {

inline void bind(SampleCall& c) {
  c.run(SampleArgs{c.ids.indices(),
                   c.logprobs.strided<float>(),
                   c.logits.matrix(),
                   c.rows,
                   int32_t(c.vocabulary),
                   c.logits.float_type(),
                   c.seeds.strided<const int64_t>(),
                   c.offsets.strided<const int64_t>(),
                   {c.temperature.strided<const float>(), float(c.shared_temperature)},
                   {c.top_p.strided<const float>(), float(c.shared_top_p)},
                   {c.min_p.strided<const float>(), float(c.shared_min_p)},
                   c.top_k.indices(),
                   c.shared_top_k,
                   Logprobs(c.logprobs_mode)});
}

}  // namespace llm_kernels::binding
#endif
