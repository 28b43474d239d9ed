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
  static constexpr bool kWholeWarp = kLanes == device::kWarp, kBlock = Group<kLanes>::kBlock;
  static constexpr int kListed = kWholeWarp || kBlock ? device::kWarp : 1;
  using Orders = uint32_t[kEach];

  alignas(kListed > 1 ? 16 : 8) uint64_t shortlist[kListed];
  // A block keeps only each member's best here, and then a count for each warp.
  uint32_t all_orders[kWholeWarp ? kLanes * kEach : kBlock ? kLanes + kLanes / device::kWarp : 1];
  uint16_t chosen[kLanes * kEach];  // the result, best first

  DEVICE void select(Group<kLanes>& group, Orders& orders, int k) {
    bool done = false;
    if constexpr (kWholeWarp) done = 2 * k <= kLanes && by_shortlist(orders, k);
    if constexpr (kBlock) done = 2 * k <= device::kWarp && by_block_shortlist(group, orders, k);
    if (!done) by_rounds(group, orders, k);
    group.sync();
  }

 private:
  // At least k orders reach the k-th largest of the lanes' maxima, and seldom many more. Those go
  // on a shortlist, where each lane ranks one. Fails if ties make them more than the lanes.
  DEVICE bool by_shortlist(const Orders& orders, int k) {
    uint32_t best = 0, passing = 0;
    shortlist[lane()] = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) best = max(best, all_orders[i * kLanes + lane()] = orders[i]);
    const uint32_t bar = kth_largest(best, k);
#pragma unroll
    for (int i = 0; i < kEach; ++i) passing |= orders[i] >= bar ? 1u << i : 0;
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
    rank_shortlist(count, k);
    return true;
  }

  // The same for a block, where a lane's maximum is over that lane of every warp.
  DEVICE bool by_block_shortlist(Group<kLanes>& group, const Orders& orders, int k) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t order : orders) best = max(best, order);
    all_orders[group.member()] = best;
    if (warp() == 0) shortlist[lane()] = 0;
    group.sync();
#pragma unroll
    for (int first = 0; first < kLanes; first += device::kWarp)
      best = max(best, all_orders[first + lane()]);
    const uint32_t bar = kth_largest(best, k);

    int32_t passing = 0;
#pragma unroll
    for (const uint32_t order : orders) passing += order >= bar;
    const int32_t through = warp_scan(passing);
    uint32_t* counts = all_orders + kLanes;
    if (lane() == device::kWarp - 1) counts[warp()] = through;
    group.sync();
    int place = through - passing, count = 0;
#pragma unroll
    for (int other = 0; other < kLanes / device::kWarp; ++other) {
      if (other < warp()) place += counts[other];
      count += counts[other];
    }
    if (count > device::kWarp) return false;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (orders[i] >= bar) shortlist[place++] = key_of(orders[i], i * kLanes + group.member());
    }
    group.sync();
    if (warp() == 0) rank_shortlist(count, k);
    return true;
  }

  // Of the lanes' distinct orders, or the lowest that can be chosen if they are fewer than k.
  static DEVICE uint32_t kth_largest(uint32_t own, int k) {
    uint32_t bar = 0;
#pragma unroll 2
    for (int round = 0; round < k; ++round) {
      bar = device::warp_max(own);
      if (own == bar) own = 0;
    }
    return max(bar, 1u);
  }

  DEVICE void rank_shortlist(int count, int k) {
    const uint64_t own = shortlist[lane()];
    int rank = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += kRun) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) rank += shortlist[first + i] > own;
    }
    if (rank < k) chosen[rank] = uint16_t(index_of(own));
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
