// Exact sums and cuts over a row's candidates, in either of their forms.
#pragma once

#include "sample_candidates.h"

namespace llm_kernels::sampling {

// Of the tokens that `cut` keeps, and whose log weight is `least` or more.
template <class Candidates>
DEVICE Mass mass_within(Team& team, const Candidates& candidates, Key cut,
                        float least = -kInfinity) {
  const Row& row = candidates.row;
  Mass total = 0;
  candidates.for_each(cut, [&](Token token) {
    if (row.key_of(token) >= cut && row.softmax.log_weight(token.logit) >= least) {
      total += mass_of(row.softmax.weight(token.logit));
    }
  });
  return team.sum(total);
}

// Each select() returns the key of the best token at which the running sum of amount_of(token)
// reaches `wanted`, or 0 if none does. The sums have the type of `wanted`.

// Each round splits the keys from `high - span` to `high` into bins, and goes on with one bin. So
// there are at most six, or four for bf16.
template <class Candidates, class Amount, class AmountOf>
DEVICE Key select_by_radix(Team& team, const Candidates& candidates, Amount wanted,
                           AmountOf amount_of) {
  const Row& row = candidates.row;
  Key high = row.key_of({row.softmax.max, 0}), span = high - row.key_of({row.floor, kLastId});
#pragma unroll 1
  for (;;) {
    const int shift = max(64 - __clzll(span) - kRadixBits, 0);
    // A thread adds a run in one bin at once, or ties would all queue for one address.
    int bin = 0;
    Amount run = 0;
    candidates.for_each(high - span, [&](Token token) {
      const Key depth = high - row.key_of(token);  // wraps for a larger key
      if (depth > span) return;
      if (int(depth >> shift) != bin && run > 0) team.add(bin, run), run = 0;
      bin = int(depth >> shift), run += amount_of(token);
    });
    if (run > 0) team.add(bin, run);
    device::barrier();

    const Team::Crossing crossing = team.find_crossing(wanted);
    if (crossing.bin == kBins) return 0;
    const Key skipped = Key(crossing.bin) << shift;
    high -= skipped, wanted -= Amount(crossing.before);
    if (shift == 0) return high;
    span = min(span - skipped, (Key{1} << shift) - 1);
  }
}

template <class Amount, class AmountOf>
DEVICE Key select(Team& team, const ListedChunks& candidates, Amount wanted, AmountOf amount_of) {
  return select_by_radix(team, candidates, wanted, amount_of);
}

// If the list is short, each warp holds all of it, and sums what ranks ahead of some of its tokens.
template <class Amount, class AmountOf>
DEVICE Key select(Team& team, const Shortlist& list, Amount wanted, AmountOf amount_of) {
  constexpr int kHeld = 4;
  if (list.count > kHeld * device::kWarp) return select_by_radix(team, list, wanted, amount_of);
  Key keys[kHeld] = {}, found = 0;
  Amount amounts[kHeld] = {};
  device::barrier();
#pragma unroll
  for (int n = 0; n < kHeld; ++n) {
    if (const int i = n * device::kWarp + lane(); i < list.count) {
      const Token token = list.shared.tokens[i];
      keys[n] = list.row.key_of(token), amounts[n] = amount_of(token);
    }
  }
#pragma unroll 1
  for (int i = warp(); i < list.count; i += kTeamWarps) {
    const Key key = list.row.key_of(list.shared.tokens[i]);
    Amount through = 0;
#pragma unroll
    for (int n = 0; n < kHeld; ++n) through += keys[n] >= key ? amounts[n] : 0;
    if (warp_total(through) >= wanted) found = max(found, key);
  }
  return team.max(found);
}

}  // namespace llm_kernels::sampling
