// The arithmetic of the RMS norm, for every kernel that must have its bits.
#pragma once

#include "launch/norm.h"
#include "portable/pack.h"
#include "portable/row_pass.h"

namespace llm_kernels {

// Whether the squares of a row can leave fp32's range.
template <class T>
constexpr bool kSquaresMayLeaveRange = !std::is_same_v<T, F16>;

// Of one item, whose elements are value(0) to value(N - 1).
template <int N, class Value>
DEVICE float sum_of_squares(Value value) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum = device::fma(value(i), value(i), sum);
  return sum;
}

// Which way a row's squares left fp32's range, if they did, and the remedy of launch/norm.h.
struct SquaresRange {
  bool under, over;

  DEVICE explicit SquaresRange(float mean) : under(mean < kMinMeanSquare), over(mean == INFINITY) {}

  DEVICE bool is_left() const { return under || over; }

  // What the values are multiplied by when their squares are summed again.
  DEVICE float scale() const { return under ? kNormLift : 1 / kNormLift; }

  // The two parts of the row's factor, in their order. `mean` is that of the scaled values.
  DEVICE float lift() const { return under ? kNormLift : kNormDrop; }
  DEVICE float factor(float mean) const {
    return device::rsqrt(mean) * (under ? 1 : 1 / kNormLift / kNormDrop);
  }
};

// One thread's total of a sum for each item of a short row, with the bits that the row pass's team
// gets from its lanes and shuffles. `sums` is aligned, and padded with zeros to a multiple of 8.
DEVICE float short_row_total(const float* sums, int count) {
  constexpr int kLanes = 2 * kShortTeam;
  const auto first = Pack<float, kLanes>::load(sums);
  float lanes[kLanes];
#pragma unroll
  for (int i = 0; i < kLanes; ++i) lanes[i] = first[i];
#pragma unroll
  for (int item = kLanes; item < kShortItems; item += kLanes) {
    if (item >= count) break;
    const auto next = Pack<float, kLanes>::load(sums + item);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) lanes[i] += next[i];
  }
#pragma unroll
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

}  // namespace llm_kernels
