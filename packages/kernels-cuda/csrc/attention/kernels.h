// The host's view of the attention kernels.
#pragma once

#include "attention/output.h"

namespace llm_kernels {

// A decode tile is one matrix instruction tall.
constexpr int kDecodeRows = 16;

struct Tiling {
  int tile_rows, step_keys;
  int min_part_keys;  // fewer do not repay their partial result
  int slots;
  int fixed_parts;
};

// Completes a batch for one kernel. Returns scratch memory for its split tiles, if it may have any.
Partials tile_batch(Batch& batch, const Tiling& tiling, Context& context);

// Follows the kernel that wrote them.
void launch_merge(const Batch& batch, const Partials& partials, Context& context);

constexpr int kMaxPrefillSize = 256, kMaxWideSize = 512, kMaxLatentSize = 576;

inline int64_t head_size(const Batch& batch) {
  return max(batch.args.cache.keys.size, batch.args.cache.values.size);
}

// For heads up to kMaxPrefillSize. Each is right for any number of queries.
void launch_decode(const Batch& batch, Context& context);
void launch_prefill(const Batch& batch, Context& context);
[[gnu::weak]] void launch_prefill_sm90(const Batch& batch, Context& context);

// For larger heads. In a latent cache, the values are the keys' first channels.
void launch_wide(const Batch& batch, bool latent, Context& context);

}  // namespace llm_kernels
