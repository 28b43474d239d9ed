// What CUDA's own attention kernels share, and the host's view of them.
#pragma once

#include "portable/attention/batch.h"
#include "ptx/barrier.h"

namespace llm_kernels::attention {

constexpr int kSurveyBarrier = 1;

// The block's first `threads` threads call this together, once.
DEVICE Survey take_survey(const Batch& batch, Sequence first, Survey::Shared& shared, int threads) {
  return Survey::take(batch, first, shared, threads,
                      [=] { named_barrier_sync(kSurveyBarrier, threads); });
}

// For heads up to kMaxPrefillSize. Each is right for any number of queries.
void launch_decode(const Batch& batch, Context& context);
void launch_prefill(const Batch& batch, Context& context);
[[gnu::weak]] void launch_prefill_sm90(const Batch& batch, Context& context);

// For larger heads. In a latent cache, the values are the keys' first channels.
void launch_wide(const Batch& batch, bool latent, Context& context);

}  // namespace llm_kernels::attention
