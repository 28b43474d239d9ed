// What every portable kernel starts from.
//
// A kernel is a copyable struct with kThreads (the most a block may have), a Shared type and
// operator()(Shared&). Blocks have a multiple of kAnyWarp threads. A kernel assumes no warp width,
// and every lane of a warp reaches its shuffles and votes. Lanes with no work may return ahead of
// a wait or of keep_load_order().
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "device.h"
#include "launch/types.h"

namespace llm_kernels {

constexpr int kAnyWarp = 64;  // a multiple of every device's warp width

struct Kernel {
  // If not 0, CUDA limits the registers so that a core holds this many blocks.
  static constexpr int kResidentBlocks = 0;
  struct Shared {};
};

// One value that needs all of these addresses to be worked out.
template <class... Pointee>
DEVICE uintptr_t merged(const Pointee*... addresses) {
  return (reinterpret_cast<uintptr_t>(addresses) | ... | 0);
}

// Arithmetic ahead of a wait is free, so a wait is told the addresses of the first accesses.
template <class... Pointee>
DEVICE void await_with(const Pointee*... addresses) {
  device::await_previous(merged(addresses...));
}

// Precedes a wait, with what is needed only long after it.
template <class... Value>
DEVICE void hold(Value&... values) {
  (device::hold(values), ...);
}

// A kernel may be started while the one before it still runs. It touches no global memory until
// this returns.
template <class... Pointee>
DEVICE void await_inputs(const Pointee*... addresses) {
  device::release_next();
  await_with(addresses...);
}

// The same, but with more than kFewBlocks the next kernel starts only after the wait. Otherwise a
// queue of waiting kernels fills some cores and crowds the next one's blocks onto the rest, which
// costs a kernel with much arithmetic up to 0.6 us on an H200.
template <int kFewBlocks = 8, class... Pointee>
DEVICE void await_inputs_alone(const Pointee*... addresses) {
  if (device::blocks() <= kFewBlocks) device::release_next();
  await_with(addresses...);
  device::release_next();
}

// Two launches of one op, where the second needs only scratch memory from the first. If they are
// paired, the first lets the second start once all earlier work is complete, and the second reads
// the op's inputs while the first still runs.
struct Pairing {
  bool paired;

  template <class... Pointee>
  DEVICE void first_awaits_inputs(const Pointee*... addresses) const {
    await_with(addresses...);
    device::release_next();
  }

  template <class... Pointee>
  DEVICE void second_awaits_inputs(const Pointee*... addresses) const {
    if (!paired) await_with(addresses...);
    device::release_next();
  }

  // Comes before any write. Some thread must call it even if none has work, since the next kernel
  // waits only for the second.
  DEVICE void second_awaits_first() const { device::await_previous(); }
};

DEVICE int lane() { return unsigned(device::thread()) % device::kWarp; }
DEVICE int warp() { return unsigned(device::thread()) / device::kWarp; }
DEVICE int warps() { return unsigned(device::threads()) / device::kWarp; }

template <class T>
constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T most(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T clamp(T value, T low, T high) {
  return least(most(value, low), high);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The least n with 2^n >= value.
constexpr int ceil_log2(int64_t value) {
  int n = 0;
  while ((int64_t{1} << n) < value) ++n;
  return n;
}

// A block size that gives each of `items` a thread, up to `limit`.
constexpr int threads_for(int64_t items, int limit) {
  return int(clamp<int64_t>(round_up(items, kAnyWarp), kAnyWarp, limit));
}

template <int N>
using Int = std::integral_constant<int, N>;

}  // namespace llm_kernels
