// Reductions and scans over lanes, warps and blocks, each in a fixed order.
#pragma once

#include "portable/block.h"

namespace llm_kernels {

DEVICE device::LaneMask lanes_below() { return (device::LaneMask{1} << lane()) - 1; }

DEVICE float shuffle_xor(float value, int mask) {
  return device::float_of(device::shuffle_xor(device::bits_of(value), mask));
}

// One step of two sums at once: a lane without the bit `mask` goes on with `low`, and its partner
// with `high`.
DEVICE float fold_lanes(float low, float high, int mask) {
  const bool is_high = lane() & mask;
  return (is_high ? high : low) + shuffle_xor(is_high ? low : high, mask);
}

// Maps floats to integers of the same order, and back.
DEVICE uint32_t order_of(float value) {
  const uint32_t bits = device::bits_of(value);
  return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000u);
}

DEVICE float from_order(uint32_t order) {
  return device::float_of(order ^ (uint32_t(int32_t(~order) >> 31) | 0x80000000u));
}

// The sum of N values, kStep apart, in log N dependent steps.
template <int N, int kStep = 1>
DEVICE float tree_sum(const float* values) {
  if constexpr (N == 1) {
    return *values;
  } else {
    return tree_sum<N / 2, kStep>(values) + tree_sum<N - N / 2, kStep>(values + N / 2 * kStep);
  }
}

// These reduce each aligned run of kLanes lanes, and give all of them the result.

template <int kLanes>
DEVICE float lanes_sum(float value) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

template <int kLanes>
DEVICE uint32_t lanes_max(uint32_t value) {
  if constexpr (kLanes == device::kWarp) {
    return device::warp_max(value);
  } else {
#pragma unroll
    for (int mask = kLanes / 2; mask > 0; mask /= 2) {
      value = max(value, device::shuffle_xor(value, mask));
    }
    return value;
  }
}

template <int kLanes>
DEVICE uint64_t lanes_max(uint64_t value) {
  if constexpr (kLanes == device::kWarp) {
    const uint32_t own = uint32_t(value >> 32), high = device::warp_max(own);
    return uint64_t{high} << 32 | device::warp_max(own == high ? uint32_t(value) : 0);
  } else {
#pragma unroll
    for (int mask = kLanes / 2; mask > 0; mask /= 2) {
      value = max(value, uint64_t{device::shuffle_xor(uint32_t(value >> 32), mask)} << 32 |
                             device::shuffle_xor(uint32_t(value), mask));
    }
    return value;
  }
}

// Inclusive prefix sums over the warp. They stop growing at `limit`, which no value exceeds.
DEVICE int32_t warp_scan(int32_t value, uint32_t limit = UINT32_MAX) {
  uint32_t sum = value;
#pragma unroll
  for (int by = 1; by < device::kWarp; by *= 2) {
    const uint32_t earlier = device::shuffle_up(sum, by);
    if (lane() >= by) sum = min(sum + earlier, limit);
  }
  return int32_t(sum);
}

DEVICE int32_t last_lane(int32_t value) { return device::shuffle(value, device::kWarp - 1); }

// The lanes whose `key` has the same kBits low bits as this lane's.
template <int kBits>
DEVICE device::LaneMask lanes_matching(uint32_t key) {
  device::LaneMask same = ~device::LaneMask{0};
#pragma unroll
  for (int bit = 0; bit < kBits; ++bit) {
    const bool set = key >> bit & 1;
    const device::LaneMask ones = device::ballot(set);
    same &= set ? ones : ~ones;
  }
  return same;
}

// Shared memory for one exchange among the warps of a block. A barrier must pass before reuse.
template <class T, int kThreads>
struct PerWarp {
  T values[kThreads / device::kWarp];

  // Publishes what the warp's lanes agree on, and waits for the other warps.
  DEVICE void share(T value) {
    if (lane() == 0) values[warp()] = value;
    device::barrier();
  }

  // Spreads the values of the first `count` warps over the lanes.
  template <class Fold>
  DEVICE T gather(int count, Fold fold) const {
    T result{};
#pragma unroll
    for (int first = 0; first < kThreads / device::kWarp; first += device::kWarp) {
      if (first + lane() < count) result = fold(result, values[first + lane()]);
    }
    return result;
  }

  DEVICE T sum(int count) const {
    return lanes_sum<device::kWarp>(gather(count, [](T a, T b) { return a + b; }));
  }
};

template <class T, int kThreads>
DEVICE T block_max(T value, PerWarp<T, kThreads>& shared) {
  shared.share(lanes_max<device::kWarp>(value));
  return lanes_max<device::kWarp>(shared.gather(warps(), [](T a, T b) { return max(a, b); }));
}

template <int kThreads>
DEVICE float block_sum(float value, PerWarp<float, kThreads>& shared) {
  shared.share(lanes_sum<device::kWarp>(value));
  return shared.sum(warps());
}

// Inclusive prefix sums over the block. The total must fit int32.
template <int kThreads>
DEVICE int32_t block_scan(int32_t value, PerWarp<int32_t, kThreads>& shared) {
  const int32_t sum = warp_scan(value);
  shared.share(last_lane(sum));
  return sum + device::warp_sum(shared.gather(warp(), [](int32_t a, int32_t b) { return a + b; }));
}

// kLanes threads that work together: part of a warp, a warp, or a whole block.
template <int kLanes>
class Group {
 public:
  static constexpr bool kBlock = kLanes > device::kWarp;
  static constexpr int kSpan = llm_kernels::max(kLanes, device::kWarp);

  // Reductions alternate between two copies, so that one barrier each is enough.
  struct Shared {
    PerWarp<uint64_t, kSpan> keys[2];
    PerWarp<uint32_t, kSpan> orders[2];
    PerWarp<float, kSpan> sums[2];
    PerWarp<float, 2 * kSpan> halves;
  };

  DEVICE explicit Group(Shared& shared) : shared_(shared) {}

  static DEVICE int member() { return unsigned(device::thread()) % kLanes; }

  // Makes the members' writes to shared memory visible to each other.
  static DEVICE void sync() { kBlock ? device::barrier() : device::sync_warp(); }

  // Whether a group of this warp has the flag. A block's members must all give the same.
  static DEVICE bool any_in_warp(bool flag) { return kBlock ? flag : device::ballot(flag) != 0; }

  DEVICE uint64_t max(uint64_t key) { return max(key, shared_.keys); }

  DEVICE uint32_t max(uint32_t order) { return max(order, shared_.orders); }

  DEVICE float max(float value) { return kLanes == 1 ? value : from_order(max(order_of(value))); }

  DEVICE float sum(float value) {
    if constexpr (kBlock) {
      return block_sum(value, shared_.sums[turn_ ^= 1]);
    } else {
      return lanes_sum<kLanes>(value);
    }
  }

  // What sum() gives a group of twice the size, whose halves hold these. Two calls need a sync()
  // between them.
  DEVICE float sum(float low, float high) {
    if constexpr (kBlock) {
      low = lanes_sum<device::kWarp>(low), high = lanes_sum<device::kWarp>(high);
      if (lane() == 0) shared_.halves.values[warps() + warp()] = high;
      shared_.halves.share(low);
      return shared_.halves.sum(2 * warps());
    } else {
      return lanes_sum<kLanes>(low + high);
    }
  }

  // What sum() gives a block of four times the size, whose quarters hold these: it adds within
  // each warp, and then across them.
  DEVICE float sum(const float (&quarters)[4]) {
    static_assert(kLanes == device::kWarp || 2 * kLanes == device::kWarp);
    constexpr int kHalf = kLanes / 2, kQuarter = kLanes / 4;
    if constexpr (kLanes == device::kWarp) {
      const float even = fold_lanes(quarters[0], quarters[2], kHalf);
      const float odd = fold_lanes(quarters[1], quarters[3], kHalf);
      const float one = lanes_sum<kQuarter>(fold_lanes(even, odd, kQuarter));
      const float two = one + shuffle_xor(one, kHalf);
      return two + shuffle_xor(two, kQuarter);
    } else {
      const float one =
          lanes_sum<kHalf>(fold_lanes(quarters[0] + quarters[1], quarters[2] + quarters[3], kHalf));
      return one + shuffle_xor(one, kHalf);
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

}  // namespace llm_kernels
