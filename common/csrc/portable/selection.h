// Picking the k largest of many scores, which a group of threads holds in registers.
#pragma once

#include "portable/collective.h"

namespace llm_kernels {

// The order of a score: NaN counts as -inf, and -0 as 0. It is never 0.
DEVICE uint32_t rank_order(float score) { return order_of(device::fmax(score + 0, -INFINITY)); }

// An order and an index in one integer, larger for a higher order and then for a lower index.
DEVICE uint64_t key_of(uint32_t order, int32_t index) {
  return uint64_t{order} << 32 | ~uint32_t(index);
}

DEVICE int32_t index_of(uint64_t key) { return int32_t(~uint32_t(key)); }

// The shared memory of one group's selection. Member m holds the orders of the indices m,
// m + kLanes and so on; the order 0 marks an index that cannot be chosen.
template <int kLanes, int kEach>
struct Selection {
  static constexpr bool kWholeWarp = kLanes == device::kWarp;
  using Orders = uint32_t[kEach];

  alignas(kWholeWarp ? 16 : 8) uint64_t shortlist[kWholeWarp ? kLanes : 1];
  uint32_t all_orders[kWholeWarp ? kLanes * kEach : 1];
  uint16_t chosen[kLanes * kEach];  // the result, best first

  DEVICE void select(Group<kLanes>& group, Orders& orders, int k) {
    bool done = false;
    if constexpr (kWholeWarp) done = 2 * k <= kLanes && by_shortlist(orders, k);
    if (!done) by_rounds(group, orders, k);
    group.sync();
  }

 private:
  // At least k orders reach the k-th largest of the lanes' maxima, and seldom many more. Those go
  // on a shortlist, where each lane ranks one. Fails if ties make them more than the lanes.
  DEVICE bool by_shortlist(const Orders& orders, int k) {
    uint32_t best = 0, bar = 0, passing = 0;
    shortlist[lane()] = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) best = max(best, all_orders[i * kLanes + lane()] = orders[i]);
#pragma unroll 2
    for (int round = 0; round < k; ++round) {
      bar = device::warp_max(best);
      if (best == bar) best = 0;
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) passing |= orders[i] >= max(bar, 1u) ? 1u << i : 0;
    device::sync_warp();

    int count = 0;
    for (device::LaneMask offering = device::ballot(passing != 0); offering;) {
      const int place = count + device::count_lanes(offering & lanes_below());
      count += device::count_lanes(offering);
      if (count > kLanes) return false;
      const int index = device::first_lane(passing | 1u << (kEach - 1)) * kLanes + lane();
      const uint64_t key = key_of(all_orders[index], index);
      if (passing) shortlist[place] = key;
      passing &= passing - 1;
      offering = device::ballot(passing != 0);
    }
    device::sync_warp();

    const uint64_t own = shortlist[lane()];
    int rank = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += kRun) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) rank += shortlist[first + i] > own;
    }
    if (rank < k) chosen[rank] = uint16_t(index_of(own));
    return true;
  }

  DEVICE void by_rounds(Group<kLanes>& group, Orders& orders, int k) {
#pragma unroll 1
    for (int round = 0; round < k; ++round) {
      uint32_t best = 0;
      int at = 0;
#pragma unroll
      for (const uint32_t order : orders) best = max(best, order);
#pragma unroll
      for (int i = kEach - 1; i >= 0; --i) at = orders[i] == best ? i * kLanes : at;
      const int index = index_of(group.max(key_of(best, at + group.member())));
      if (group.member() == 0) chosen[round] = uint16_t(index);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (index - group.member() == i * kLanes) orders[i] = 0;
      }
    }
  }

  static constexpr int kRun = 8;  // of the shortlist, read at once
};

}  // namespace llm_kernels
