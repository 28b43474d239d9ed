// The first kernel of `sample`: all SMs read the logits once, and summarize each chunk.
#pragma once

#include "portable/collective.h"
#include "portable/sampling/noise.h"
#include "portable/sampling/summary.h"

namespace llm_kernels::sampling {

// A block takes a stretch of one row in steps, and loads one step ahead. kLanes adjacent lanes
// share a chunk. A summary depends on nothing outside its chunk, so its bits do not depend on the
// batch.
template <Float kType>
struct Summarize : Kernel {
  static constexpr int kThreads = 128, kResidentBlocks = 8;
  // On an H200, two lanes are within 0.5 us either way, and eight up to 6 us slower for 256 rows.
  static constexpr int kLanes = 4, kStepChunks = kThreads / kLanes;
  static constexpr int kOctets = kChunk / (kLanes * Octet::kTokens);  // a lane's, in one step
  using Values = float[kOctets][Octet::kTokens];

  SampleArgs args;
  Summaries summaries;
  Divisor stretches;  // in a row
  int32_t stretch_chunks;
  bool whole_octets;

  DEVICE void operator()(Shared&) const {
    const auto [row, stretch] = stretches.divide(device::block());
    const Logits logits(args, row, kType, whole_octets);
    const int32_t begin = stretch * stretch_chunks;
    const int32_t end = min(begin + stretch_chunks, summaries.chunks);
    const int64_t first_place = int64_t{row} * summaries.chunks;
    const int32_t own_chunk = unsigned(device::thread()) / kLanes;
    await_inputs(logits.data);

    Octet octets[kOctets];
    logits.load(octets, [&](int n) { return first_token(begin + own_chunk, n); });
    const Philox philox(args, row);
    const Settings settings(args, row);
#pragma unroll 1
    for (int32_t start = begin; start < end; start += kStepChunks) {
      const int32_t chunk = start + own_chunk;
      Values values;
#pragma unroll
      for (int n = 0; n < kOctets; ++n) logits.widen(octets[n], values[n]);
      if (start + kStepChunks < end) {
        logits.load(octets, [&](int n) { return first_token(chunk + kStepChunks, n); });
      }

      Summary summary{subtract_max(values), 0};
      const bool writes = lane() % kLanes == 0 && chunk < end;
      if (settings.logprob_of_all) {
        const float sum = sum_weights(values, settings.logprob_scale);
        if (writes) summaries.logprob_sums[first_place + chunk] = sum;
      }
      if (settings.method == Method::top_p) {
        summary.detail =
            Summary::detail_of(best_place(values), sum_weights(values, settings.scale));
      } else if (settings.method == Method::greedy) {
        summary.detail = Summary::detail_of(best_place(values), 1);
      } else if (settings.method == Method::unfiltered) {
        summary.detail = device::bits_of(bound_scores(values, settings.scale, philox, chunk));
      }
      if (writes) summaries.data[first_place + chunk] = summary;
    }
  }

  static DEVICE int32_t first_token(int32_t chunk, int octet) {
    return chunk * kChunk + (octet * kLanes + lane() % kLanes) * Octet::kTokens;
  }

  template <class Visit>
  static DEVICE void for_each(Values& values, Visit visit) {
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
#pragma unroll
      for (int i = 0; i < Octet::kTokens; ++i) visit(values[n][i]);
    }
  }

  static DEVICE float chunk_max(float value) {
#pragma unroll
    for (int mask = kLanes / 2; mask > 0; mask /= 2) {
      value = device::fmax(value, shuffle_xor(value, mask));
    }
    return value;
  }

  // Returns the chunk's max. A value that is left NaN counts as -inf.
  static DEVICE float subtract_max(Values& values) {
    float largest = -kInfinity;
    for_each(values, [&](float value) { largest = device::fmax(largest, value); });
    largest = chunk_max(largest);
    float origin = largest;
    if (largest == kInfinity) {
      for_each(values, [](float& value) { value = value == kInfinity ? 0 : -kInfinity; });
      origin = 0;
    }
    for_each(values, [&](float& value) { value -= origin; });
    return largest;
  }

  static DEVICE uint32_t best_place(const Values& below_max) {
    uint32_t place = kChunk;
#pragma unroll
    for (int n = kOctets * Octet::kTokens - 1; n >= 0; --n) {
      const int octet = n / Octet::kTokens, i = n % Octet::kTokens;
      if (below_max[octet][i] == 0) place = octet * kLanes * Octet::kTokens + i;
    }
    place = min<uint32_t>(place + first_token(0, 0), kChunk - 1);
    return ~lanes_max<kLanes>(~place);
  }

  static DEVICE float sum_weights(Values& below_max, float scale) {
    float sum = 0;
    for_each(below_max, [&](float value) {
      sum += device::saturate(device::fast_exp2(value * (scale * kLog2E)));  // 0 for NaN
    });
    return lanes_sum<kLanes>(sum);
  }

  static DEVICE float bound_scores(Values& below_max, float scale, const Philox& philox,
                                   int32_t chunk) {
    float largest = -kInfinity;
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
      uint32_t words[Octet::kTokens];
      philox.octet(first_token(chunk, n), words);
#pragma unroll
      for (int i = 0; i < Octet::kTokens; ++i) {
        largest = device::fmax(largest, score_bound(below_max[n][i], scale, words[i]));
      }
    }
    return chunk_max(largest);
  }
};

}  // namespace llm_kernels::sampling
