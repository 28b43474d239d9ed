// Exact sums and cuts over tokens. A `source` has for_each(least, visit), which visits at least
// those of its tokens whose logit is `least` or more, and none below the row's floor.
#pragma once

#include "portable/sampling/candidates.h"

namespace llm_kernels::sampling {

// Of the tokens that `cut` keeps, and whose log weight is `least` or more.
template <class Source>
DEVICE Mass mass_within(Team& team, const Row& row, const Source& source, Cut cut,
                        float least = -kInfinity) {
  Mass total = 0;
  source.for_each(cut.logit, [&](Token token) {
    const bool kept = cut.keeps(token) & (row.softmax.log_weight(token.logit) >= least);
    total += mass_of(kept ? row.softmax.weight(token.logit) : 0);
  });
  return team.sum(total);
}

// Integers that sort as tokens rank, the best highest. They leave out the bits that the logits'
// type lacks, so that a selection takes fewer rounds.
class Keys {
 public:
  DEVICE explicit Keys(Float type)
      : unused_bits_(type == Float::bf16  ? 16
                     : type == Float::f16 ? 13
                                          : 0) {}

  DEVICE uint64_t of(Token token) const {
    return uint64_t{order_of(token.logit + 0.0f) >> unused_bits_} << kIdBits | (kLastId - token.id);
  }

  DEVICE Cut cut_at(uint64_t key) const {
    const uint32_t bits = device::bits_of(from_order(uint32_t(key >> kIdBits) << unused_bits_));
    return {device::float_of(bits >> unused_bits_ << unused_bits_),
            kLastId - int32_t(key & kLastId)};
  }

 private:
  int unused_bits_;
};

// The cut at the best token where the running sum of amount_of(token) reaches `wanted`, if any.
// Each round splits the keys from `high - span` to `high` into bins, and goes on with one bin. So
// there are at most six, or four for bf16.
template <class Source, class Amount, class AmountOf>
DEVICE Cut select(Team& team, const Row& row, const Source& source, Amount wanted,
                  AmountOf amount_of) {
  const Keys keys(row.logits.type);
  uint64_t high = keys.of({row.softmax.max, 0}), span = high - keys.of({row.floor, kLastId});
#pragma unroll 1
  for (;;) {
    const int shift = max(64 - device::leading_zeros(span) - kRadixBits, 0);
    // A thread adds a run in one bin at once, or ties would all queue for one address.
    int bin = 0;
    Amount run = 0;
    const float most = keys.cut_at(high).logit;
    source.for_each(keys.cut_at(high - span).logit, [&](Token token) {
      if (token.logit > most) return;
      const uint64_t depth = high - keys.of(token);  // wraps for a larger key
      if (depth > span) return;
      if (int(depth >> shift) != bin && run > 0) team.add(bin, run), run = 0;
      bin = int(depth >> shift), run += amount_of(token);
    });
    if (run > 0) team.add(bin, run);
    device::barrier();

    const Team::Crossing crossing = team.find_crossing(wanted);
    if (crossing.bin == kBins) return {};
    const uint64_t skipped = uint64_t(crossing.bin) << shift;
    high -= skipped, wanted -= Amount(crossing.before);
    if (shift == 0) return keys.cut_at(high);
    span = min(span - skipped, (uint64_t{1} << shift) - 1);
  }
}

template <class Source>
DEVICE Cut select_kth(Team& team, const Row& row, const Source& source, uint32_t k) {
  return select(team, row, source, k, [](Token) { return 1u; });
}

// What ranks ahead of a token.
struct Ahead {
  int32_t count;
  Mass mass;
};

// Compares all pairs of a short list. kRankLanes adjacent lanes share its entry thread /
// kRankLanes.
DEVICE Ahead rank_own_entry(const Shortlist& list) {
  constexpr int kLanes = Shortlist::kRankLanes, kCountShift = 56;
  if (warp() * (device::kWarp / kLanes) >= list.count) return {};
  const Token own = list.shared.tokens[min(device::thread() / kLanes, list.count - 1)];
  const Cut cut = Cut::ahead_of(own);
  uint64_t both = 0;
#pragma unroll 4
  for (int i = lane() % kLanes; i < list.count; i += kLanes) {
    const uint64_t amounts = list.shared.masses[i] + (uint64_t{1} << kCountShift);
    both += cut.keeps(list.shared.tokens[i]) ? amounts : 0;
  }
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) {
    both += uint64_t{device::shuffle_xor(uint32_t(both >> 32), mask)} << 32 |
            device::shuffle_xor(uint32_t(both), mask);
  }
  return {int32_t(both >> kCountShift), both % (uint64_t{1} << kCountShift)};
}

}  // namespace llm_kernels::sampling
