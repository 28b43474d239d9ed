// The adapters' deltas, added to the result of a grouped product.
#pragma once

#include "portable/experts/adapters.h"
#include "portable/experts/plan.h"

namespace llm_kernels {

// For gate_up, `input` has a row for each token. `sums` has one for each place, with both halves,
// and `out` gets the gated row. For down, `input` has one for each place, and `sums` is `out`, with
// one for each slot.
struct Deltas {
  AdapterPair pairs[2];
  int32_t columns, width;  // of `input` and `out`
  Matrix input, sums, out;
  Gate gate;
  float scale;
  Float type;

  constexpr bool is_gated() const { return gate != Gate::none; }
};

// One tier's kernels for them.
struct DeltaKernels {
  // How many places share one reading of an adapter: at most a warp's lanes.
  int (*run_height)(const Routing& routing);

  // Returns the low-rank rows, if it launches anything. For gate_up it follows the plan. For down
  // it follows the product, from which it needs nothing, so it fills the SMs that that one leaves.
  Matrix (*shrink)(const Deltas& deltas, const Plan& plan, Context& context);

  // Follows both the shrink and the product.
  void (*expand)(const Deltas& deltas, const Plan& plan, Matrix low_rank, Context& context);
};

DeltaKernels portable_deltas();

// Both steps in one launch behind the product, for any type and alignment.
void launch_simple_deltas(const Deltas& deltas, const Plan& plan, Context& context);

}  // namespace llm_kernels
