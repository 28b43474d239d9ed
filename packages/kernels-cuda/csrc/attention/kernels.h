// The host's view of the attention kernels.
#pragma once

#include <cstdlib>

#include "attention/output.h"

namespace llm_kernels {

inline int knob(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : fallback;
}

// A decode tile is one matrix instruction tall.
constexpr int kDecodeRows = 16;

// The sequences that a kernel is to take, by their number of queries.
struct QueryCounts {
  int32_t min, max;
};

struct Tiling {
  int tile_rows, step_keys;
  int min_part_keys;  // fewer do not repay their partial result
  int slots;
};

Batch make_batch(const AttentionArgs& args, QueryCounts queries, const Tiling& tiling,
                 const Context& context);

// The tiles that a call has if its sequences are equally long.
int64_t likely_tiles(const Batch& batch);

// Scratch memory for a kernel's split tiles, and the launch that follows it to merge them.
Partials make_partials(const Batch& batch, Context& context);
void launch_merge(const Batch& batch, const Partials& partials, Context& context);

constexpr int kMaxPrefillSize = 256, kMaxWideSize = 512, kMaxLatentSize = 576;

// For heads up to kMaxPrefillSize. Each is right for any number of queries.
void launch_decode(const AttentionArgs& args, QueryCounts queries, Context& context);
void launch_prefill(const AttentionArgs& args, QueryCounts queries, Context& context);
[[gnu::weak]] void launch_prefill_sm90(const AttentionArgs& args, QueryCounts queries,
                                       Context& context);

// For larger heads. In a latent cache, the values are the keys' first channels.
void launch_wide(const AttentionArgs& args, QueryCounts queries, bool latent, Context& context);

}  // namespace llm_kernels
