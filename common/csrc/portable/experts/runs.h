// What the kernels of the adapters' deltas share: a block's run of places.
#pragma once

#include "portable/experts/deltas.h"

namespace llm_kernels {

// A block's run, of which each lane of every warp holds one place. Lanes past it repeat the last.
struct Run {
  int32_t expert, first, count;
  int32_t adapter, row;  // the token for gate_up, and the slot for down

  // Calls visit(adapter, a mask of its places) for each adapter, or -1. There is mostly one.
  template <class Visit>
  DEVICE void each_adapter(Visit visit) const {
#pragma unroll 1
    for (device::LaneMask left = device::ballot(lane() < count); left;) {
      const int32_t chosen = device::shuffle(adapter, device::first_lane(left));
      const device::LaneMask places = left & device::ballot(adapter == chosen);
      left &= ~places;
      visit(chosen, places);
    }
  }
};

struct DeltaKernel : Kernel {
  Deltas deltas;
  Plan plan;
  Divisor parts;    // blocks that share a run
  Matrix low_rank;  // for each place, each pair's scaled ranks in whole tiles
  int32_t rank_tiles;

  // Behind a product the plan is complete, so this may precede the wait.
  DEVICE Run find_run(int32_t number) const {
    if (number >= *plan.runs.count) return {};
    const auto [expert, first, count] = plan.runs.tiles[number];
    const int32_t place = first + min(lane(), count - 1);
    return {expert, first, count, plan.adapters[place],
            (deltas.is_gated() ? plan.tokens : plan.slots)[place]};
  }

  // These are of the run's place `i`. All lanes call them.
  template <class T>
  DEVICE const T* input_row(const Run& run, int i) const {
    const int32_t token = device::shuffle(run.row, i);
    return row_of<T>(deltas.input, deltas.is_gated() ? token : run.first + i);
  }

  DEVICE int32_t out_row(const Run& run, int i) const {
    const int32_t slot = device::shuffle(run.row, i);
    return deltas.is_gated() ? run.first + i : slot;
  }
};

}  // namespace llm_kernels
