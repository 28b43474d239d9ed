// What the summaries of a row's chunks tell: its max, its mass, and a floor under the kept tokens.
#pragma once

#include <cfloat>

#include "ptx/arithmetic.h"
#include "sample_row.h"
#include "sample_team.h"

namespace llm_kernels::sampling {

// Bins for the distance below a row's max. They are the leading bits of that float, 32 to an octave
// from 2^-9 to 2^7, so they suit any spread of logits. The first and the last bin are open.
struct DistanceBins {
  static constexpr int kShift = 18, kFirst = (127 - 9) << (23 - kShift);

  static DEVICE int bin_of(float distance) {
    return max(int(device::bits_of(device::fabs(distance)) >> kShift) - kFirst, 0);
  }

  static DEVICE bool is_bounded(int bin) { return bin < kBins - 1; }

  static DEVICE float end_of(int bin) {
    return is_bounded(bin) ? device::float_of((bin + 1 + kFirst) << kShift) : kInfinity;
  }
};

// Each pass reads the summaries anew, which after the first are in L1. A "reach" is a distance
// below the row's max, past which a filter keeps no token.
class Chunks {
 public:
  DEVICE Chunks(const Summaries& all, int64_t row, Team& team)
      : summaries_(all.data + row * all.chunks), count_(all.chunks), team_(team) {}

  DEVICE float max() const {
    float largest = -kInfinity;
    for_each([&](int32_t, Summary chunk) { largest = device::fmax(largest, chunk.max); });
    return team_.max(largest);
  }

  DEVICE int32_t first_with(float max) const {
    uint32_t from_end = 0;
    for_each([&](int32_t index, Summary chunk) {
      if (chunk.max == max) from_end = llm_kernels::max<uint32_t>(from_end, count_ - index);
    });
    return count_ - team_.max(from_end);
  }

  // For Method::unfiltered.
  static DEVICE float score_bound(const Softmax& softmax, Summary chunk) {
    return softmax.log_weight(chunk.max) + chunk.measure;
  }

  DEVICE float score_bound(const Softmax& softmax) const {
    float largest = -kInfinity;
    for_each([&](int32_t, Summary chunk) {
      largest = device::fmax(largest, score_bound(softmax, chunk));
    });
    return team_.max(largest);
  }

  // The row's mass, from each chunk's sum(index, summary) of weights relative to its own max.
  template <class Sum>
  DEVICE Mass mass(const Softmax& softmax, Sum sum) const {
    Mass total = 0;
    for_each([&](int32_t index, Summary chunk) {
      total += mass_of(sum(index, chunk) * softmax.weight(chunk.max));
    });
    return team_.sum(total);
  }

  // Within this, k chunks have their max.
  DEVICE float top_k_reach(const Softmax& softmax, int32_t k) const {
    for_each([&](int32_t, Summary chunk) { add(softmax.below_max(chunk.max), 1); });
    return reach(k);
  }

  // Within this lies the share p of the row's mass. A chunk's best token counts at its own
  // distance. The rest may be many light tokens or a few heavy ones; either way, those that weigh
  // less than `lost / kChunk` of the rest add up to less than `lost` of it.
  DEVICE float top_p_reach(const Softmax& softmax, float p, Mass total) const {
    constexpr float kWhole = 0x1p30f, kRounding = 1e-4f;
    const float unit = kWhole * kMassScale / float(total), lost = 0.5f * (1 - p);
    const float distance_per_octave = kLn2 / softmax.scale;
    for_each([&](int32_t, Summary chunk) {
      const float best = softmax.weight(chunk.max), rest = best * (chunk.measure - 1);
      add(softmax.below_max(chunk.max), uint32_t(best * unit));
      if (rest <= 0) return;
      add(fast_log2(rest * (lost / kChunk)) * distance_per_octave,
          uint32_t(rest * (1 - lost) * unit));
    });
    return reach(uint32_t((p + kRounding) * kWhole));
  }

  // Lists the chunks whose summary passes, in any order. A barrier must follow.
  template <class Passes>
  DEVICE void list(uint16_t* indices, int32_t& length, Passes passes) const {
#pragma unroll 1
    for (int32_t start = 0; start < count_; start += kBatch * device::threads()) {
      uint32_t passed = 0;
      for_batch(start, [&](int n, int32_t, Summary chunk) { passed |= passes(chunk) << n; });
      int32_t place = reserve(length, device::count_lanes(passed));
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        if (passed >> n & 1) indices[place++] = uint16_t(index_of(start, n));
      }
    }
  }

 private:
  static constexpr int kBatch = 4;  // loads that a thread has in flight

  static DEVICE int32_t index_of(int32_t start, int n) {
    return start + n * device::threads() + device::thread();
  }

  template <class Visit>
  DEVICE void for_batch(int32_t start, Visit visit) const {
    Summary batch[kBatch];
#pragma unroll
    for (int n = 0; n < kBatch; ++n) batch[n] = summaries_[min(index_of(start, n), count_ - 1)];
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      if (index_of(start, n) < count_) visit(n, index_of(start, n), batch[n]);
    }
  }

  template <class Visit>
  DEVICE void for_each(Visit visit) const {
#pragma unroll 1
    for (int32_t start = 0; start < count_; start += kBatch * device::threads()) {
      for_batch(start, [&](int, int32_t index, Summary chunk) { visit(index, chunk); });
    }
  }

  DEVICE void add(float distance, uint32_t amount) const {
    const int bin = DistanceBins::bin_of(distance);
    if (amount > 0 && DistanceBins::is_bounded(bin)) team_.add(bin, amount);
  }

  DEVICE float reach(uint32_t wanted) const {
    return DistanceBins::end_of(team_.find_crossing(wanted).bin);
  }

  const Summary* summaries_;
  int32_t count_;
  Team& team_;
};

}  // namespace llm_kernels::sampling
