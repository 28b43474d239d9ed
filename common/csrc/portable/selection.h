// Picking the largest few of many scores, which a group of threads holds in registers.
#pragma once

#include <utility>

#include "portable/collective.h"

namespace llm_kernels {

// kLanes threads that reduce together: part of a warp, a warp, or a whole block.
template <int kLanes>
class Group {
 public:
  static constexpr bool kBlock = kLanes > device::kWarp;
  static constexpr int kSpan = most(kLanes, device::kWarp);

  // Reductions alternate between two copies, so that one barrier each is enough.
  struct Shared {
    PerWarp<uint64_t, kSpan> keys[2];
    PerWarp<uint32_t, kSpan> orders[2];
    PerWarp<float, kSpan> sums[2];
  };

  DEVICE explicit Group(Shared& shared) : shared_(shared) {}

  DEVICE uint64_t max(uint64_t key) { return max(key, shared_.keys); }
  DEVICE float max(float value) { return from_order(max(order_of(value), shared_.orders)); }

  DEVICE float sum(float value) {
    if constexpr (kBlock) {
      return block_sum(value, shared_.sums[turn_ ^= 1]);
    } else {
      return lanes_sum<kLanes>(value);
    }
  }

 private:
  template <class T>
  DEVICE T max(T value, [[maybe_unused]] PerWarp<T, kSpan> (&copies)[2]) {
    if constexpr (kBlock) {
      return block_max(value, copies[turn_ ^= 1]);
    } else {
      return lanes_max<kLanes>(value);
    }
  }

  Shared& shared_;
  int turn_ = 0;
};

// A score and an index in one integer, larger for a higher score and then for a lower index.
// 0 stands for no entry.
DEVICE uint64_t key_of(float score, int32_t index) {
  return uint64_t{order_of(score)} << 32 | ~uint32_t(index);
}
DEVICE float score_of(uint64_t key) { return from_order(uint32_t(key >> 32)); }
DEVICE int32_t index_of(uint64_t key) { return int32_t(~uint32_t(key)); }

// Batcher's odd-even merge sort on N values.
template <int N>
struct SortingNetwork {
  int size = 0, low[N * N] = {}, high[N * N] = {};

  constexpr SortingNetwork() {
    for (int run = 1; run < N; run *= 2) {
      for (int gap = run; gap > 0; gap /= 2) {
        for (int i = 0; i + gap < N; ++i) {
          const bool leads = (i / gap % 2 == 0) == (gap == run);
          if (leads && i / (2 * run) == (i + gap) / (2 * run))
            low[size] = i, high[size++] = i + gap;
        }
      }
    }
  }
};

// A thread's keys. Sorted once, they offer their best in the first place, and give it up by a
// shift, so that a round of selection is one reduction and no search.
template <int N>
struct Candidates {
  uint64_t keys[N];

  DEVICE void sort() { sort(std::make_integer_sequence<int, SortingNetwork<N>().size>{}); }

  // Removes the best key of the whole group and returns it to every thread.
  template <int kLanes>
  DEVICE uint64_t take_best(Group<kLanes>& group) {
    const uint64_t best = group.max(keys[0]);
    const bool mine = index_of(keys[0]) == index_of(best);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (mine) keys[i] = i + 1 < N ? keys[least(i + 1, N - 1)] : 0;
    }
    return best;
  }

 private:
  template <int kLow, int kHigh>
  DEVICE void order() {
    const uint64_t a = keys[kLow], b = keys[kHigh];
    keys[kLow] = a < b ? b : a;
    keys[kHigh] = a < b ? a : b;
  }

  template <int... kStep>
  DEVICE void sort(std::integer_sequence<int, kStep...>) {
    [[maybe_unused]] constexpr SortingNetwork<N> kNetwork;
    (order<kNetwork.low[kStep], kNetwork.high[kStep]>(), ...);
  }
};

}  // namespace llm_kernels
