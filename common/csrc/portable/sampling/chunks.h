// What the summaries of a row's chunks tell: its max, its mass, and which chunks can matter.
#pragma once

#include "portable/sampling/summary.h"
#include "portable/sampling/team.h"

namespace llm_kernels::sampling {

// Bins for the distance below a row's max. They are the leading bits of that float, 32 to an octave
// from 2^-9 to 2^7, so they suit any spread of logits. The first and the last bin are open.
struct DistanceBins {
  static constexpr int kShift = 18, kFirst = (127 - 9) << (23 - kShift);

  static DEVICE int bin_of(float distance) {
    return max(int(device::bits_of(distance) << 1 >> (kShift + 1)) - kFirst, 0);
  }

  static DEVICE bool is_bounded(int bin) { return bin < kBins - 1; }

  static DEVICE float end_of(int bin) {
    return is_bounded(bin) ? device::float_of((bin + 1 + kFirst) << kShift) : kInfinity;
  }
};

// How much of a chunk may be drawn.
enum class Part { none, best_token, any };

// Indices of chunks, in no order.
struct ChunkList {
  const uint16_t* indices;  // of Part::any
  int32_t count;
  const uint16_t* singles;  // of Part::best_token
  int32_t single_count;
};

// A thread takes pairs of chunks. Each pass reads them anew, after the first from L1. A "reach" is
// a distance below the row's max, past which a filter keeps no token.
class Chunks {
 public:
  struct Shared {
    uint32_t counts;  // of the list's two kinds, in the halves of the word
    // One kind fills a row's worth from each end. No more is allocated, so this comes last.
    uint16_t indices[kMaxChunks];
  };

  DEVICE Chunks(Shared& shared, Team& team, const Summaries& all, int64_t row)
      : shared_(shared), team_(team), summaries_(all.data + row * all.chunks), count_(all.chunks) {
    empty_list();
  }

  // An exchange must come between this and list().
  DEVICE void empty_list() const {
    if (device::thread() == 0) shared_.counts = 0;
  }

  template <class Visit>
  DEVICE void for_each(Visit visit) const {
#pragma unroll 1
    for (int32_t index = 2 * device::thread(); index < count_; index += kStep) {
      const Pair pair = pair_at(index);
      visit(index, pair.even);
      visit(index + 1, pair.odd);
    }
  }

  // Comes first, so it has several loads in flight.
  DEVICE float max() const {
    constexpr int kBatch = 4;
    float largest = -kInfinity;
#pragma unroll 1
    for (int32_t start = 2 * device::thread(); start < count_; start += kBatch * kStep) {
      Pair pairs[kBatch];
#pragma unroll
      for (int n = 0; n < kBatch; ++n) pairs[n] = pair_at(min(start + n * kStep, count_ - 2));
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        largest = device::fmax(largest, device::fmax(pairs[n].even.max, pairs[n].odd.max));
      }
    }
    return team_.max(largest);
  }

  // For Method::greedy and Method::top_p.
  DEVICE Token best_token(int32_t index) const { return summaries_[index].best_token(index); }

  // For Method::greedy.
  DEVICE int32_t first_at(float max) const {
    uint32_t first = UINT32_MAX;
    for_each([&](int32_t index, Summary chunk) {
      if (chunk.max == max) first = min<uint32_t>(first, chunk.best_token(index).id);
    });
    return ~team_.max(~first);
  }

  // For Method::unfiltered.
  DEVICE float score_bound(const Softmax& softmax) const {
    float largest = -kInfinity;
    for_each([&](int32_t, Summary chunk) {
      largest = device::fmax(largest, chunk.score_bound(softmax));
    });
    return team_.max(largest);
  }

  // The row's mass, from each chunk's sum of weights relative to its own max.
  DEVICE Mass mass(const Softmax& softmax, const float* sums) const {
    Mass total = 0;
    for_each([&](int32_t index, Summary chunk) {
      total += mass_of(sums[index] * softmax.weight(chunk.max));
    });
    return team_.sum(total);
  }

  // Within this, k chunks have their max.
  DEVICE float top_k_reach(const Softmax& softmax, uint32_t k) const {
    for_each([&](int32_t, Summary chunk) { add(softmax.below_max(chunk.max), 1); });
    device::barrier();
    return reach(k);
  }

  // Within this lies the share top_p of the row's mass, or at a `guess` most likely does. A guess
  // also finds that mass, `total`, which the other kind of call needs.
  //
  // A chunk's best token counts at its own distance. The guess takes the rest to be one or two
  // tokens. But they may be many, and what is sure is only this: those that weigh less than
  // `lost / kChunk` of the rest add up to less than `lost` of it.
  DEVICE float top_p_reach(const Softmax& softmax, const Settings& settings, bool guess,
                           Mass& total) const {
    constexpr float kRounding = 1e-4f, kMaxGuessedWeight = 0x1p11f;
    // The bins have 32 bits for the row's whole weight, which a guess does not know yet.
    const float unit =
        0x1p31f * device::fast_reciprocal(guess ? kMaxGuessedWeight : float(total) / kMassScale);
    const float lost = 0.5f * (1 - settings.top_p), share = guess ? 0.5f : lost / kChunk;
    Mass own = 0;
    for_each([&](int32_t, Summary chunk) {
      const float best = softmax.weight(chunk.max), rest = best * (chunk.weight_sum() - 1);
      own += mass_of(best * chunk.weight_sum());
      add(softmax.below_max(chunk.max), uint32_t(best * unit));
      add(device::fast_log2(device::fmin(rest, best) * share) * (kLn2 * settings.temperature),
          uint32_t(rest * ((1 - lost) * unit)));
    });
    total = team_.sum(own);
    const float weight = float(total) / kMassScale;
    const bool overflowed = guess && weight > kMaxGuessedWeight;
    return reach(overflowed ? 0 : uint32_t((settings.top_p + kRounding) * weight * unit) + 1);
  }

  // A thread notes part_of(index, summary) for its chunks in the bits of two words, and then lists
  // them.
  template <class PartOf>
  DEVICE ChunkList list(PartOf part_of) const {
    static_assert(kMaxChunks <= 32 * kTeamThreads);
    uint32_t singles = 0, others = 0, bit = 1;
    for_each([&](int32_t index, Summary chunk) {
      const Part part = part_of(index, chunk);
      if (part == Part::best_token) singles |= bit;
      if (part == Part::any) others |= bit;
      bit <<= 1;
    });
    const uint32_t earlier = device::fetch_add_shared(
        shared_.counts, uint32_t(device::count_lanes(singles) << 16 | device::count_lanes(others)));
    int32_t down = count_ - (earlier >> 16), up = earlier & 0xFFFF;
#pragma unroll 1
    for (uint32_t left = singles | others; left; left &= left - 1) {
      const uint32_t n = device::first_lane(left);
      shared_.indices[singles >> n & 1 ? --down : up++] =
          uint16_t(2 * device::thread() + n / 2 * kStep + n % 2);
    }
    device::barrier();
    const int32_t single_count = shared_.counts >> 16, count = shared_.counts & 0xFFFF;
    return {shared_.indices, count, shared_.indices + count_ - single_count, single_count};
  }

 private:
  static constexpr int kStep = 2 * kTeamThreads;

  struct alignas(16) Pair {
    Summary even, odd;
  };

  DEVICE Pair pair_at(uint32_t index) const {
    return *reinterpret_cast<const Pair*>(summaries_ + index);
  }

  // Ignores the distance's sign.
  DEVICE void add(float distance, uint32_t amount) const {
    const int bin = DistanceBins::bin_of(distance);
    if (amount > 0 && DistanceBins::is_bounded(bin)) team_.add(bin, amount);
  }

  DEVICE float reach(uint32_t wanted) const {
    return DistanceBins::end_of(team_.find_crossing(wanted).bin);
  }

  Shared& shared_;
  Team& team_;
  const Summary* summaries_;
  int32_t count_;
};

}  // namespace llm_kernels::sampling
