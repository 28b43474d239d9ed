// A ring of stages in shared memory, which consumer warps read. One producer thread fills it by
// TMA, or several warps by cp.async and stores.
#pragma once

#include "portable/block.h"
#include "ptx/mbarrier.h"

namespace llm_kernels {

// With kCluster blocks, a stage is filled again only once all of them have released theirs.
template <class Stage, int kStages, int kCluster = 1, class Barrier = Mbarrier>
struct Pipeline {
  // A place in the ring. Each thread keeps its own.
  struct Cursor {
    int stage = 0;
    uint32_t parity = 0;

    DEVICE void advance() {
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
  };

  Stage stages[kStages];
  Barrier full[kStages], empty[kStages];

  // All threads of the block, and of its cluster, call this with the arrivals that a stage takes.
  DEVICE void init(int consumers, int producers = 1) {
    if (device::thread() == 0) {
      for (Barrier& barrier : full) barrier.init(producers);
      for (Barrier& barrier : empty) barrier.init(kCluster * consumers);
    }
    device::barrier();
    if constexpr (kCluster > 1) sync_cluster();
  }

  // Each of several producer warps waits for a free stage, starts to write its share and commits.
  DEVICE Stage& await_empty(Cursor at) {
    empty[at.stage].wait(at.parity ^ 1);  // passes at once in the first round
    return stages[at.stage];
  }

  DEVICE void commit(Cursor at) {
    full[at.stage].track_cp_async();
    device::sync_warp();
    if (lane() == 0) full[at.stage].arrive();
  }

  // A single producer thread waits for a free stage. It must then load `bytes` that count on
  // full[at.stage].
  DEVICE Stage& acquire(Cursor at, int bytes = sizeof(Stage)) {
    await_empty(at);
    full[at.stage].arrive_expect_tx(bytes);
    return stages[at.stage];
  }

  // The producer's last call. It keeps the block alive while others may still arrive in it.
  DEVICE void drain(Cursor at) {
    for (int i = 0; i < kStages; ++i, at.advance()) await_empty(at);
  }

  // A whole consumer warp calls these two.
  DEVICE Stage& wait(Cursor at) {
    full[at.stage].wait(at.parity);
    device::sync_warp();
    return stages[at.stage];
  }

  DEVICE void release(Cursor at) {
    device::sync_warp();
    if (lane() >= kCluster) return;
    kCluster > 1 ? empty[at.stage].arrive_remote(lane()) : empty[at.stage].arrive();
  }

  // In its place where each lane has read for itself, which racecheck wants each to say.
  DEVICE void release_by_lane(Cursor at) { empty[at.stage].arrive(); }
};

}  // namespace llm_kernels
