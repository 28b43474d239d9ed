// Groups tokens by adapter, so that they can share its weights.
#pragma once

#include "launch/lora.h"

namespace llm_kernels::cpu {

constexpr int64_t kNoAdapter = -1;

struct LoraToken {
  int64_t adapter, row;
};

// Some of the tokens of one adapter, or of kNoAdapter.
struct LoraBatch {
  const LoraToken* tokens;
  int64_t size;
  // The adapter's tokens in all batches, which no thread count changes. It chooses the order of the
  // sums, so under batch invariance it is INT64_MAX.
  int64_t group_size;
};

struct LoraBatches {
  const LoraBatch* batches;
  int64_t count;
};

// Puts every token in one batch of at most `max_size`, in scratch memory.
LoraBatches batch_by_adapter(const LoraRows& rows, int64_t max_size, Context& context);

}  // namespace llm_kernels::cpu
