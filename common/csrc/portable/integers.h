// Integer arithmetic for the host and the device.
#pragma once

#include <cstdint>
#include <type_traits>

namespace llm_kernels {

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The least n with 2^n >= value.
constexpr int ceil_log2(int64_t value) {
  int n = 0;
  while ((int64_t{1} << n) < value) ++n;
  return n;
}

template <int N>
using Int = std::integral_constant<int, N>;

}  // namespace llm_kernels
