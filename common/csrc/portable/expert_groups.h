// Grouped routing: keeping only the experts of the best groups.
#pragma once

#include "launch/moe.h"
#include "portable/indexing.h"
#include "portable/selection.h"

namespace llm_kernels {

inline Divisor group_size_of(const TopkArgs& args) { return Divisor(args.experts / args.groups); }

// The shared memory in which kLanes threads rank the groups of one token. A team of adjacent
// threads scores a group, and then counts the groups that beat it.
template <int kLanes, int kEach>
struct ExpertGroups {
  static constexpr int kExperts = kLanes * kEach, kGroups = min(kExperts, kMaxGroups);
  static constexpr int kTeam = clamp(kLanes / 8, 1, 4), kTeams = kLanes / kTeam;

  uint32_t orders[kExperts + kExperts / 8];
  uint32_t group_orders[kGroups];
  bool kept[kGroups];

  // Sets the orders of the other experts to 0.
  DEVICE void keep_best(const TopkArgs& args, const Divisor& size, uint32_t (&own)[kEach]) {
    const int member = Group<kLanes>::member(), team = member / kTeam, mate = member % kTeam;
#pragma unroll
    for (int i = 0; i < kEach; ++i) orders[skewed(i * kLanes + member)] = own[i];
    Group<kLanes>::sync();

#pragma unroll 1
    for (int first = 0; first < args.groups; first += kTeams) {
      const int group = min(first + team, args.groups - 1), end = (group + 1) * int(size.value());
      uint32_t best = 0, second = 0;
      const auto offer = [&](uint32_t order, uint32_t lower) {
        second = max(max(second, lower), min(best, order));
        best = max(best, order);
      };
#pragma unroll 1
      for (int expert = group * int(size.value()) + mate; expert < end; expert += 8 * kTeam) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          offer(expert + i * kTeam < end ? orders[skewed(expert + i * kTeam)] : 0, 0);
      }
#pragma unroll
      for (int mask = 1; mask < kTeam; mask *= 2)
        offer(device::shuffle_xor(best, mask), device::shuffle_xor(second, mask));
      // Without a bias, only the order of the best matters.
      if (args.bias.data) best = rank_order(from_order(best) + from_order(second));
      if (mate == 0 && group == first + team) group_orders[group] = best;
    }
    Group<kLanes>::sync();

#pragma unroll 1
    for (int first = 0; first < args.groups; first += kTeams) {
      const int group = min(first + team, args.groups - 1);
      const uint64_t key = key_of(group_orders[group], group);
      uint32_t beaten = 0;
#pragma unroll 2
      for (int other = mate; other < args.groups; other += kTeam)
        beaten += key_of(group_orders[other], other) > key;
#pragma unroll
      for (int mask = 1; mask < kTeam; mask *= 2) beaten += device::shuffle_xor(beaten, mask);
      if (mate == 0 && group == first + team) kept[group] = int(beaten) < args.kept_groups;
    }
    Group<kLanes>::sync();

#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (!kept[min(size.divide(i * kLanes + member).whole, args.groups - 1)]) own[i] = 0;
    }
  }

 private:
  // Puts the teams of groups of 32 in different banks.
  static DEVICE int skewed(int expert) { return expert + (expert >> 5 << 2); }
};

}  // namespace llm_kernels
