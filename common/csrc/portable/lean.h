// Lean kernels serve an op's most common calls, with the bits of its general kernel.
//
// Behind a kernel that does not release it early, a small launch is bound by the instructions that
// one warp runs in turn. On an H200 the least is 1.07 us. Each 64 bytes of arguments add 0.02 us,
// eight elements a thread in place of four up to 0.16, and 64-bit index arithmetic about as much.
#pragma once

#include "portable/indexing.h"
#include "portable/pack.h"

namespace llm_kernels {

// Small blocks spread over more SMs. But an H200 starts only one block in 1.2 ns, so a kernel that
// also serves large calls has twice as many threads.
constexpr int kLeanThreads = 128;
constexpr int kLeanElements = 4;  // of a thread

// Whether these sizes, and strides of these many elements, suit 32-bit arithmetic.
template <class... Numbers>
bool suits_lean(Numbers... numbers) {
  return (int64_t{numbers} | ...) < 1 << 28;
}

// Whether a thread for each kLeanElements fills the device at most `waves` times.
inline bool is_small(int64_t elements, const Context& context, double waves = 0.5) {
  return elements <= waves * sm_count(context) * 2048 * kLeanElements;
}

template <class T>
DEVICE T* lean_row(T* first, uint32_t row, uint32_t stride) {
  return first + uint64_t{row} * stride;
}

// Numbers the items of all rows in turn, and gives each a thread.
class LeanGrid {
 public:
  struct Place {
    uint32_t row, item;
    bool exists;  // if not, the place is that of the last item
  };

  LeanGrid(int64_t rows, int64_t row_items)
      : row_items(uint32_t(row_items)),
        last_(uint32_t(rows * row_items - 1)),
        shift_(31 + ceil_log2(row_items)),
        magic_(uint32_t(ceil_div(int64_t{1} << shift_, row_items))) {}

  int64_t items() const { return int64_t{last_} + 1; }

  DEVICE Place place(int threads) const {
    const uint32_t own = device::block() * threads + device::thread(), n = min(own, last_);
    const uint32_t row = uint32_t(uint64_t{n} * magic_ >> shift_);
    return {row, n - row * row_items, own <= last_};
  }

  uint32_t row_items;

 private:
  uint32_t last_, shift_, magic_;
};

// Launches a kernel that has a LeanGrid named `grid`.
template <class LeanKernel>
void launch_lean(const LeanKernel& kernel, Context& context) {
  device::launch(kernel, ceil_div(kernel.grid.items(), kernel.kThreads), kernel.kThreads, context);
}

}  // namespace llm_kernels
