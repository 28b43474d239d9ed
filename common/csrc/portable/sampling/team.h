// What the block that draws from a row does together: reductions and a histogram.
#pragma once

#include "portable/collective.h"

namespace llm_kernels::sampling {

constexpr int kRadixBits = 9, kBins = 1 << kRadixBits;
constexpr int kTeamThreads = kBins, kTeamWarps = kTeamThreads / device::kWarp;

DEVICE uint32_t warp_total(uint32_t value) { return device::warp_sum(value); }

// The sum instruction takes 32 bits, so this adds three pieces that each leave room for carries.
DEVICE uint64_t warp_total(uint64_t value) {
  constexpr uint32_t kPiece = (1 << 24) - 1;
  return device::warp_sum(uint32_t(value) & kPiece) +
         (uint64_t{device::warp_sum(uint32_t(value >> 24) & kPiece)} << 24) +
         (uint64_t{device::warp_sum(uint32_t(value >> 48))} << 48);
}

// Inclusive prefix sums.
DEVICE uint32_t warp_prefix(uint32_t value) { return warp_scan(value); }

DEVICE uint64_t warp_prefix(uint64_t value) {
#pragma unroll
  for (int by = 1; by < device::kWarp; by *= 2) {
    const uint64_t earlier = uint64_t{device::shuffle_up(uint32_t(value >> 32), by)} << 32 |
                             device::shuffle_up(uint32_t(value), by);
    if (lane() >= by) value += earlier;
  }
  return value;
}

// Every thread of the block calls each of these, except add(), and all get the result.
class Team {
 public:
  struct Crossing {
    int32_t bin;      // kBins if there is none
    uint64_t before;  // the sum of the earlier bins
  };

  struct Shared {
    // Exchanges alternate between two copies, so that one barrier each is enough.
    PerWarp<uint32_t, kTeamThreads> narrow[2];
    PerWarp<uint64_t, kTeamThreads> wide[2];
    // Shared memory has no atomic sum of 64 bits.
    uint32_t low_words[kBins], high_words[kBins];
    Crossing crossing;
  };

  // An exchange must come between this and the first add().
  DEVICE explicit Team(Shared& shared) : shared_(shared) { clear_own_bin(); }

  template <class T>
  DEVICE T max(T value) {
    auto& values = exchange<T>();
    values.share(lanes_max<device::kWarp>(value));
    T largest = values.values[lane() % kTeamWarps];
#pragma unroll
    for (int first = device::kWarp; first < kTeamWarps; first += device::kWarp) {
      largest = llm_kernels::max(largest, values.values[first + lane()]);
    }
    return lanes_max<device::kWarp>(largest);
  }

  DEVICE float max(float value) { return from_order(max(order_of(value))); }

  template <class T>
  DEVICE T sum(T value) {
    return sum_of_warps(warp_total(value), kTeamWarps);
  }

  // For a histogram whose total fits 32 bits.
  DEVICE void add(int bin, uint32_t amount) {
    device::fetch_add_shared(shared_.low_words[bin], amount);
  }

  DEVICE void add(int bin, uint64_t amount) {
    const uint32_t low = uint32_t(amount),
                   earlier = device::fetch_add_shared(shared_.low_words[bin], low);
    const uint32_t high = uint32_t(amount >> 32) + (earlier + low < low);
    if (high) device::fetch_add_shared(shared_.high_words[bin], high);
  }

  // The first bin at which the running sum reaches `wanted`; none for 0. Empties the bins.
  // A barrier must come between the last add() and this.
  template <class T>
  DEVICE Crossing find_crossing(T wanted) {
    const int bin = device::thread();
    const T own = T(uint64_t{shared_.high_words[bin]} << 32 | shared_.low_words[bin]);
    clear_own_bin();
    if (bin == 0) shared_.crossing.bin = kBins;
    const T in_warp = warp_total(own), before_warp = sum_of_warps(in_warp, warp());
    if (before_warp < wanted && wanted <= before_warp + in_warp) {
      const T through = before_warp + warp_prefix(own), before = through - own;
      if (before < wanted && wanted <= through) shared_.crossing = {bin, before};
    }
    device::barrier();
    return shared_.crossing;
  }

 private:
  template <class T>
  DEVICE PerWarp<T, kTeamThreads>& exchange() {
    turn_ ^= 1;
    if constexpr (sizeof(T) == 4) {
      return shared_.narrow[turn_];
    } else {
      return shared_.wide[turn_];
    }
  }

  // Of the first `count` warps' values.
  template <class T>
  DEVICE T sum_of_warps(T value, int count) {
    auto& values = exchange<T>();
    values.share(value);
    return warp_total(values.gather(count, [](T a, T b) { return a + b; }));
  }

  DEVICE void clear_own_bin() {
    shared_.low_words[device::thread()] = shared_.high_words[device::thread()] = 0;
  }

  Shared& shared_;
  int turn_ = 0;
};

}  // namespace llm_kernels::sampling
