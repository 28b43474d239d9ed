// What the host does for any attention kernel on a matrix unit, from the shapes alone.
#pragma once

#include <optional>

#include "portable/attention/fixed_places.h"
#include "portable/attention/output.h"

namespace llm_kernels::attention {

// A new block surveys the lengths again, but goes to whichever SM is free.
constexpr int kMaxWaves = 16;

// None if no such kernel can take the call.
std::optional<Batch> make_batch(const AttentionArgs& args);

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
void launch_merge(const Batch& batch, const Partials& partials, Context& context,
                  const FixedPlaces& fixed = {});

constexpr int kMaxPrefillSize = 256, kMaxWideSize = 512, kMaxLatentSize = 576;

inline int64_t head_size(const Batch& batch) {
  return max(batch.args.cache.keys.size, batch.args.cache.values.size);
}

// The blocks to launch, of which the first `fixed` have fixed places.
int64_t count_blocks(const Batch& batch, const Partials& partials, int64_t fixed);

using Launch = void (*)(const Batch&, Context&);

// Launches either kernel or both. Each must be right for any number of queries.
void launch_by_height(const Batch& batch, Launch decode, Launch prefill, Context& context);

}  // namespace llm_kernels::attention
